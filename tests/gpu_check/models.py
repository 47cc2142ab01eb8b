"""The random-weight models that the check makes."""

import json
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from tests.support.models import CONFIG, NUM_TOKENS, weight_shapes, write_family, write_text_files
from warmturn_server.models.compiled_model import Device, Precision, Target
from warmturn_server.models.compiler import manifest
from warmturn_server.models.compiler.build import build
from warmturn_server.models.compiler.graph import LAYERS_DOMAIN
from warmturn_server.models.config import Config
from warmturn_server.models.formats.safetensors_files import read_checkpoint
from warmturn_server.util import progress

# CUDA picks its kernels by head size and by what the widths divide by, so these have the sizes of real models.
_SMALL = {"hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 4096}
_EXPERTS = {"moe_intermediate_size": 128}
_QWEN_3_5 = _SMALL | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_GEMMA_4 = _SMALL | {"head_dim": 256, "global_head_dim": 512, "sliding_window": 128}
SMALL_FAMILIES = {
    "llama": _SMALL,
    "mistral": _SMALL | {"intermediate_size": 528},  # not a whole number of quantization blocks
    "qwen2": _SMALL,
    "qwen3": _SMALL | {"head_dim": 128},
    "granitemoehybrid": _SMALL | {"shared_intermediate_size": 512, "mamba_n_heads": 8},
    "lfm2": {"hidden_size": 256, "block_ff_dim": 768},
    "lfm2_moe": _SMALL | _EXPERTS,
    "qwen3_moe": _SMALL | _EXPERTS | {"head_dim": 128},
    "qwen3_5": _QWEN_3_5,
    "qwen3_5_moe": _QWEN_3_5 | _EXPERTS | {"shared_expert_intermediate_size": 128},
    "gemma3": _SMALL | {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 128},
    "gemma4": _GEMMA_4 | {"hidden_size_per_layer_input": 64},
    "gemma4 with experts": _GEMMA_4 | _EXPERTS,
    "gpt_oss": _SMALL | {"head_dim": 64, "intermediate_size": 256, "sliding_window": 128},
    "phi3": _SMALL | {"partial_rotary_factor": 0.75},
    "smollm3": _SMALL,
    "ministral3": _SMALL | {"head_dim": 128},
    "gpt2": {"n_embd": 256, "n_head": 4},
}
WITH_EXPERTS = ("lfm2_moe", "qwen3_moe", "qwen3_5_moe", "gemma4 with experts", "gpt_oss")
_LLAMA_3 = CONFIG | {"vocab_size": 128_256, "max_position_embeddings": 16_384, "rope_theta": 500_000.0}
_LLAMA_3 |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
SHAPES = {
    "8B": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "1B": _LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "tiny": _LLAMA_3 | _SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1024},
}
# Queries of unit size would attend almost evenly, and hide a kernel that reads the wrong part of a long cache.
_QUERY_GAIN = 3


def write_small_model(folder, family):
    return write_family(folder, family, **SMALL_FAMILIES[family])


def write_llama(folder, config):
    """Writes a bf16 checkpoint, with a tokenizer that has a token for every row of its head."""
    write_text_files(folder, config)
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"]["vocab"] |= {token["content"]: token["id"] for token in definition["added_tokens"]}
    definition["model"]["vocab"] |= {f"Ġw{index}": index for index in range(NUM_TOKENS, config["vocab_size"])}
    Tokenizer.from_str(json.dumps(definition)).save(str(folder / "tokenizer.json"))
    random, weights = np.random.default_rng(0), {}
    for name, shape in weight_shapes(config).items():
        values = random.random(shape, np.float32)  # several times quicker than a normal distribution
        if len(shape) > 1:
            values -= 0.5
            values *= (12 / shape[1]) ** 0.5 * (_QUERY_GAIN if name.endswith("q_proj") else 1)
        else:
            values += 0.5
        weights[f"{name}.weight"] = values.astype(ml_dtypes.bfloat16)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _with_repeated_layer(folder, config):
    """Presents a one-layer checkpoint as one of many layers, all with that layer's tensors."""
    checkpoint, layers = read_checkpoint(folder), range(config["num_hidden_layers"])
    tensors = {name.replace(".0.", f".{i}."): tensor for name, tensor in checkpoint.tensors.items() for i in layers}
    return replace(checkpoint, config=Config(config), tensors=tensors)


@mock.patch.object(progress, "shows_bars", False)
def compile_at_full_depth(one_layer, config, precision, folder):
    """Compiles a model of `config` whose layers all load the same bytes of the weight file.

    On the GPU each layer has its own copy, so memory and speed are those of the whole model. Writing and quantizing
    every layer would take longer than the rest of the check.
    """
    folder.mkdir()
    checkpoint = _with_repeated_layer(one_layer, config)
    model = build(checkpoint, Target(Device.CUDA, Precision(precision)), f"random-{precision}", folder)
    for path in folder.glob("*.onnx"):
        _unshare_layer_weights(path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((one_layer / name).read_bytes())
    (folder / "config.json").write_text(json.dumps(config))
    manifest.write(model, manifest.Identity(folder.name))


def _unshare_layer_weights(path):
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    shared = {tensor.name: tensor for tensor in graph.initializer if tensor.name.startswith("model.layers.")}
    used = set()
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name in shared and name in used:
                (copy := graph.initializer.add()).CopyFrom(shared[name])
                node.input[index] = copy.name = f"{name}.{node.name}"
                if node.domain == LAYERS_DOMAIN:  # whose fields name their inputs too
                    node.attribute[0].s = node.attribute[0].s.replace(f'"{name}"'.encode(), f'"{copy.name}"'.encode())
            used.add(name)
    path.write_bytes(model.SerializeToString())
