"""Models with random weights, of real sizes and of every architecture, that need no download."""

import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tokenizers

from warmturn_server.models.compiled_model import Target
from warmturn_server.models.compiler import manifest
from warmturn_server.models.compiler.build import build
from warmturn_server.models.compiler.fingerprint import fingerprint
from warmturn_server.models.compiler.graph import LAYERS_DOMAIN
from warmturn_server.models.config import Config
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.formats.tensors import Floats, Indices, Tensor

Settings = Mapping[str, Any]

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_END_OF_TURN = 257
_NUM_VALUES = 1 << 20


def _sizes(
    width: int, inner: int, layers: int, heads: int, kv_heads: int, head_size: int, vocab_size: int
) -> dict[str, Any]:
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    sizes = dict(zip(names, (width, inner, layers, heads, kv_heads), strict=True))
    return sizes | {"head_dim": head_size, "vocab_size": vocab_size, "eos_token_id": _END_OF_TURN, "rms_norm_eps": 1e-6}


_LONG, _UNTIED = {"max_position_embeddings": 131_072}, {"tie_word_embeddings": False}
_QWEN_3_5 = {"model_type": "qwen3_5_text", "max_position_embeddings": 262_144, **_UNTIED}
_GEMMA_4 = {"model_type": "gemma4_text", "global_head_dim": 512, "final_logit_softcapping": 30.0}
_SLIDING, _FULL = "sliding_attention", "full_attention"
SHAPES: dict[str, Settings] = {
    "llama-8b": _sizes(4096, 14_336, 32, 32, 8, 128, 128_256) | _LONG | _UNTIED | {"model_type": "llama"},
    "llama-1b": _sizes(2048, 8192, 16, 32, 8, 64, 128_256) | _LONG | {"model_type": "llama"},
    "qwen3.5-9b": _sizes(4096, 12_288, 32, 16, 4, 256, 248_320) | _QWEN_3_5,
    "qwen3.5-27b": _sizes(5120, 17_408, 64, 24, 4, 256, 248_320) | _QWEN_3_5 | {"linear_num_value_heads": 48},
    "gemma4-12b": _sizes(3840, 15_360, 48, 16, 8, 256, 262_144)
    | (_LONG | _GEMMA_4 | {"layer_types": ([_SLIDING] * 5 + [_FULL]) * 8, "sliding_window": 1024})
    | {"num_global_key_value_heads": 1, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
    "qwen3-30b-a3b": _sizes(2048, 6144, 48, 32, 4, 128, 151_936)
    | (_UNTIED | {"model_type": "qwen3_moe", "max_position_embeddings": 40_960, "norm_topk_prob": True})
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "tiny": _sizes(256, 512, 2, 4, 2, 64, 1024) | {"model_type": "llama", "max_position_embeddings": 16_384},
}

# CUDA picks its kernels by head size and by what the widths divide by, so these have the sizes of real models.
_SMALL = _sizes(256, 512, 2, 4, 2, 64, 288) | {"max_position_embeddings": 4096}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
_HYBRID = {
    "head_dim": 256,
    "layer_types": ["linear_attention", _FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_WINDOW = {"layer_types": [_SLIDING, _FULL], "sliding_window": 128}
_SCALED_QUERIES = {"rope_theta": 1e6, "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 256}
_SMALL_GEMMA_4 = _GEMMA_4 | _WINDOW | {"head_dim": 256}
_FAMILIES: dict[str, Settings] = {
    "llama": {},
    "mistral": {"sliding_window": 128, "intermediate_size": 528},  # not a whole number of quantization blocks
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": _EXPERTS | {"head_dim": 128, "norm_topk_prob": True},
    "qwen3_5": _HYBRID | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": _HYBRID | _EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 128},
    "granitemoehybrid": {"layer_types": ["attention"] * 2, "num_local_experts": 0, "attention_multiplier": 0.125},
    "granite_mamba": {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"], "num_local_experts": 0}
    | {"attention_multiplier": 0.125, "mamba_n_heads": 8, "mamba_d_state": 128},
    "nemotron_h": {"hybrid_override_pattern": "M*E-", "num_hidden_layers": 4, "head_dim": 128, "mamba_num_heads": 8}
    | {"n_groups": 2, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "routed_scaling_factor": 0.1}
    | {"moe_shared_expert_intermediate_size": 512},
    "lfm2": {"layer_types": ["conv", _FULL]},
    "lfm2_moe": _EXPERTS | {"layer_types": ["conv", _FULL], "num_dense_layers": 1, "routed_scaling_factor": 0.1},
    "gemma3": _WINDOW | {"model_type": "gemma3_text", "head_dim": 256},
    "gemma4": _SMALL_GEMMA_4
    | {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 288},
    "gemma4_moe": _SMALL_GEMMA_4
    | _EXPERTS
    | {"enable_moe_block": True, "top_k_experts": 4, "hidden_size_per_layer_input": 0},
    "gpt_oss": _WINDOW | {"intermediate_size": 256, "num_local_experts": 8},
    "phi3": {"partial_rotary_factor": 0.75},
    "smollm3": {"no_rope_layers": [0, 1]},
    "ministral3": {"head_dim": 128, "rope_parameters": _SCALED_QUERIES},
    "gpt2": {"n_embd": 256, "n_head": 4, "n_layer": 2, "n_positions": 4096},
}
FAMILIES: dict[str, Settings] = {name: {**_SMALL, "model_type": name, **own} for name, own in _FAMILIES.items()}


class _RandomCheckpoint(Checkpoint):
    """Has any tensor that an architecture asks for. With `repeats_layers`, those of all layers are the same."""

    repeats_layers = False

    def __contains__(self, name: str) -> bool:
        has_bias = self.config.get("model_type") in ("qwen2", "gpt2") and re.search(r"([qkv]_proj|c_\w+)\.bias$", name)
        return bool(has_bias) or name.endswith(("gate_up_proj", "experts.up_proj"))

    def num_rows(self, name: str) -> int:
        return self.config.count("intermediate_size")

    def vocabulary_modules(self, embedding: str) -> tuple[str, str]:
        return embedding, "lm_head" if self.config.flag("tie_word_embeddings") is False else embedding

    def tensor(self, name: str, *shape: int) -> Tensor:
        label = f"{re.sub(r'[.][0-9]+[.]', '.any.', name)}{list(shape)}" if self.repeats_layers else name
        random = np.random.default_rng(zlib.crc32(label.encode()))
        mean, spread = _distribution(name, shape, str(self.config.get("model_type")))
        # Rows are windows on one list of values, since drawing billions would take minutes.
        values = mean + spread * random.standard_normal(
            min(_NUM_VALUES, 4 * int(np.prod(shape))) + shape[-1], np.float32
        )
        windows = np.lib.stride_tricks.sliding_window_view(values, shape[-1])

        def fetch(rows: Indices) -> Floats:
            return np.asarray(windows[rows * 7919 % len(windows)], np.float32)

        return Tensor(self.folder, label, shape, fetch)


def _distribution(name: str, shape: tuple[int, ...], model_type: str) -> tuple[float, float]:
    """Returns a tensor's mean and spread. Untamed, rounding alone would move the logits as far as a fault does."""
    if name.endswith("A_log"):  # a memory of many tokens
        return -4, 0.3
    if name.endswith("bias"):
        return 0, 0.3
    if len(shape) > 1:
        # The last expert that is chosen weighs little, so that rounding may swap it. Queries are large, or they would
        # attend almost evenly and hide a kernel that reads the wrong part of a long cache.
        is_router = name.endswith((".gate.weight", "router.weight", "router.proj.weight"))
        gain = 4 if is_router else 1 / 3 if "experts.down" in name else 2 if "q_proj" in name else 1
        return 0, gain * shape[-1] ** -0.5
    if name.endswith("router.scale"):  # it is divided by the root of its length
        return shape[0] ** 0.5 / 2, 0
    if name.endswith("linear_attn.norm.weight") or (name.endswith("k_norm.weight") and model_type.startswith("gemma4")):
        return 1 / 16, 0.01  # the first magnifies a head near zero, and Gemma 4 does not divide its scores
    stores_less_one = "norm" in name and model_type.startswith(("gemma3", "qwen3_5"))
    return 0 if stores_less_one else 1, 0.1


def compile_model(settings: Settings, target: Target, folder: Path) -> Path:
    """Writes a compiled folder, and returns it.

    In a deep model, all layers load the same bytes of the weight file. Each has its own copy on the GPU, so memory and
    speed are those of the whole model.
    """
    folder.mkdir(parents=True)
    checkpoint = _RandomCheckpoint(folder, Config(dict(settings)), {}, [], 0)
    checkpoint.repeats_layers = settings["num_hidden_layers"] > 4
    model = build(checkpoint, target, fingerprint((), settings, target, folder), folder)
    for path in folder.glob("*.onnx") if checkpoint.repeats_layers else ():
        _name_repeated_weights_apart(path)
    definition = padded_tokenizer(settings["vocab_size"])
    files = {
        "tokenizer.json": definition,
        "tokenizer_config.json": {"chat_template": _TEMPLATE},
        "config.json": settings,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    manifest.write(model, manifest.Identity(folder.name))
    return folder


def padded_tokenizer(vocab_size: int) -> Settings:
    """Returns the tokenizer.json of `byte_tokenizer`, with made-up words for all further ids."""
    tokenizer = byte_tokenizer()
    definition: dict[str, Any] = json.loads(tokenizer.to_str())
    definition["model"]["vocab"] |= {token["content"]: token["id"] for token in definition["added_tokens"]}
    definition["model"]["vocab"] |= {f"Ġw{index}": index for index in range(tokenizer.get_vocab_size(), vocab_size)}
    return definition


def byte_tokenizer() -> tokenizers.Tokenizer:
    """Returns a tokenizer with one token for each byte, whose id is that byte, and then ChatML's control tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    shifted = iter(character for character in alphabet if ord(character) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(shifted): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    return tokenizer


def _name_repeated_weights_apart(path: Path) -> None:
    model = onnx.load(path, load_external_data=False)
    graph, used = model.graph, set[str]()
    repeated = {tensor.name: tensor for tensor in graph.initializer if ".any." in tensor.name}
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name in repeated and name in used:
                (copy := graph.initializer.add()).CopyFrom(repeated[name])
                node.input[index] = copy.name = f"{name}.{node.name}"
                if node.domain == LAYERS_DOMAIN:  # whose fields name their inputs too
                    node.attribute[0].s = node.attribute[0].s.replace(f'"{name}"'.encode(), f'"{copy.name}"'.encode())
            used.add(name)
    path.write_bytes(model.SerializeToString())
