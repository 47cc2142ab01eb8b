"""GGUF files from llama.cpp's converter, beside transformers and the gguf package's own dequantizer."""

import contextlib
import json
import math
import shutil
import struct
import tracemalloc
import unicodedata

import gguf
import numpy as np
import onnx
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.models.gguf_families import NAMES, write_for_converter
from tests.runtime.test_cuda_stand_in import WITH_EXPERTS, probe
from tests.support import llama_cpp
from tests.support.adapters import adapted_logits, write_adapter
from tests.support.logits import (
    compile_model,
    error_of_kept_weights,
    logits_after_chunks,
    reference_logits,
    runner_for,
)
from tests.support.models import IM_END, NUM_TOKENS, write_tiny_model
from tests.support.quantized import PACKINGS, write_pair
from tests.support.server import run_server_command
from warmturn_server.errors import StartupError
from warmturn_server.models import hub
from warmturn_server.models.config import Config
from warmturn_server.models.formats.gguf import blocks, header, projector
from warmturn_server.models.formats.gguf.checkpoint import read_gguf
from warmturn_server.models.formats.gguf.text_files import text_files
from warmturn_server.models.sources import ModelChoice, open_source
from warmturn_server.text.tokenizer import Tokenizer

pytestmark = pytest.mark.integration

Kind = gguf.GGMLQuantizationType
TOKENS = np.random.default_rng(0).integers(0, 256, 90).tolist()
MIXED_TEXT = (
    "It's 12345.6789 o'clock, I'M sure!\r\n\n\t  def f(x):\n    return x/2  \n Århus cafe\u0301 Привет, 世界! "
    "مرحبا ١٢٣ नमस्ते สวัสดี 한국어 👩‍👩‍👧 \N{GRINNING FACE}x²"
)


@pytest.fixture(scope="module")
def converted(tmp_path_factory, real_model):
    """A folder with each family's checkpoint and its NAME.gguf, and some more files."""
    root = tmp_path_factory.mktemp("gguf")
    jobs = [(write_for_converter(root / name, name), root / f"{name}.gguf", "--outtype", "f32") for name in NAMES]
    wide = write_tiny_model(root / "wide", hidden_size=256, intermediate_size=512, max_position_embeddings=4096)
    (root / "split").mkdir()
    llama_cpp.convert(
        *jobs,
        (wide, root / "wide.gguf", "--outtype", "f16"),
        (root / "llama", root / "split/tiny-BF16.gguf", "--outtype", "bf16", "--split-max-tensors", "8"),
        (real_model, root / "real.gguf", "--outtype", "q8_0"),
    )
    return root


def rewrite(source, target, kind_for=lambda name: None, changes=(), renames=()):
    """Copies a file with the gguf package, quantizing the matrices for which `kind_for` gives a type.

    `changes` sets keys, or removes those that it sets to None.
    """
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, "")
    writer.kv_data[0].clear()
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    for key, value in ({key: field.contents() for key, field in fields.items()} | dict(changes)).items():
        if value is not None:
            new_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, *fields[key].types[:2] if key in fields else [new_type])
    for tensor in reader.tensors:
        is_matrix = tensor.data.ndim > 1 and not tensor.data.shape[-1] % 32 and tensor.name.endswith("weight")
        kind = kind_for(tensor.name) if is_matrix and "gate_inp" not in tensor.name else None
        data = gguf.quantize(tensor.data.astype(np.float32), kind) if kind else tensor.data
        writer.add_tensor(dict(renames).get(tensor.name, tensor.name), data, raw_dtype=kind or tensor.tensor_type)
    save(writer)
    return target


