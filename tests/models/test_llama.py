"""Compiled graphs give transformers' logits, for model folders as they really come."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.logits import compile_model, logits_after_chunks, reference_logits, runner_for
from tests.support.models import write_tiny_model
from warmturn_server.models.compiled_model import Layout
from warmturn_server.startup.device_check import compare_logits

TOKENS = np.random.default_rng(1).integers(0, 256, 150).tolist()
CHUNKS = [70, 1, 57, 1, 1, 20]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "no kv head count": {"without": ["num_key_value_heads"]},
    "one kv head": {"num_key_value_heads": 1},
    "head_dim unlike hidden over heads": {"head_dim": 48},
    "biases": {"attention_bias": True, "mlp_bias": True, "biases": ("_proj",)},
    "defaults": {"without": ["rope_theta", "rms_norm_eps", "max_position_embeddings"], "rope_scaling": None},
    "rope_parameters": {"without": ["rope_theta"], "rope_parameters": {"rope_type": "default", "rope_theta": 300}},
    "linear rope keyed by type": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3 rope": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "yarn": {"rope_scaling": {"type": "yarn", **YARN}},
    "yarn without truncation": {"rope_scaling": {"rope_type": "yarn", **YARN, "truncate": False, "beta_fast": 4}},
    "yarn with its own amplitude": {"rope_scaling": {"rope_type": "yarn", **YARN, "attention_factor": 0.8}},
    "yarn with mscale": {"rope_scaling": {"rope_type": "yarn", **YARN, "mscale": 0.5, "mscale_all_dim": 2.0}},
    "unused sliding window": {"sliding_window": 8, "use_sliding_window": False, "torch_dtype": "float32"},
}


def our_logits(folder, data_dir, layout="paged", precision="fp32", **options):
    return logits_after_chunks(
        runner_for(compile_model(folder, data_dir, precision), layout, **options), TOKENS, CHUNKS
    )


def assert_matches(folder, reference_folder, data_dir):
    expected = reference_logits(reference_folder, TOKENS)[np.cumsum(CHUNKS) - 1]
    for layout in Layout:
        np.testing.assert_allclose(our_logits(folder, data_dir, layout), expected, atol=1e-4)
        assert compare_logits(layout, expected, our_logits(folder, data_dir, layout, "int8")).logit_error < 0.08


@pytest.mark.integration
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    folder = write_tiny_model(tmp_path / "model", **VARIANTS[variant])
    assert_matches(folder, folder, tmp_path)


@pytest.mark.integration
def test_biases_count_without_their_flag(tmp_path):
    biases = ("q_proj", "k_proj", "v_proj", "o_proj")
    flagged = write_tiny_model(tmp_path / "flagged", biases=biases, attention_bias=True)
    assert_matches(write_tiny_model(tmp_path / "model", biases=biases), flagged, tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize("names", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_tied_embeddings_under_either_name(tmp_path, names):
    usual, folder = (write_tiny_model(tmp_path / name, tie_word_embeddings=True) for name in ("usual", "model"))
    weights = load_file(usual / "model.safetensors")
    table = weights.pop("model.embed_tokens.weight")
    save_file(weights | {f"{name}.weight": table for name in names}, folder / "model.safetensors")
    assert_matches(folder, usual, tmp_path)
    for precision in ("fp32", "int8"):
        sizes = {(compile_model(f, tmp_path, precision).folder / "weights.bin").stat().st_size for f in (usual, folder)}
        assert len(sizes) == 1


def test_yarn_lengthens_the_context(tmp_path):
    folder = write_tiny_model(tmp_path / "model", max_position_embeddings=64, rope_scaling={"type": "yarn", **YARN})
    assert compile_model(folder, tmp_path).shape.context_length == 256


@pytest.mark.integration
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_shards_beside_stray_files(tmp_path, dtype):
    folder = write_tiny_model(tmp_path / "model")
    weights = {name: tensor.astype(dtype) for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in shards if shards[name] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    (folder / "consolidated.safetensors").write_text("not weights")
    (folder / "pytorch_model.bin").write_text("not weights")
    assert_matches(folder, folder, tmp_path)


@pytest.mark.parametrize(("kv_type", "low", "high"), [("fp16", 1e-5, 5e-3), ("bf16", 2e-3, 5e-2)])
def test_narrow_caches_cost_only_their_rounding(tiny_model, data_dir, kv_type, low, high):
    difference = our_logits(tiny_model, data_dir, kv_type=kv_type) - our_logits(tiny_model, data_dir)
    assert low < np.abs(difference).max() < high
