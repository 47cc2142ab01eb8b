"""Embedding models and rerankers beside sentence-transformers, through a real server."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import processors

from tests.fake_cuda.build import with_cudnn
from tests.support import llama_cpp
from tests.support.adapters import write_random_adapter
from tests.support.encoders import FAMILIES, TEXTS, write_bert, write_encoder
from tests.support.logits import compile_model
from warmturn_server.errors import StartupError
from warmturn_server.models.encoders import encoder
from warmturn_server.models.sources import ModelChoice, open_source
from warmturn_server.runtime.encoder import EncoderRunner, EncoderText
from warmturn_server.text.encoder_tokenizer import EncoderTokenizer

PROSE = (Path(__file__).parents[1] / "support/prose.txt").read_text()
REAL_TEXTS = ["Où est la gare ?", "東京タワー 🗼", " Two  words\n", *filter(None, PROSE.split(". ")[:12]), PROSE * 3]


def cosines(first, second):
    return np.sum(first * second, axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def scores_of(client, model, query, documents):
    ranked = client.rerank(query, documents, model=model, truncate=True)
    return np.array([own.relevance_score for own in sorted(ranked, key=lambda own: own.index)])


def serve_all(serve, sources, *options, env=None):
    first, *others = (f"{name}={source}" for name, source in sources.items())
    return serve(*options, *(f"--model={own}" for own in others), model=first, env=env).client


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"architectures": ["BertForTokenClassification"]}, "neither an embedding model nor a reranker"),
        ({"architectures": ["BertForSequenceClassification"], "num_labels": 3}, "3 labels"),
        ({"is_decoder": True}, "is_decoder"),
    ],
)
def test_what_would_give_other_values_is_refused(tmp_path, config, cause):
    with pytest.raises(StartupError, match=cause):
        open_source(ModelChoice(str(write_bert(tmp_path / "model", **config))), tmp_path)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    kinds = [(family, suffix) for family in FAMILIES for suffix in ("", "-rank")]
    return {own + suffix: write_encoder(root / (own + suffix), own, is_reranker=bool(suffix)) for own, suffix in kinds}


@pytest.mark.integration
@pytest.mark.parametrize(("device", "tolerance"), [("cpu", 1e-4), ("cuda", 0.03)])
def test_each_family_matches_on_random_weights(request, serve, folders, device, tolerance):
    """On CUDA this is the graph's arithmetic in fp16, and not a GPU's kernels."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    env = request.getfixturevalue("interpreter") if device == "cuda" else None
    client = serve_all(serve, folders, *(["--device", "cuda"] if env else ["--precision", "fp32"]), env=env)
    assert {model.device for model in client.list_models()} == {device}
    for family in FAMILIES:
        expected = SentenceTransformer(str(folders[family])).encode([*TEXTS, "long " * 99])
        actual = client.embed_many([*TEXTS, "long " * 99], model=family, truncate=True)
        np.testing.assert_allclose(actual, expected, atol=tolerance, err_msg=family)
        for query in ("which dog", "what " * 30):
            expected = CrossEncoder(str(folders[f"{family}-rank"])).predict([(query, text) for text in TEXTS])
            actual = scores_of(client, f"{family}-rank", query, TEXTS)
            np.testing.assert_allclose(actual, expected, atol=tolerance, err_msg=family)


@pytest.mark.integration
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_real_gpu_wheel_takes_every_node(serve, stand_in, folders, tiny_model, tmp_path, precision):
    """And those of named adapters. The stand-in computes nothing, so no value means anything."""
    options = "--device=cuda", "--skip-device-check", "--kv-memory=64MiB", "--max-batch=2", "--precision", precision
    adapter = f"--adapter=tuned={write_random_adapter(tmp_path / 'tuned', 0)}"
    client = serve_all(serve, {"chat": tiny_model, **folders}, *options, adapter, env=with_cudnn(stand_in, tmp_path))
    assert [model.device for model in client.list_models()] == ["cuda"] * (len(folders) + 2)
    assert client.complete("Hi", model="tuned", max_tokens=2).result().finish.model == "tuned"