def save(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("name", NAMES)
def test_every_family_gives_the_logits_of_its_checkpoint(converted, data_dir, name):
    runner = runner_for(compile_model(converted / f"{name}.gguf", data_dir))
    expected = reference_logits(converted / name, TOKENS)[[59, 60, 89], :NUM_TOKENS]
    np.testing.assert_allclose(logits_after_chunks(runner, TOKENS, [60, 1, 29])[:, :NUM_TOKENS], expected, atol=2e-4)


@pytest.mark.parametrize("name", NAMES)
def test_every_family_keeps_a_mixture_of_types(converted, data_dir, tmp_path, name):
    def kind_for(tensor):
        kinds = {"attn_v": Kind.Q5_0, "ffn_down": Kind.Q5_1, "attn_output": Kind.Q8_0, "ssm_out": Kind.Q4_0}
        kinds |= {"_exps": Kind.MXFP4} if name == "gpt_oss" else {}
        return next((kind for part, kind in reversed(kinds.items()) if part in tensor), Kind.Q4_1)

    assert (
        error_of_kept_weights(rewrite(converted / f"{name}.gguf", tmp_path / "mixed.gguf", kind_for), data_dir) < 1e-4
    )


LINEAR, YARN = {"rope_type": "linear", "factor": 4.0}, {"rope_type": "yarn", "factor": 4.0}
# What a file may say, and the same in config.json.
ROPES = {
    "the old key": ({"scale_linear": 4.0}, LINEAR),
    "no type": ({"scaling.factor": 4.0}, LINEAR),
    "a factor that is turned off": ({"scaling.type": "none", "scaling.factor": 4.0}, None),
    "yarn_attn_factor": (
        {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.yarn_attn_factor": 0.878}
        | {"scaling.original_context_length": 1024},
        YARN | {"original_max_position_embeddings": 1024, "attention_factor": 1.13863},
    ),
}


def with_rope(converted, target, name, **more):
    changes = {f"qwen3.rope.{key}": value for key, value in ROPES[name][0].items()}
    return rewrite(converted / "qwen3.gguf", target, changes=changes | more)


@pytest.mark.parametrize("name", ROPES)
def test_rope_keys_mean_what_they_do_to_llama_cpp(converted, data_dir, tmp_path, name):
    path = shutil.copytree(converted / "qwen3", tmp_path / "checkpoint") / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"rope_parameters": config["rope_parameters"] | (ROPES[name][1] or {})}))
    runner = runner_for(compile_model(with_rope(converted, tmp_path / "model.gguf", name), data_dir))
    actual, expected = logits_after_chunks(runner, TOKENS, [90])[0], reference_logits(path.parent, TOKENS)[-1]
    np.testing.assert_allclose(actual[:NUM_TOKENS], expected[:NUM_TOKENS], atol=2e-4)


def test_a_file_gives_its_pooling_and_suppressed_tokens_also_once_compiled(converted, serve, tmp_path):
    changes = {"qwen3.pooling_type": int(gguf.PoolingType.LAST), "tokenizer.ggml.add_eos_token": True}
    changes["tokenizer.ggml.suppress_tokens"] = [97, 98, 9999]
    file = rewrite(converted / "qwen3.gguf", tmp_path / "model.gguf", changes=changes)
    arguments = "--model", file, "--precision", "fp32", "--data-dir", tmp_path / "data", "--output", tmp_path / "out"
    assert run_server_command("compile", *arguments).returncode == 0
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["suppress_tokens"] == [97, 98]
    client = serve(model=tmp_path / "out").client
    assert client.embed("Hello") == pytest.approx(client.embed_tokens([*b"Hello", IM_END])[-1], abs=1e-5)
    assert client.complete("Hello", max_tokens=1, token_bias={97: 90, 98: 90, 99: 50}).result().text == "c"
    assert list(client.score("Hello").token_ids) == list(b"Hello")


@pytest.mark.full
@pytest.mark.parametrize("name", ROPES)
def test_llama_cpp_itself_gives_the_same_embedding(converted, serve, tmp_path, name):
    changes = {"qwen3.pooling_type": int(gguf.PoolingType.LAST), "tokenizer.ggml.add_eos_token": True}
    changes["tokenizer.ggml.merges"] = ["q q"]  # it needs one
    tokens = header.read_files([converted / "qwen3.gguf"])[0]["tokenizer.ggml.tokens"]
    changes["tokenizer.ggml.tokens"] = ["qq", *tokens[1:]]
    file, text = with_rope(converted, tmp_path / "model.gguf", name, **changes), "The ferry left at six. " * 4
    actual = serve("--precision", "fp32", model=file).client.embed(text, normalize=True)
    assert actual == pytest.approx(llama_cpp.embed(file, text), abs=1e-4)


