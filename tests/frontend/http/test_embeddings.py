"""/v1/embeddings through the openai SDK, against what gRPC and sentence-transformers give."""

import json
import shutil
from dataclasses import astuple

import numpy as np
import openai
import pytest
from tokenizers import processors

import warmturn
from tests.support.models import END_OF_TEXT, byte_tokenizer, write_tiny_model
from tests.support.openai_api import connect, error_of
from tests.support.refusals import refuses
from tests.support.server import HTTP, run_server_command
from warmturn_server.models.embedding import EmbeddingConfig, Pooling
from warmturn_server.models.files import write_files

TEXTS = ["One", "Two rivers"]
MODULES = [
    {"path": path, "type": f"sentence_transformers.models.{kind}"}
    for path, kind in (("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize"))
]
# As Qwen3-Embedding has them, but for the default prompt.
OWN_FILES = {
    "modules.json": MODULES,
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True},
    "config_sentence_transformers.json": {"prompts": {"query": "Find: "}, "default_prompt_name": "query"},
}


def write_embedding_model(folder, files, **overrides):
    """Its tokenizer puts an end token after each text."""
    write_tiny_model(folder, template=None, **overrides)
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("$A end", special_tokens=[("end", END_OF_TEXT)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_files({name: json.dumps(content).encode() for name, content in files.items()}, folder)
    return folder


def embed(server, model):
    with connect(server.base_url) as api:
        result = api.embeddings.create(model=model, input=TEXTS, encoding_format="float")
    return np.array([own.embedding for own in result.data])


def test_embeddings_as_floats_and_base64(api, client):
    expected = np.array([client.embed(text, pooling="mean", normalize=True) for text in ("One", "Two")])
    for request in ({}, {"encoding_format": "float"}):
        lenient = api.with_options()
        lenient._strict_response_validation = "encoding_format" in request  # its type for base64 is a list too
        result = lenient.embeddings.create(model="tiny", input=["One", "Two"], **request)
        assert np.array([own.embedding for own in result.data]) == pytest.approx(expected, abs=1e-6)
        assert ([own.index for own in result.data], result.usage.total_tokens) == ([0, 1], 6)


@pytest.mark.parametrize("model", ["text-embedding-3-small", "Tiny", ""])
def test_no_vector_comes_from_a_model_that_the_caller_did_not_name(api, model):
    assert error_of(api.embeddings.create, model=model, input="Hi") == (404, "model_not_found", "model")


@pytest.mark.parametrize("model", ["tiny", "text-embedding-3-small"])
@pytest.mark.parametrize("token_ids", [[72, 105], [[72], [105]]])
def test_token_ids_are_refused_with_the_setting_to_change(api, model, token_ids):
    assert error_of(api.embeddings.create, model=model, input=token_ids) == (400, "invalid_value", "input")
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        api.embeddings.create(model=model, input=token_ids)


def test_a_compiled_model_embeds_as_its_files_say(serve, tmp_path):
    folder = write_embedding_model(tmp_path / "own", OWN_FILES, max_position_embeddings=64)
    arguments = "--model", folder, "--precision", "fp32", "--data-dir", tmp_path, "--output", tmp_path / "out"
    assert run_server_command("compile", *arguments).returncode == 0
    client = (server := serve(*HTTP, model=tmp_path / "out")).client
    states = [np.array(client.embed_tokens([*f"Find: {text}".encode(), END_OF_TEXT])) for text in TEXTS]
    expected = np.array([own[-1] / np.linalg.norm(own[-1]) for own in states])
    assert embed(server, "own") == pytest.approx(expected, abs=1e-5)
    assert np.array(client.embed_many(TEXTS)) == pytest.approx(expected, abs=1e-5)
    assert client.embed(TEXTS[0], pooling="mean") == pytest.approx(states[0].mean(axis=0), abs=1e-5)
    assert client.embed("a" * 57)
    assert refuses(lambda: client.embed("a" * 58), warmturn.ContextExceededError)
    assert client.embed("a" * 10**6, truncate=True) == client.embed("a" * 57)
    short = expected[0, :8] / np.linalg.norm(expected[0, :8])
    assert client.embed(TEXTS[0], dimensions=8, prompt_name="query") == pytest.approx(short, abs=1e-5)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"1_Pooling/config.json": {"pooling_mode_cls_token": True}}, "pooling 'cls'"),
        ({"1_Pooling/config.json": {"pooling_mode": ["mean", "max"]}}, "pooling 'mean+max'"),
        ({"1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False}}, "include_prompt must be true"),
        ({"modules.json": [*MODULES, {"type": "sentence_transformers.models.Dense"}]}, "module 'Dense'"),
        ({"modules.json": {}}, "must hold a list"),
        ({"sentence_bert_config.json": {"do_lower_case": True}}, "do_lower_case is not supported"),
    ],
    ids=range(6),
)
def test_what_cannot_be_reproduced_is_named(tmp_path, files, cause):
    assert cause in EmbeddingConfig.of_decoder(write_embedding_model(tmp_path / "model", OWN_FILES | files)).problem


def test_a_model_whose_embeddings_cannot_be_reproduced_gives_none_unless_a_pooling_is_named(serve, tmp_path):
    folder = write_embedding_model(tmp_path / "cls", {"1_Pooling/config.json": {"pooling_mode": "cls"}})
    server = serve(*HTTP, model=folder)
    with pytest.raises(openai.BadRequestError, match="pooling 'cls' is not supported"):
        embed(server, "cls")
    assert server.client.embed("Hi", pooling="last") == server.client.embed_tokens("Hi")[-1]


@pytest.mark.integration
@pytest.mark.parametrize(("mode", "pooling"), [("mean", Pooling.MEAN), ("lasttoken", Pooling.LAST)])
def test_files_from_sentence_transformers_give_its_embeddings(serve, tmp_path, mode, pooling):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    folder = write_embedding_model(tmp_path / "own", {})
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<|im_end|>"}))
    steps = modules.Transformer(str(folder)), modules.Pooling(64, mode), modules.Normalize()
    model = SentenceTransformer(modules=steps, prompts={"query": "Find: "}, default_prompt_name="query")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    # It saves the model without its head.
    shutil.copytree(tmp_path / "saved", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.safetensors"))
    write_files({"config.json": (write_tiny_model(tmp_path / "whole") / "config.json").read_bytes()}, folder)
    assert astuple(EmbeddingConfig.of_decoder(folder))[:4] == (pooling, True, "Find: ", (END_OF_TEXT,))
    actual = embed(serve(*HTTP, "--precision", "fp32", model=folder), "own")
    assert actual == pytest.approx(model.encode(TEXTS), abs=1e-5)