@pytest.mark.integration
def test_a_padded_batch_gives_what_its_texts_give_alone(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "pads_texts", lambda device: True)
    texts = [EncoderText(np.random.default_rng(n).integers(4, 60, n).tolist(), n // 2) for n in (3, 40, 17, 41)]
    for folder in folders.values():
        runner = EncoderRunner(compile_model(folder, tmp_path), 1)
        np.testing.assert_allclose(runner.run(texts), np.concatenate([runner.run([own]) for own in texts]), atol=1e-4)


@pytest.mark.integration
def test_poolings_prompts_and_dimensions_are_those_of_the_files(serve, folders, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    models = {}
    for index, mode in enumerate(["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]):
        steps = [
            modules.Transformer(str(folders["bert"]), max_seq_length=50),
            modules.Pooling(64, mode, include_prompt=index < 2),
        ]
        prompts = {"prompts": {"query": "find: ", "document": "read it: "}, "default_prompt_name": "document"}
        models[mode] = SentenceTransformer(modules=steps + [modules.Normalize()] * (index % 2), **prompts)
        models[mode].save(str(tmp_path / mode), create_model_card=False)
    client = serve_all(serve, {mode: tmp_path / mode for mode in models}, "--precision", "fp32")
    for mode, model in models.items():
        np.testing.assert_allclose(client.embed_many(TEXTS, model=mode, truncate=True), model.encode(TEXTS), atol=1e-4)
        actual = client.embed_many(TEXTS, model=mode, truncate=True, prompt_name="query", dimensions=8, normalize=True)
        expected = model.encode(TEXTS, prompt_name="query", truncate_dim=8, normalize_embeddings=True)
        np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=mode)


def test_a_step_that_cannot_be_reproduced_stops_the_start(serve, tmp_path):
    folder = write_bert(tmp_path / "model")
    (folder / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Dense"}]))
    with pytest.raises(RuntimeError, match="the module 'Dense' is not supported"):
        serve(model=folder)


@pytest.mark.integration
@pytest.mark.full
@pytest.mark.parametrize(("precision", "least", "tolerance"), [("fp32", 0.9999, 1e-3), ("int8", 0.99, 0.3)])
def test_real_weights(serve, precision, least, tolerance):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    embedders = [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/all-mpnet-base-v2",
    ]
    reranker = "cross-encoder/ms-marco-MiniLM-L6-v2"
    client = serve_all(serve, {name: name for name in (*embedders, reranker)}, "--precision", precision)
    for name in embedders:
        actual, expected = (
            np.array(client.embed_many(REAL_TEXTS, model=name, truncate=True)),
            SentenceTransformer(name).encode(REAL_TEXTS),
        )
        print(name, precision, cosines(actual, expected).min())
        assert cosines(actual, expected).min() > least, name
        np.testing.assert_allclose(np.linalg.norm(actual, axis=1), np.linalg.norm(expected, axis=1), rtol=1e-3)
    expected = CrossEncoder(reranker).predict([(REAL_TEXTS[4], text) for text in REAL_TEXTS])
    actual = scores_of(client, reranker, REAL_TEXTS[4], REAL_TEXTS)
    print(reranker, precision, np.abs(actual - expected).max())
    np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.integration
def test_gguf_files_give_what_their_checkpoints_give(serve, tmp_path):
    """With real tokenizers of each kind, through llama.cpp's converter."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    real = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "pooler": "cross-encoder/ms-marco-MiniLM-L6-v2"}
    folders = {name: snapshot_download(own, allow_patterns=["*.json", "*.safetensors"]) for name, own in real.items()}
    kinds = {"xlm-roberta": "FacebookAI/xlm-roberta-base", "roberta": "FacebookAI/roberta-base"}
    kinds |= {"bert": "google-bert/bert-base-cased", "modernbert": "FacebookAI/roberta-base"}
    for family, source in kinds.items():
        tokenizer = AutoTokenizer.from_pretrained(source, model_max_length=198)
        if family == "modernbert":
            frame = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 0), ("</s>", 2)])
            tokenizer = PreTrainedTokenizerFast(
                tokenizer_object=tokenizer.backend_tokenizer, **tokenizer.special_tokens_map
            )
            tokenizer.backend_tokenizer.post_processor = frame
        options = {"vocab_size": len(tokenizer), "tokenizer": tokenizer, "norm_bias": False}
        folders[family] = write_encoder(tmp_path / family, family, is_reranker=family != "bert", **options)
    shutil.copy(hf_hub_download(kinds["xlm-roberta"], "sentencepiece.bpe.model"), folders["xlm-roberta"])
    files = {name: tmp_path / f"{name}.gguf" for name in folders}
    llama_cpp.convert(*((folders[name], file, "--outtype", "f32") for name, file in files.items()))
    with pytest.raises(StartupError, match="left out this reranker's pooler"):
        open_source(ModelChoice(str(files.pop("pooler"))), tmp_path)

    texts = REAL_TEXTS[:6]
    client = serve_all(serve, files | {"unigram": folders["xlm-roberta"]}, "--precision", "fp32")
    for name in ("minilm", "bert"):
        expected = SentenceTransformer(str(folders[name])).encode(texts, normalize_embeddings=True)
        np.testing.assert_allclose(client.embed_many(texts, model=name, normalize=True), expected, atol=1e-4)
    for name in ("xlm-roberta", "roberta", "modernbert"):
        expected = CrossEncoder(str(folders[name])).predict([("Where?", text) for text in texts])
        np.testing.assert_allclose(scores_of(client, name, "Where?", texts), expected, atol=1e-4, err_msg=name)
    # Text that spells a special token stays text.
    assert 2 not in EncoderTokenizer(folders["xlm-roberta"]).pieces("a</s> </s>", 99).token_ids
    spelled = [scores_of(client, name, "a", ["b</s>c"]) for name in ("unigram", "xlm-roberta")]
    np.testing.assert_allclose(*spelled, atol=1e-5)