@pytest.mark.parametrize("kind", [*blocks.TYPES, "IQ2_XS", "TQ2_0"])
def test_blocks_unpack_as_the_gguf_package_does(tmp_path, kind):
    size, num_bytes = gguf.GGML_QUANT_SIZES[Kind[kind]]
    data = np.random.default_rng(0).integers(0, 256, (4000, num_bytes), np.uint8)
    with np.errstate(all="ignore"):
        data = data[(np.abs(gguf.dequantize(data, Kind[kind])) < 1e8).all(axis=1)][:600].reshape(200, -1)
    data.tofile(path := tmp_path / "blocks")
    rows = header.FileArray(path, "blocks", 0, data.shape, kind, data.dtype)
    tensor = blocks.open_tensor(header.StoredTensor((200, 3 * size), Kind[kind], rows))
    expected = gguf.dequantize(data, Kind[kind])
    assert (np.abs(tensor.read() - expected) <= 1e-6 * np.abs(expected).max(axis=1, keepdims=True)).all()
    assert bool(tensor.packing) == (kind in blocks.TYPES)
    for piece in tensor.code_pieces() if tensor.packing else ():
        middle = 2 ** (tensor.packing.bits - 1)
        assert -middle <= piece.codes.min() <= piece.codes.max() < middle
        assert piece.offsets.any() == tensor.packing.has_offsets


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M", "Q6_K", "Q3_K_M", "Q2_K", "Q4_0", "Q8_0", "IQ4_XS", "IQ4_NL"])
def test_files_from_llama_quantize_keep_their_weights(converted, data_dir, tmp_path, kind):
    assert (
        error_of_kept_weights(llama_cpp.quantize(converted / "wide.gguf", tmp_path / "model.gguf", kind), data_dir)
        < 1e-4
    )


def test_int4_narrows_wider_types_and_keeps_the_others(converted, data_dir, tmp_path):
    files = [
        rewrite(converted / "wide.gguf", tmp_path / f"{k.name}.gguf", lambda _, k=k: k) for k in (Kind.Q4_1, Kind.Q8_0)
    ]
    small, wide = (
        [compile_model(file, data_dir, p).folder / "weights.bin" for p in ("int8", "int4")] for file in files
    )
    assert small[0].read_bytes() == small[1].read_bytes()
    graph = onnx.load(wide[0].with_name("reference.onnx"), load_external_data=False).graph
    blocks = [math.prod(t.dims) for t in graph.initializer if t.name.endswith(".scales") and t.name.startswith("blk.")]
    # A block loses 16 bytes of codes, and gains an offset of 4. Tensors start at multiples of 4,096.
    saved = wide[0].stat().st_size - wide[1].stat().st_size
    assert saved == pytest.approx(12 * sum(blocks), rel=0.02)


def test_a_real_model_answers_as_its_checkpoint_does_and_compiles_ahead(converted, real_model, serve, tmp_path):
    arguments = "--model", converted / "real.gguf", "--data-dir", tmp_path / "data", "--output", tmp_path / "out"
    assert run_server_command("compile", *arguments).returncode == 0
    shutil.rmtree(tmp_path / "data")
    client = serve(model=tmp_path / "out").client
    reply = client.create_session().generate("What is the capital of France?", max_tokens=30).result()
    assert (reply.text, reply.finish.reason.name) == ("The capital of France is Paris.", "END_OF_TURN")
    assert client.get_model().name == "real.gguf"
    original = tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json"))
    assert list(client.tokenize(MIXED_TEXT)) == original.encode(MIXED_TEXT).ids


def test_a_fine_tune_whose_markers_are_normal_tokens_answers_as_the_right_file_does(converted, serve, tmp_path):
    metadata = header.read_files([converted / "real.gguf"])[0]
    types = metadata["tokenizer.ggml.token_type"]
    assert metadata["tokenizer.ggml.tokens"][1:3] == ["<|im_start|>", "<|im_end|>"]
    changes = {"tokenizer.ggml.token_type": [types[0], *[int(gguf.TokenType.NORMAL)] * 2, *types[3:]]}
    changes |= {f"tokenizer.ggml.{name}_token_id": 0 for name in ("bos", "eos", "padding")}  # the base model's
    client = serve(model=rewrite(converted / "real.gguf", tmp_path / "tuned.gguf", changes=changes)).client
    reply = client.create_session().generate("What is the capital of France?", max_tokens=30).result()
    assert (reply.text, reply.finish.reason.name) == ("The capital of France is Paris.", "END_OF_TURN")


