"""Each architecture gives transformers' logits, however its tokens are fed."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.logits import (
    assert_matches_in_every_order,
    compile_model,
    logits_after_chunks,
    reference_logits,
    runner_for,
)
from tests.support.models import FAMILIES, write_family
from warmturn_server.errors import StartupError
from warmturn_server.models.architectures import for_config
from warmturn_server.models.compiled_model import Device, FloatType, Layout, Precision
from warmturn_server.models.config import Config
from warmturn_server.runtime.layouts import open_runner
from warmturn_server.startup.device_check import compare_logits

TOKENS, CHUNKS = list(range(30, 130)), [60, 1, 38, 1]
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
GRANITE_3 = {"model_type": "granite", "architectures": ["GraniteForCausalLM"], "without": ["layer_types"]}
VARIANTS = {
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "mistral with a window of a whole span": ("mistral", {"sliding_window": 64, "head_dim": 32}),
    "qwen2 with an unused window": ("qwen2", {**SLIDING, "use_sliding_window": False, "max_window_layers": 0}),
    "qwen2 with a window in later layers": ("qwen2", {**SLIDING, "max_window_layers": 1}),
    "qwen2 with a window in all layers": ("qwen2", {**SLIDING, "max_window_layers": 0}),
    "qwen3 with layer_types": ("qwen3", {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3 with its usual head size": ("qwen3", {"without": ["head_dim"], "attention_bias": True}),
    "granite 3": ("granitemoehybrid", GRANITE_3),
    "granite 3 with biases": (
        "granitemoehybrid",
        {**GRANITE_3, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    ),
    "lfm2 with full_attn_idxs": ("lfm2", {"without": ["layer_types"], "full_attn_idxs": [0, 3], "norm_eps": 0.1}),
    "lfm2 with biases and a longer kernel": ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "rope_theta": 900.0}),
    "lfm2 untied": ("lfm2", {"tie_embedding": False, "conv_L_cache": 2}),
    "gpt2 untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 70, "layer_norm_epsilon": 0.01}),
}


def reference_runner(model):
    return open_runner(model, Layout.DENSE, FloatType.FP32, 8 << 20, threads=2, is_reference=True)


def error_against_transformers(runner, folder):
    expected = reference_logits(folder, TOKENS)[np.cumsum(CHUNKS) - 1]
    return compare_logits(None, expected, logits_after_chunks(runner, TOKENS, CHUNKS)).logit_error


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_matches_transformers(families, data_dir, family, layout):
    assert_matches_in_every_order(runner_for(compile_model(families[family], data_dir), layout), families[family])


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_configurations(tmp_path, variant):
    family, options = VARIANTS[variant]
    folder = write_family(tmp_path / "model", family, **options)
    for layout in Layout:
        assert_matches_in_every_order(runner_for(compile_model(folder, tmp_path), layout), folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ({"layer_types": None}, "Mamba layers"),
        ({"num_local_experts": 4}, "experts"),
        ({"position_embedding_type": "nope"}, "position_embedding_type"),
    ],
)
def test_the_other_granites_are_refused_by_name(change, cause):
    with pytest.raises(StartupError, match=cause):
        for_config(Config(FAMILIES["granitemoehybrid"] | change))


def test_gpt2_as_first_published(families, tmp_path):
    """With no prefix on its names, and with each layer's causal mask among the weights."""
    folder = write_family(tmp_path / "model", "gpt2")
    weights = {name.removeprefix("transformer."): w for name, w in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"h.0.attn.bias": np.ones((1, 1, 8, 8), np.uint8)}, folder / "model.safetensors")
    assert_matches_in_every_order(runner_for(compile_model(folder, tmp_path)), families["gpt2"])


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    """Models whose matrices both precisions hold exactly, so that any error is the graph's."""
    folders = {}
    for family in FAMILIES:
        folders[family] = write_family(tmp_path_factory.mktemp(family) / "model", family)
        weights = load_file(folders[family] / "model.safetensors")
        for name in [name for name, tensor in weights.items() if tensor.ndim == 2]:
            weights[name] = np.sign(weights[name]) * (np.abs(weights[name]) > 0.07) * np.float32(127 / 1024)
        save_file(weights, folders[family] / "model.safetensors", {"format": "pt"})
    return folders


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_quantized_graphs(rounded, data_dir, family, precision):
    model = compile_model(rounded[family], data_dir, precision)
    assert error_against_transformers(reference_runner(model), rounded[family]) < 1e-4
    for layout in Layout:  # these also round their activations to int8
        assert error_against_transformers(runner_for(model, layout), rounded[family]) < 0.08


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_dense_cuda_graph_is_right_when_the_cpu_runs_it(rounded, data_dir, family, precision):
    model = compile_model(rounded[family], data_dir, precision, "cuda")
    on_cpu = replace(model, target=replace(model.target, device=Device.CPU, precision=Precision.FP16))
    assert error_against_transformers(runner_for(on_cpu, "dense"), rounded[family]) < 0.02


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 0.01), ("bf16", 0.08), ("int8", 0.08)])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_graph_is_right(families, data_dir, family, precision, limit):
    model = compile_model(families[family], data_dir, precision, "cuda")
    assert error_against_transformers(reference_runner(model), families[family]) < limit
