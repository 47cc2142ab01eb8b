"""Each architecture gives transformers' logits, however its tokens are fed."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.logits import (
    assert_matches_in_every_order,
    compile_model,
    graph_as_loaded,
    logits_after_chunks,
    reference_logits,
    reference_model,
    runner_for,
)
from tests.support.models import FAMILIES, IM_END, is_router, write_family
from warmturn_server.errors import StartupError
from warmturn_server.kv_cache.allocation import open_runner
from warmturn_server.models.architectures import for_config
from warmturn_server.models.compiled_model import Device, FloatType, Layout, Precision, Target
from warmturn_server.models.config import Config
from warmturn_server.models.sources import ModelChoice, open_source
from warmturn_server.startup.device_check import compare_logits
from warmturn_server.text.config import TextConfig

pytestmark = pytest.mark.integration

TOKENS, CHUNKS = list(range(30, 130)), [60, 1, 38, 1]
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
GRANITE_3 = {"model_type": "granite", "architectures": ["GraniteForCausalLM"], "without": ["layer_types"]}
ROPE_BY_KIND = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 9000.0},
}
LONG_ROPE = {"type": "longrope", "short_factor": [1 + n / 4 for n in range(8)], "long_factor": [9.0] * 8}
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
    "granite with mamba, groups and biases": (
        "granite with mamba",
        {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 2, "mamba_expand": 1},
    ),
    "nemotron_h with grouped, latent experts": (
        "nemotron_h",
        {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "moe_latent_size": 32, "routed_scaling_factor": 2.5},
    ),
    "nemotron_h with biases": ("nemotron_h", {"hybrid_override_pattern": "M--*", "mlp_bias": True, "use_bias": True}),
    "lfm2 with full_attn_idxs": ("lfm2", {"without": ["layer_types"], "full_attn_idxs": [0, 3], "norm_eps": 0.1}),
    "lfm2 with biases and a longer kernel": ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "rope_theta": 900.0}),
    "lfm2 untied": ("lfm2", {"tie_embedding": False, "conv_L_cache": 2}),
    "lfm2_moe without a bias": (
        "lfm2_moe",
        {"use_expert_bias": False, "num_dense_layers": 0, "routed_scaling_factor": 2.0},
    ),
    "qwen3_moe with weights as they are": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0], **SLIDING}),
    "qwen3_moe with every other layer dense": ("qwen3_moe", {"decoder_sparse_step": 2, "num_experts_per_tok": 1}),
    "qwen3_5 by interval": ("qwen3_5", {"without": ["layer_types"], "full_attention_interval": 3, "head_dim": 256}),
    "gemma3 with rope by kind of layer": ("gemma3", {"without": ["rope_scaling"], "rope_parameters": ROPE_BY_KIND}),
    "gemma4 with heads of 512": ("gemma4", {"without": ["global_head_dim"], "num_kv_shared_layers": 1}),
    "gemma4 unified": ("gemma4", {"model_type": "gemma4_unified_text", "without": ["hidden_size_per_layer_input"]}),
    "phi3 with longrope": ("phi3", {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 200}),
    "phi3 with a window": ("phi3", {"sliding_window": 30, "partial_rotary_factor": 1.0}),
    "smollm3 by interval": ("smollm3", {"without": ["no_rope_layers"], "no_rope_layer_interval": 2, **SLIDING}),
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
    ("family", "change", "message"),
    [
        ("granite with mamba", {"time_step_limit": [0.01, 0.1]}, "time_step_limit"),
        ("granite with mamba", {"mamba_n_groups": 3}, "multiple of its groups"),
        ("granite with mamba", {"mamba_d_state": 512}, "up to 256"),
        ("nemotron_h", {"hybrid_override_pattern": "M*X"}, "layer type 'X'"),
        ("nemotron_h", {"hybrid_override_pattern": "M-M"}, "at least one attention layer"),
        ("nemotron_h", {"n_group": 3}, "n_group"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act"),
    ],
)
def test_mamba_settings_that_we_lack_are_refused_by_name(family, change, message):
    with pytest.raises(StartupError, match=message):
        for_config(Config(FAMILIES[family] | change))


def saved_by_transformers(folder, target):
    reference_model(folder).save_pretrained(target)
    shutil.copy(folder / "tokenizer.json", target)
    return target


def test_granite_with_experts_and_no_rope(tmp_path):
    options = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
    folder = write_family(tmp_path / "model", "granitemoehybrid", **options, without=["position_embedding_type"])
    for path in (folder, saved_by_transformers(folder, tmp_path / "saved")):
        assert_matches_in_every_order(runner_for(compile_model(path, tmp_path)), folder)


def rewrite_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", "qwen3_5_moe", "lfm2_moe", "gemma4 with experts", "gemma3", "nemotron_h", "granite with mamba"],
)
def test_a_folder_as_transformers_saves_it(families, tmp_path, family):
    """That has other keys in config.json, and for some families a tensor for each expert."""
    saved = saved_by_transformers(families[family], tmp_path / "saved")
    assert_matches_in_every_order(runner_for(compile_model(saved, tmp_path)), families[family])


@pytest.mark.parametrize(
    ("wrapper", "family", "prefixes"),
    [
        ("gemma3", "gemma3", {"model.": "language_model.model."}),
        ("gemma4", "gemma4", {"model.": "model.language_model."}),
        ("qwen3_5", "qwen3_5", {"model.": "model.language_model."}),
        ("mistral3", "ministral3", {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."}),
    ],
)
def test_a_model_whose_vision_cannot_be_used_loads_as_text(families, tmp_path, caplog, wrapper, family, prefixes):
    def wrapped(name):
        return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)

    folder = write_family(tmp_path / "model", family)
    vision = {"model.visual.patch_embed.weight": np.ones((3, 3), np.float32)}
    rewrite_weights(folder, lambda weights: {wrapped(name): value for name, value in weights.items()} | vision)
    config = {"model_type": wrapper, "architectures": ["SomeForConditionalGeneration"], "text_config": FAMILIES[family]}
    config["vision_config"] = {}
    (folder / "config.json").write_text(json.dumps(config))
    with caplog.at_level("INFO"):
        model = open_source(ModelChoice(str(folder)), tmp_path).prepare(Target(Device.CPU, Precision.FP32), tmp_path)
    assert "is loaded as a text model" in caplog.text
    assert TextConfig.read(folder).end_token_ids == {IM_END}
    assert_matches_in_every_order(runner_for(model), families[family])


def test_longrope_keeps_to_the_original_context_unless_its_factors_are_equal(tmp_path, caplog):
    for number, (long_factor, length) in enumerate([([9.0] * 8, 64), (LONG_ROPE["short_factor"], 131_072)]):
        options = {"rope_scaling": LONG_ROPE | {"long_factor": long_factor}, "original_max_position_embeddings": 64}
        folder = write_family(tmp_path / str(number), "phi3", **options)
        assert open_source(ModelChoice(str(folder)), tmp_path).shape.context_length == length
    assert caplog.text.count("set short_factor to long_factor") == 1
    assert_matches_in_every_order(runner_for(compile_model(folder, tmp_path)), folder)


def test_gpt_oss_clamps_its_experts(tmp_path):
    folder = write_family(tmp_path / "model", "gpt_oss")
    gains = {"gate_up_proj": 8, "down_proj": 1 / 30}
    rewrite_weights(
        folder, lambda weights: {n: w * np.float32(gains.get(n.split(".")[-1], 1)) for n, w in weights.items()}
    )
    assert_matches_in_every_order(runner_for(compile_model(folder, tmp_path)), folder)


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
        for name in [name for name, tensor in weights.items() if tensor.ndim > 1 and not is_router(name)]:
            size = np.float32(1 if weights[name].std() > 0.06 else 0.25)  # int4 is not exact on nearly empty columns
            weights[name] = np.sign(weights[name]) * (np.abs(weights[name]) > 0.07 * size) * (size * 127 / 1024)
        save_file(weights, folders[family] / "model.safetensors", {"format": "pt"})
    return folders


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_quantized_graphs(rounded, data_dir, family, precision):
    model = compile_model(rounded[family], data_dir, precision)
    assert error_against_transformers(reference_runner(model), rounded[family]) < 1e-4
    for layout in Layout:  # these also round their activations to int8
        assert error_against_transformers(runner_for(model, layout), rounded[family]) < 0.08


def with_swiglu_for_geglu(model, scratch):
    """The CPU's operator for experts has no GELU, to which x * sigmoid(1.702 x) is close."""
    path = shutil.copytree(model.folder, scratch / "swiglu") / "layers.onnx"
    graph, _ = graph_as_loaded(model, "dense")
    for node in [node for node in graph.graph.node if node.op_type.endswith("MoE")]:
        (activation,) = [attribute for attribute in node.attribute if attribute.s == b"geglu"]
        activation.s = b"swiglu"
        node.attribute.append(onnx.helper.make_attribute("activation_alpha", 1.702))
    path.write_bytes(graph.SerializeToString())
    return replace(model, folder=path.parent)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "nemotron_h"])  # the CPU's MoE has no ReLU²
def test_the_dense_cuda_graph_is_right_when_the_cpu_runs_it(rounded, data_dir, tmp_path, family, precision):
    model = compile_model(rounded[family], data_dir, precision, "cuda")
    if family == "gemma4 with experts":
        model = with_swiglu_for_geglu(model, tmp_path)
    on_cpu = replace(model, target=replace(model.target, device=Device.CPU, precision=Precision.FP16))
    # The CPU's operator for 8-bit experts rounds its activations to int8, so it has the limit of those above.
    limit = 0.08 if precision == "int8" and model.shape.num_experts else 0.02
    assert error_against_transformers(runner_for(on_cpu, "dense"), rounded[family]) < limit


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 0.01), ("bf16", 0.08), ("int8", 0.08)])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_graph_is_right(families, data_dir, family, precision, limit):
    model = compile_model(families[family], data_dir, precision, "cuda")
    assert error_against_transformers(reference_runner(model), families[family]) < limit
