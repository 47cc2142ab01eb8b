"""A folder that cannot be served is refused with its cause."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.logits import compile_model
from tests.support.models import CONFIG, write_family, write_tiny_model
from warmturn_server.errors import StartupError
from warmturn_server.models import hub
from warmturn_server.models.compiled_model import Device, Precision, Target
from warmturn_server.models.sources import ModelChoice, open_source

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


def config(**changes):
    return write("config.json", json.dumps({**CONFIG, **changes}))


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def tensor(name, value):
    return lambda folder: save_file({**load_file(folder / WEIGHTS), name: value}, folder / WEIGHTS)


FAULTS = {
    "MambaForCausalLM.*not supported": config(model_type="mamba", architectures=["MambaForCausalLM"]),
    "has no model_type": config(model_type=None),
    "not a causal language model": config(architectures=["LlamaForSequenceClassification"]),
    "Gemma2ForCausalLM.*not supported": config(model_type="gemma2", architectures=["Gemma2ForCausalLM"]),
    "model_type 'llava'": config(model_type="llava", text_config=CONFIG),
    "short_factor must be a list of 8": config(
        rope_scaling={"type": "longrope", "original_max_position_embeddings": 9}
    ),
    "cannot choose 8 of 4 experts": config(model_type="qwen3_moe", num_experts=4),
    "widths of experts must be multiples of 32": config(model_type="gpt_oss"),
    "swiglu_limit 5": config(model_type="gpt_oss", swiglu_limit=5),
    "no cache to share": config(model_type="gemma4_text", num_kv_shared_layers=1),
    "use_bidirectional_attention True": config(model_type="gemma3_text", use_bidirectional_attention=True),
    "multiple of linear_num_key_heads": config(model_type="qwen3_5_text", linear_num_key_heads=5),
    "has no llama_4_scaling_beta": config(model_type="ministral3"),
    "has no factor": config(rope_scaling={"type": "linear"}),
    "rope_scaling must be an object": config(rope_scaling="linear"),
    "partial_rotary_factor": config(partial_rotary_factor=0.5),
    "hidden_act 'gelu'": config(hidden_act="gelu"),
    "rope type 'dynamic'": config(rope_scaling={"rope_type": "dynamic", "factor": 2}),
    "layer type 'hyena'": config(model_type="lfm2", layer_types=["conv", "hyena"]),
    "layer_types must list 2 layers": config(model_type="mistral", layer_types=["full_attention"]),
    "at least one attention layer": config(model_type="lfm2", full_attn_idxs=[]),
    "full_attn_idxs must be a list": config(model_type="lfm2", full_attn_idxs="0,1"),
    "sliding_window must be a positive": config(model_type="mistral", sliding_window=0),
    "activation_function 'relu'": config(model_type="gpt2", activation_function="relu"),
    "scale_attn_by_inverse_layer_idx True": config(model_type="gpt2", scale_attn_by_inverse_layer_idx=True),
    "has part-1.safetensors, but neither": lambda folder: (folder / WEIGHTS).rename(folder / "part-1.safetensors"),
    "adapter_config.json, but no adapter_model.safetensors": write("adapter_config.json", "{}"),
    "LoRA tensors such as .*q_proj.lora_A": tensor("model.layers.0.q_proj.lora_A.weight", np.ones(2, np.float32)),
    "model.gguf is not a GGUF file": lambda folder: (folder / WEIGHTS).rename(folder / "model.gguf"),
    "has no tokenizer.json": lambda folder: (folder / "tokenizer.json").rename(folder / "tokenizer.model"),
    "quantization method 'bitsandbytes'": config(quantization_config={"quant_method": "bitsandbytes"}),
    "version 'gemv'": config(quantization_config={"quant_method": "awq", "version": "GEMV"}),
    "format 'marlin'": config(quantization_config={"quant_method": "gptq", "checkpoint_format": "marlin"}),
    "format 'lut-b'": config(quantization_config={"quant_method": "compressed-tensors", "format": "lut-b"}),
    "with rotation, which rotates": config(quantization_config={"quant_method": "gptq", "rotation": "hadamard"}),
    "with adapter, which corrects": config(quantization_config={"quant_method": "gptq", "adapter": {"rank": 8}}),
    "format 'gptq_p'": config(quantization_config={"quant_method": "gptq", "checkpoint_format": "gptq_p"}),
    "backend 'llm-awq'": config(quantization_config={"quant_method": "awq", "backend": "llm-awq"}),
    "format 'sparse-bitmask'": config(
        compression_config={"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}
    ),
    "num_bits 4": config(
        quantization_config={
            "quant_method": "compressed-tensors",
            "config_groups": {"all": {"weights": {"type": "float", "num_bits": 4}}},
        }
    ),
    "qweight is packed, but config.json": tensor("lm_head.qweight", np.ones((8, 288), np.int32)),
    "is_causal False": config(is_causal=False),
    "'rope_theta' in per_layer_config": config(per_layer_config={"1": {"rope_theta": 9}}),
    "rope settings for 'full_attention' alone": config(rope_parameters={"full_attention": {"rope_theta": 9}}),
    "type 'yarn', but there is also the rope_type 'default'": config(
        rope_parameters={"rope_type": "default"}, rope_scaling={"type": "yarn", "factor": 4}
    ),
    "is 64 for the model, and 32 in its rope settings": config(
        original_max_position_embeddings=64, rope_scaling={"type": "yarn", "original_max_position_embeddings": 32}
    ),
    "is LongRoPE": config(rope_scaling={"type": "yarn", "short_factor": [1] * 8}),
    "no model.norm.weight_scale": tensor(NORM, np.ones(64, ml_dtypes.float8_e4m3fn)),
    "head size of 24": config(head_dim=24),
    "multiple of num_key_value_heads": config(num_key_value_heads=3),
    "has no hidden_size": config(hidden_size=None),
    "hidden_size must be a positive number, not '64'": config(hidden_size="64"),
    "num_hidden_layers must be a whole number": config(num_hidden_layers=1.5),
    "max_position_embeddings.*at most": config(max_position_embeddings=10**12),
    "no tensor model.layers.2": config(num_hidden_layers=3),
    "model.layers.1.*but config.json": config(num_hidden_layers=1),
    r"has shape \(80, 64\), but config.json implies \(96, 64\)": config(intermediate_size=96),
    "config.json is not valid JSON": write("config.json", "{"),
    "config.json must hold a JSON object": write("config.json", "[]"),
    "cannot read .*config.json": lambda folder: (folder / "config.json").unlink(),
    "Git LFS pointer": write(WEIGHTS, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"),
    "cut short": lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-100]),
    r"only pickled weights \(pytorch_model.bin\)": lambda f: (f / WEIGHTS).rename(f / "pytorch_model.bin"),
    "has neither model.safetensors": lambda folder: (folder / WEIGHTS).unlink(),
    "lacks the shard two.safetensors": write(INDEX, json.dumps({"weight_map": {"a": WEIGHTS, "b": "two.safetensors"}})),
    "not a file in its folder": write(INDEX, json.dumps({"weight_map": {"a": "../model.safetensors"}})),
    "stored as I8": tensor(NORM, np.ones(64, np.int8)),
    "NaN or infinite": tensor(NORM, np.full(64, np.nan, np.float32)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_folder(tmp_path, cause):
    folder = write_tiny_model(tmp_path / "model")
    FAULTS[cause](folder)
    with pytest.raises(StartupError, match=cause):
        open_source(ModelChoice(str(folder)), tmp_path).prepare(Target(Device.CPU, Precision.FP32), tmp_path / "data")
    assert not [path for path in tmp_path.glob("data/models/*") if path.is_dir()]


def test_weights_beyond_fp16(tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    tensor(NORM, np.full(64, 1e5, np.float32))(folder)
    with pytest.raises(StartupError, match="beyond the range of fp16"):
        compile_model(folder, tmp_path, "fp16", "cuda")


@pytest.mark.integration
def test_narrow_quantized_experts_on_cuda(tmp_path):
    with pytest.raises(StartupError, match="multiples of 64"):
        compile_model(write_family(tmp_path / "model", "qwen3_moe", moe_intermediate_size=32), tmp_path, "int4", "cuda")


def test_a_model_that_is_no_folder(tiny_model):
    with pytest.raises(StartupError, match="is a file: give the folder"):
        hub.locate(str(tiny_model / WEIGHTS))
    with pytest.raises(StartupError, match="neither a folder nor a Hub id"):
        hub.locate(str(tiny_model / "missing"))