@pytest.mark.parametrize(
    ("name", "changes", "ends", "start"),
    [
        ("qwen2", {"eos_token_id": 151_645}, {"<|im_end|>", "<|endoftext|>"}, []),
        ("gemma-4", {"eos_token_id": 106, "add_bos_token": False}, {"<turn|>", "<eos>", "<|tool_response>"}, [2]),
        ("llama-bpe", {}, {"<|end_of_text|>", "<|eot_id|>"}, [128_000]),
    ],
)
def test_real_vocabularies_have_all_their_end_tokens_and_their_start(name, changes, ends, start):
    metadata = header.read_files([llama_cpp.LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"])[0]
    files = text_files(Config(metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}))
    assert {metadata["tokenizer.ggml.tokens"][i] for i in files["generation_config.json"]["eos_token_id"]} == ends
    assert Tokenizer(files["tokenizer.json"]).start_ids == start


@pytest.mark.full
@pytest.mark.parametrize("model", ["ibm-granite/granite-4.0-350m", "openai-community/gpt2"])
def test_other_real_tokenizers_give_their_own_ids(tmp_path, model):
    llama_cpp.convert((folder := hub.locate(model).folder, tmp_path / "vocabulary.gguf", "--vocab-only"))
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert tokenizer_of(tmp_path / "vocabulary.gguf").encode([MIXED_TEXT]) == original.encode(MIXED_TEXT).ids


def tokenizer_of(path):
    return Tokenizer(json.loads(json.dumps(text_files(Config(header.read_files([path])[0]))["tokenizer.json"])))


@pytest.mark.parametrize(
    "name",
    [
        *("llama-bpe", "llama-spm", "qwen35"),
        *(pytest.param(name, marks=pytest.mark.full) for name in ("gemma-4", "qwen2", "phi-3", "gpt-2", "refact")),
    ],
)
def test_real_vocabularies_give_the_ids_that_were_recorded_from_their_originals(name):
    path = llama_cpp.LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    tokenizer, separator = tokenizer_of(path), "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    for text, line in zip(texts, lines, strict=True):
        # A few of Qwen3.5's were recorded without the NFC step that its tokenizer has in transformers.
        if unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode([text]) == list(map(int, line.split())), text
    expected = unicodedata.normalize("NFC", MIXED_TEXT) if name.startswith("qwen") else MIXED_TEXT
    assert tokenizer.decode(tokenizer.encode([MIXED_TEXT])) == expected
    assert len(tokenizer.start_ids) == (name in ("llama-bpe", "llama-spm", "gemma-4", "phi-3"))
    controls = "".join(tokenizer.control_ids)
    assert not set(tokenizer.encode([controls])) & set(tokenizer.control_ids.values())


def test_a_split_file_is_found_by_any_part_or_by_its_folder(converted, data_dir, tmp_path):
    parts = sorted((converted / "split").iterdir())
    assert len(parts) == 3
    models = {compile_model(path, data_dir).folder for path in (parts[0], parts[2], converted / "split")}
    model = compile_model(converted / "split", data_dir, gguf_file="bf16")
    assert models == {model.folder}
    actual = logits_after_chunks(runner_for(model), TOKENS, [90])[0]
    np.testing.assert_allclose(actual, reference_logits(converted / "llama", TOKENS)[-1], atol=0.05)
    (shutil.copytree(converted / "split", tmp_path / "copy") / parts[1].name).unlink()
    with pytest.raises(StartupError, match=f"cannot read .*{parts[1].name}"):
        compile_model(tmp_path / "copy", data_dir)
    with pytest.raises(StartupError, match="one of 3 parts"):
        compile_model(shutil.copy(parts[0], tmp_path / "renamed.gguf"), data_dir)


def test_a_model_is_found_by_its_content_among_other_files(converted, data_dir, tmp_path):
    expected = compile_model(converted / "llama.gguf", data_dir).folder
    for model, other in ("sha256-6a0746a1", "sha256-4fa551d4"), ("model.gguf", "calibration.gguf"):
        (folder := tmp_path / model.partition(".")[0]).mkdir()
        shutil.copy(converted / "llama.gguf", folder / model)
        rewrite(converted / "llama.gguf", folder / other, changes={"general.type": "imatrix"})
        (folder / "sha256-8ab4849b").write_text("{{ .Prompt }}")
        assert {compile_model(path, data_dir).folder for path in (folder, folder / model)} == {expected}


ADAPTED = ["llama", "qwen2", "granite", "granitemoehybrid", "gemma3", "gemma4", "phi3", "lfm2", "qwen3_5"]


@pytest.fixture(scope="module")
def adapters(converted, tmp_path_factory):
    """Each family's adapter as GGUF, and the logits that peft gives with it."""
    root, expected = tmp_path_factory.mktemp("adapters"), {}
    targets = {
        "llama": ["embed_tokens", "lm_head", "q_proj", "k_proj", "down_proj"],
        "granitemoehybrid": ["v_proj", "input_linear", "output_linear"],
    }
    for name in ADAPTED:
        expected[name] = write_adapter(converted / name, root / name, target_modules=targets.get(name, "all-linear"))
    llama_cpp.convert(
        *((root / name, root / f"{name}.gguf", "--base", str(converted / name), "--outtype", "f32") for name in ADAPTED)
    )
    return {name: (root / f"{name}.gguf", logits) for name, logits in expected.items()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTED)
def test_an_adapter_as_gguf_is_merged_into_either_kind_of_base(converted, adapters, data_dir, name):
    adapter, expected = adapters[name]
    for base in converted / f"{name}.gguf", converted / name:
        actual = adapted_logits(base, data_dir, adapter=str(adapter))
        np.testing.assert_allclose(actual[:NUM_TOKENS], expected[:NUM_TOKENS], atol=2e-4)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_as_gguf_changes_each_expert(converted, data_dir, tmp_path, name):
    """peft no longer writes a pair for each expert, so the same changes are made in a copy of the base."""
    base, random = shutil.copy(converted / f"{name}.gguf", tmp_path / "merged.gguf"), np.random.default_rng(0)
    reader = gguf.GGUFReader(base, "r+")
    writer = gguf.GGUFWriter(tmp_path / "adapter.gguf", reader.fields["general.architecture"].contents())
    writer.add_type("adapter")
    writer.add_float32("adapter.lora.alpha", 6)
    for tensor in reader.tensors:
        if tensor.name.endswith(("up_exps.weight", "down_exps.weight")):
            count, height, width = tensor.data.shape
            a, b = (
                random.normal(0, 0.1, shape).astype(np.float32) for shape in ((count, 2, width), (count, height, 2))
            )
            tensor.data[:] += 3 * b @ a
            writer.add_tensor(f"{tensor.name}.lora_a", a)
            writer.add_tensor(f"{tensor.name}.lora_b", b)
    save(writer)
    actual = adapted_logits(converted / f"{name}.gguf", data_dir, adapter=str(tmp_path / "adapter.gguf"))
    np.testing.assert_allclose(actual, adapted_logits(base, data_dir), atol=2e-4)


def test_an_adapter_as_gguf_that_does_not_fit_is_refused_by_name(converted, adapters, data_dir, tmp_path):
    adapter = adapters["llama"][0]
    activated = rewrite(adapter, tmp_path / "alora.gguf", changes={"adapter.alora.invocation_tokens": [1]})
    for base, file, cause in [
        ("qwen2.gguf", adapter, "an adapter for llama, and the base model is qwen2"),
        ("wide.gguf", adapter, "does not fit the base model"),
        ("llama.gguf", converted / "llama.gguf", "not an adapter"),
        (
            "gpt2.gguf",
            rewrite(adapter, tmp_path / "gpt2.gguf", changes={"general.architecture": "gpt2"}),
            "gpt2 is not",
        ),
        ("llama.gguf", activated, "alora invocation tokens"),
    ]:
        with pytest.raises(StartupError, match=cause):
            compile_model(converted / base, data_dir, adapter=str(file))


def test_a_choice_of_files_is_listed(converted, data_dir):
    with pytest.raises(StartupError, match=r"several GGUF files.*gemma4 with experts.gguf, gemma4.gguf$"):
        compile_model(converted, data_dir, gguf_file="gemma4")
    with pytest.raises(StartupError, match=r"no GGUF file like 'Q4_K_M'.*wide.gguf"):
        compile_model(converted, data_dir, gguf_file="Q4_K_M")
    with pytest.raises(StartupError, match="there is no file"):
        compile_model(converted / "missing.gguf", data_dir)


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("splitting rule 'chameleon'", {"changes": {"tokenizer.ggml.pre": "chameleon"}}),
        ("tokenizer model 'bert'", {"changes": {"tokenizer.ggml.model": "bert"}}),
        ("architecture 'mamba'", {"changes": {"general.architecture": "mamba"}}),
        ("attention.causal False", {"changes": {"llama.attention.causal": False}}),
        ("rope.scaling.type 'dynamic'", {"changes": {"llama.rope.scaling.type": "dynamic"}}),
        ("normalizer.lowercase True", {"changes": {"tokenizer.ggml.normalizer.lowercase": True}}),
        ("mirostat 2", {"changes": {"general.sampling.mirostat": 2}}),
        ("of type 'adapter': give it as --adapter", {"changes": {"general.type": "adapter"}}),
        ("lacks the weights", {"changes": {"llama.block_count": 4_000_000_000}}),
        ("tensor 'blk.0.attn_q.scale'", {"renames": {"blk.0.ffn_norm.weight": "blk.0.attn_q.scale"}}),
    ],
)
def test_what_is_not_supported_is_named(converted, data_dir, tmp_path, cause, options):
    with pytest.raises(StartupError, match=f"model.gguf.*{cause}"):
        compile_model(rewrite(converted / "llama.gguf", tmp_path / "model.gguf", **options), data_dir)


