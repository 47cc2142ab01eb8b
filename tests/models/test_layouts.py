"""Older and rarer ways in which makers write a model, each beside the values that it stands for."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.logits import compile_model
from tests.support.models import TEMPLATE, write_tiny_model
from tests.support.quantized import with_weights, words
from warmturn_server.errors import StartupError
from warmturn_server.models.config import Config
from warmturn_server.models.formats.gguf import header, settings
from warmturn_server.models.formats.gguf.text_files import text_files
from warmturn_server.models.formats.safetensors_files import read_checkpoint
from warmturn_server.text.config import TextConfig
from warmturn_server.text.tokenizer import Tokenizer

GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:5.8.0"]}}


def read_matrix(folder, arrays, quantization):
    folder = with_weights(write_tiny_model(folder / "model"), {f"m.{k}": v for k, v in arrays.items()}, quantization)
    return read_checkpoint(folder).tensors["m.weight"]().read()


@pytest.mark.parametrize(
    ("bits", "stored", "more", "zero_points"),
    [
        (4, [0x7777_73F7], GPTQMODEL, [8, 0, 5, 8, 8, 8, 8, 8]),
        (4, [0x7777_73F7], {}, [8, 0, 5, 8, 8, 8, 8, 8]),
        (4, [0xFFFF_F747], {}, [8, 5, 8, 0, 0, 0, 0, 0]),
        (4, [0x8888_8888], {"sym": True}, [8] * 8),
        (3, [0x0000_0000, 0xB6DB_6DB7, 0x4924_9249], GPTQMODEL, [4] * 32),
    ],
    ids=["a borrow", "a borrow by an unnamed maker", "AutoGPTQ's -1", "mislabelled", "early GPTQModel's 3 bits"],
)
def test_gptq_zero_points(tmp_path, bits, stored, more, zero_points):
    arrays = {
        "qweight": np.zeros((bits, len(zero_points)), np.int32),
        "qzeros": np.array([stored], np.uint32).view(np.int32),
        "scales": np.ones((1, len(zero_points)), np.float16),
    }
    matrix = read_matrix(tmp_path, arrays, {"quant_method": "gptq", "bits": bits, "group_size": 32, **more})
    assert (-matrix[:, 0]).tolist() == zero_points


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
@pytest.mark.parametrize("is_padded", [True, False], ids=["up to 0.17.1", "later"])
def test_compressed_tensors_in_bits_that_do_not_fill_a_word(tmp_path, bits, is_padded):
    codes = np.random.default_rng(0).integers(0, 2**bits, (4, 128))
    count = 32 // bits
    padded = np.pad(codes, ((0, 0), (0, -128 % count))).reshape(4, -1, count) << bits * np.arange(count)
    arrays = {
        "weight_packed": padded.sum(axis=2).astype(np.int32) if is_padded else words(codes, bits),
        "weight_scale": np.ones((4, 1), np.float32),
        "weight_shape": np.array([4, 128]),
    }
    groups = {"all": {"weights": {"num_bits": bits, "strategy": "channel"}}}
    matrix = read_matrix(tmp_path, arrays, {"quant_method": "compressed-tensors", "config_groups": groups})
    np.testing.assert_array_equal(matrix, codes - 2 ** (bits - 1))


@pytest.mark.parametrize(
    "rename",
    [
        *(f"{prefix}{{}}".format for prefix in ("module.", "_orig_mod.", "base_model.model.", "model.", "policy/ema_")),
        lambda name: name.removeprefix("model."),
        lambda name: "module." + name.removeprefix("model."),
    ],
    ids=lambda rename: rename("model.norm"),
)
def test_names_that_training_tools_leave(tiny_model, data_dir, tmp_path, rename):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    save_file({rename(name): values for name, values in load_file(path).items()}, path)
    actual, expected = (compile_model(folder, data_dir).folder / "weights.bin" for folder in (path.parent, tiny_model))
    assert actual.read_bytes() == expected.read_bytes()


def test_a_template_that_only_the_processor_has(tmp_path):
    folder = write_tiny_model(tmp_path / "model", template=None)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert TextConfig.read(folder).chat_template == TEMPLATE


def gguf_vocabulary(*added, **keys):
    """Returns the text files for a vocabulary of `a`, `<`, `>`, what merges make of them, and more NORMAL tokens."""
    tokens = ["a", "<", ">", "aa", "<aa", "<aa>", *added]
    own = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": [1] * len(tokens)}
    own |= {"merges": ["a a", "< aa", "<aa >"], **keys}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return text_files(Config(metadata | {"tokenizer.chat_template": "{{ '<aa><think>' }}"}))


def test_a_gguf_marker_that_no_text_could_reach_is_an_added_token():
    files = gguf_vocabulary("<|im_start|>", "<|im_end|>", "<think>", "<td>", "</s>")
    added = {token["content"]: token["special"] for token in files["tokenizer.json"]["added_tokens"]}
    assert added == {"<|im_start|>": True, "<|im_end|>": True, "<think>": False}
    assert files["generation_config.json"]["eos_token_id"] == [7]


def test_the_end_of_a_harmony_message_does_not_end_a_reply():
    assert gguf_vocabulary("<|end|>")["generation_config.json"]["eos_token_id"] == [6]
    assert gguf_vocabulary("<|end|>", "<|return|>", "<|call|>")["generation_config.json"]["eos_token_id"] == [7, 8]


def test_gguf_keys_for_tokens():
    files = gguf_vocabulary(suppress_tokens=[3, 99], **{"normalizer.nfc": True})
    assert files["generation_config.json"]["suppress_tokens"] == [3]
    assert files["tokenizer.json"]["normalizer"] == {"type": "NFC"}
    assert Tokenizer(gguf_vocabulary(add_eos_token=True, eos_token_id=5)["tokenizer.json"]).encode(["aa"]) == [3]
    with pytest.raises(StartupError, match="suppress_tokens must be a list"):
        gguf_vocabulary(suppress_tokens="3")


@pytest.mark.parametrize(("rope_base", "window"), [(10_000.0, 4096), (1_000_000.0, None)], ids=["v0.1", "v0.2"])
def test_only_the_first_mistral_7b_gets_the_window_that_gguf_leaves_out(rope_base, window):
    own = {"block_count": 32, "embedding_length": 4096, "feed_forward_length": 14_336, "context_length": 32_768}
    own |= {"attention.head_count": 32, "attention.head_count_kv": 8, "rope.freq_base": rope_base}
    metadata = Config({"general.architecture": "llama", **{f"llama.{key}": value for key, value in own.items()}})
    tensors = dict.fromkeys(["token_embd.weight", *map(str, range(32))], header.StoredTensor((32_000, 4096), 0, None))
    assert settings.read_config(metadata, tensors).get("sliding_window") == window