def with_header(num_tensors, num_keys, rest):
    return b"GGUF" + struct.pack("<IQQ", 3, num_tensors, num_keys) + rest


KEY, HUGE = struct.pack("<Q", 1) + b"k", 1 << 40


@pytest.mark.parametrize(
    ("cause", "start"),
    [
        ("damaged", with_header(HUGE, 0, b"")),
        ("damaged", with_header(0, HUGE, b"")),
        ("damaged", with_header(0, 1, struct.pack("<Q", HUGE))),
        ("damaged", with_header(0, 1, KEY + struct.pack("<IIQ", 9, 0, 1 << 29))),
        ("damaged", with_header(0, 1, KEY + struct.pack("<IIQ", 9, 8, HUGE))),
        ("damaged", with_header(1, 0, KEY + struct.pack("<IQQIQ", 2, HUGE, HUGE, 0, 0))),
        ("unknown type 999", with_header(1, 0, KEY + struct.pack("<IQIQ", 1, 32, 999, 0))),
        ("version 1", b"GGUF\1\0\0\0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_with_huge_claims_allocates_nothing(tmp_path, cause, start):
    with (path := tmp_path / "huge.gguf").open("wb") as file:
        file.write(start)
        file.truncate(1 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(StartupError, match=f"huge.gguf.*{cause}"):
            read_gguf(path, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gemma4"])
def test_a_cut_or_damaged_file_loads_or_gets_a_clear_error(converted, tmp_path, name):
    whole, path = (converted / f"{name}.gguf").read_bytes(), tmp_path / "model.gguf"
    header_size = gguf.GGUFReader(converted / f"{name}.gguf").data_offset

    @given(st.integers(0, len(whole) - 33), st.randoms(use_true_random=False))
    def check(length, random):
        path.write_bytes(whole[:length])
        with pytest.raises(StartupError, match=r"model\.gguf"):
            read_gguf(path, tmp_path)
        damaged = bytearray(whole)
        damaged[random.randrange(header_size)] = random.randrange(256)
        path.write_bytes(damaged)
        with contextlib.suppress(StartupError):
            open_source(ModelChoice(str(path)), tmp_path)

    check()


@pytest.mark.parametrize("layout", ["paged", pytest.param("dense", marks=pytest.mark.full)])
def test_every_packing_stays_on_the_device(converted, stand_in, data_dir, tmp_path, layout):
    kinds = {"attn_v": Kind.Q5_0, "ffn_down": Kind.Q5_1, "attn_output": Kind.Q8_0, "ffn_up": Kind.Q4_0}
    mixed = rewrite(
        converted / "wide.gguf", tmp_path / "mixed.gguf", lambda name: kinds.get(name.split(".")[-2], Kind.Q4_1)
    )
    shuffled, _ = write_pair(tmp_path, *PACKINGS["gptq in activation order"])
    experts = rewrite(converted / "qwen3_moe.gguf", tmp_path / "experts.gguf", lambda _: Kind.Q4_1)
    for report in probe(stand_in | WITH_EXPERTS, data_dir, "int8", layout, mixed, shuffled, experts):
        assert list(report["placement"]) == ["CUDAExecutionProvider"]
        assert "MatMulNBits" in report["placement"]["CUDAExecutionProvider"]
        assert report["decode"]["to_host"] == 2 * 288 * 4


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("A-4B-Q4_K_M.gguf", ["mmproj-A-4B-Q8_0.gguf", "mmproj-A-4B-f16.gguf"], "mmproj-A-4B-f16.gguf"),
        ("Q4/A-UD-Q4_K_XL-00001-of-00002.gguf", ["A-Q8_0.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        ("A-Q4_0.gguf", ["B-Q4_0.gguf", "mmproj-model-f16.gguf"], None),
        ("A-Q4_0.gguf", ["mmproj-B-f16.gguf", "other/mmproj-A-f16.gguf"], None),
    ],
)
def test_a_projector_is_used_only_if_it_can_be_no_other_models(model, others, expected):
    assert projector.choose(model, [model, *others]) == expected
