"""Gives a GGUF file's tensors the names and the layout that they had before llama.cpp's converter."""

import re
from collections import defaultdict
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.config import Config
from warmturn_server.models.formats.tensors import Tensor, concatenate

Block = dict[str, Tensor]  # one layer's tensors, by GGUF's names

# A name that ends in a dot goes on with `weight` or `bias`.
_OUTER = {
    "token_embd.": "model.embed_tokens.",
    "output.": "lm_head.",
    "output_norm.": "model.norm.",
    "token_embd_norm.": "model.embedding_norm.",
    "per_layer_token_embd.": "model.embed_tokens_per_layer.",
    "per_layer_model_proj.": "model.per_layer_model_projection.",
    "per_layer_proj_norm.": "model.per_layer_projection_norm.",
}
_OTHER_OUTERS = {
    "gpt2": {"token_embd.": "wte.", "position_embd.": "wpe.", "output_norm.": "ln_f."},
    "nemotron_h": {"token_embd.": "model.embeddings.", "output_norm.": "model.norm_f."},
}
_LLAMA = {
    "attn_norm.": "input_layernorm.",
    "ffn_norm.": "post_attention_layernorm.",
    "post_attention_norm.": "post_attention_layernorm.",
    "attn_output.": "self_attn.o_proj.",
    **{f"attn_{name}.": f"self_attn.{name}_proj." for name in "qkv"},
    **{f"attn_{name}_norm.": f"self_attn.{name}_norm." for name in "qk"},
    **{f"ffn_{name}.": f"mlp.{name}_proj." for name in ("gate", "up", "down")},
}


def _experts(router: str, module: str) -> dict[str, str]:
    return {"ffn_gate_inp.": f"{router}."} | {f"ffn_{n}_exps.weight": f"{module}.{n}_proj" for n in ("gate_up", "down")}


_QWEN3_5 = {
    **_experts("mlp.gate", "mlp.experts"),
    **{f"ffn_{name}_shexp.": f"mlp.shared_expert.{name}_proj." for name in ("gate", "up", "down")},
    "ffn_gate_inp_shexp.": "mlp.shared_expert_gate.",
    "attn_qkv.": "linear_attn.in_proj_qkv.",
    "attn_gate.": "linear_attn.in_proj_z.",
    "ssm_alpha.": "linear_attn.in_proj_a.",
    "ssm_beta.": "linear_attn.in_proj_b.",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d.": "linear_attn.conv1d.",
    "ssm_norm.": "linear_attn.norm.",
    "ssm_out.": "linear_attn.out_proj.",
    "nextn.eh_proj.": "mtp.fc.",
    "nextn.enorm.": "mtp.pre_fc_norm_embedding.",
    "nextn.hnorm.": "mtp.pre_fc_norm_hidden.",
    "nextn.shared_head_norm.": "mtp.norm.",
}
_GEMMA = {
    **_experts("router.proj", "experts"),
    "ffn_norm.": "pre_feedforward_layernorm.",
    "pre_ffw_norm_2.": "pre_feedforward_layernorm_2.",
    **{f"post_ffw_norm{end}.": f"post_feedforward_layernorm{end}." for end in ("", "_1", "_2")},
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate.": "per_layer_input_gate.",
    "proj.": "per_layer_projection.",
    "post_norm.": "post_per_layer_input_norm.",
}
_LFM2 = {
    **_experts("feed_forward.gate", "feed_forward.experts"),
    **{f"ffn_{name}.": f"feed_forward.{own}." for name, own in (("gate", "w1"), ("up", "w3"), ("down", "w2"))},
    **{f"attn_{name}_norm.": f"self_attn.{name}_layernorm." for name in "qk"},
    **{f"shortconv.{name}.": f"conv.{name}." for name in ("conv", "in_proj", "out_proj")},
    "attn_norm.": "operator_norm.",
    "ffn_norm.": "ffn_norm.",
    "attn_output.": "self_attn.out_proj.",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}


def _mamba(module: str) -> dict[str, str]:
    own = {"in.": "in_proj.", "out.": "out_proj.", "conv1d.": "conv1d.", "norm.": "norm.", "dt.bias": "dt_bias"}
    return {f"ssm_{name}": f"{module}.{restored}" for name, restored in (own | {"a": "A_log", "d": "D"}).items()}


_NEMOTRON_H = {
    **_mamba("mixer"),
    **{f"attn_{name}.": f"mixer.{name[0]}_proj." for name in ("q", "k", "v", "output")},
    **{f"ffn_{name}.": f"mixer.{name}_proj." for name in ("up", "down")},
    **{f"ffn_{name}_exps.weight": f"mixer.experts.{name}_proj" for name in ("up", "down")},
    **{f"ffn_{name}_shexp.": f"mixer.shared_experts.{name}_proj." for name in ("up", "down")},
    "attn_norm.": "norm.",
    "ffn_gate_inp.": "mixer.gate.",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down.": "mixer.fc1_latent_proj.",
    "ffn_latent_up.": "mixer.fc2_latent_proj.",
}
# By model_type, where they differ from Llama's.
_NAMES = {
    **dict.fromkeys(("gemma3", "gemma4", "gemma4_unified"), _GEMMA),
    **dict.fromkeys(("lfm2", "lfm2_moe"), _LFM2),
    **dict.fromkeys(("qwen3_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3_5),
    "gpt2": {
        "attn_norm.": "ln_1.",
        "attn_qkv.": "attn.c_attn.",
        "attn_output.": "attn.c_proj.",
        "ffn_norm.": "ln_2.",
        "ffn_up.": "mlp.c_fc.",
        "ffn_down.": "mlp.c_proj.",
    },
    "gpt_oss": {
        **_experts("mlp.router", "mlp.experts"),
        **{f"ffn_{name}_exps.bias": f"mlp.experts.{name}_proj_bias" for name in ("gate_up", "down")},
        "attn_sinks.weight": "self_attn.sinks",
    },
    "granitemoehybrid": {
        **_experts("block_sparse_moe.router", "block_sparse_moe.experts"),
        **_mamba("mamba"),
        "ffn_gate_up_shexp.": "shared_mlp.input_linear.",
        "ffn_down_shexp.": "shared_mlp.output_linear.",
    },
    "muse_glimmer": {**_GEMMA, "attn_gate.": "self_attn.gate_proj."},
    "nemotron_h": _NEMOTRON_H,
    "phi3": {"attn_qkv.": "self_attn.qkv_proj.", "ffn_up.": "mlp.gate_up_proj."},
}
_INTERLEAVES_ROPE = (
    "llama",
    "mistral",
    "ministral3",
    "smollm3",
    "granite",
    "granitemoehybrid",
    "muse_glimmer",
    "nemotron_h",
)
# The norms whose gains the converter adds one to.
_OFFSET_NORMS = dict.fromkeys(("gemma3", "qwen3_5", "qwen3_5_moe"), r"(?<!\.ssm_)norm\.weight$")
_OFFSET_NORMS["muse_glimmer"] = r"^blk\..*norm\.weight$"
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)", re.DOTALL)
_JOINED = re.compile(r"(.*\.ffn_)(?:gate|up)(_(?:exps|shexp)\.weight)")


def restore(stored: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Returns the tensors by transformers' names. Raises for one that the family has no use for."""
    num_layers = config.count("num_hidden_layers")  # any later ones draft tokens
    kept = {n: t for n, t in stored.items() if not (match := _IN_LAYER.fullmatch(n)) or int(match[1]) < num_layers}
    kept = {name: tensor for name, tensor in kept.items() if not name.startswith("rope_f")}  # in the settings
    if table := kept.get("per_layer_token_embd.weight"):  # the converter cuts only the main one to the tokenizer
        kept["per_layer_token_embd.weight"] = table.rows(0, min(table.num_rows, config.count("vocab_size")))
    return _restored(_with_shared_mlp(kept, config), config) | _mtp_layer(stored, config, num_layers)


def _mtp_layer(stored: Mapping[str, Tensor], config: Config, layer: int) -> Block:
    """Returns the layer after the last, with which Qwen3.5 drafts, if the file has one in a known form."""
    own = {name: tensor for name, tensor in stored.items() if name.startswith(f"blk.{layer}.")}
    try:
        restored = _restored(own, config)
    except StartupError:
        return {}
    names = (name.removeprefix(f"model.layers.{layer}.") for name in restored)
    return {
        n if n.startswith("mtp.") else f"mtp.layers.0.{n}": t for n, t in zip(names, restored.values(), strict=True)
    }


def restore_changes(changes: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Does the same for an adapter's changes to some of the tensors."""
    changes, unchanged = _with_shared_mlp(changes, config), Block()
    for name, change in changes.items():  # a gate and its up matrix are joined, so both must be there
        if match := _JOINED.fullmatch(name):
            zeros = change.mapped(np.zeros_like)
            unchanged |= {f"{match[1]}{half}{match[2]}": zeros for half in ("gate", "up")}
    return _restored({**unchanged, **changes}, config)


def _with_shared_mlp(tensors: Mapping[str, Tensor], config: Config) -> Mapping[str, Tensor]:
    """Without experts, Granite's shared MLP is converted as a plain one."""
    if config.get("model_type") != "granitemoehybrid":
        return tensors
    return {re.sub(r"(\.ffn_(gate|up|down))\.", r"\1_shexp.", name): own for name, own in tensors.items()}


def _restored(stored: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    family, outer = str(config.get("model_type")), {}
    blocks: dict[int, Block] = defaultdict(dict)
    for name, tensor in stored.items():
        if family in _OFFSET_NORMS and re.search(_OFFSET_NORMS[family], name):
            tensor = tensor.mapped(lambda gain: gain - 1)
        if match := _IN_LAYER.fullmatch(name):
            blocks[int(match[1])][match[2]] = tensor
        else:
            outer[name] = tensor
    tensors = _renamed(outer, _OUTER | _OTHER_OUTERS.get(family, {}), "")
    for index, block in blocks.items():
        try:
            _restore_block(block, family, config)
        except (KeyError, ValueError) as error:
            raise StartupError(f"{config.file}: layer {index} lacks a tensor or has a wrong shape: {error}") from error
        prefix = f"h.{index}." if family == "gpt2" else f"model.layers.{index}."
        tensors |= _renamed(block, _LLAMA | _NAMES.get(family, {}), prefix)
    return tensors


def renamed_by_layer(
    stored: Mapping[str, Tensor], outer: Mapping[str, str], inner: Mapping[str, str], prefix: str
) -> Block:
    """Renames tensors that need no other change. A layer's go under `prefix` and its number."""
    tensors: Block = {}
    for name, tensor in stored.items():
        match = _IN_LAYER.fullmatch(name)
        tensors |= (
            _renamed({match[2]: tensor}, inner, f"{prefix}.{match[1]}.")
            if match
            else _renamed({name: tensor}, outer, "")
        )
    return tensors


def _renamed(tensors: Block, names: Mapping[str, str], prefix: str) -> Block:
    renamed = {}
    for name, tensor in tensors.items():
        stem, _, end = name.rpartition(".")
        if name not in names and not (f"{stem}." in names and end in ("weight", "bias")):
            raise StartupError(f"{tensor.file}: the tensor {quoted(tensor.label)} is not supported in this model")
        renamed[prefix + (names.get(name) or names[f"{stem}."] + end)] = tensor
    return renamed


def _restore_block(block: Block, family: str, config: Config) -> None:
    for name, key in ("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads"):
        for own in (f"{name}.weight", f"{name}.bias") if family in _INTERLEAVES_ROPE else ():
            if own in block:
                num_heads = config.count(key, config.count("num_attention_heads"))
                order = np.arange(block[own].shape[0]).reshape(num_heads, -1, 2).swapaxes(1, 2)
                block[own] = _reordered(block[own], order.ravel())
    if "ffn_gate_exps.weight" in block:
        _join_gate_and_up(block, "exps", alternates=family == "gpt_oss")
    if family == "granitemoehybrid" and "ffn_gate_shexp.weight" in block:
        _join_gate_and_up(block, "shexp", alternates=False)
    if family == "gpt_oss" and "ffn_gate_exps.bias" in block:
        biases = [block.pop(f"ffn_{name}_exps.bias") for name in ("gate", "up")]
        block["ffn_gate_up_exps.bias"] = _side_by_side(*biases)
    if family in ("gpt2", "gpt_oss"):  # these keep inputs before outputs
        ending = "_exps.weight" if family == "gpt_oss" else ".weight"
        block |= {name: t.transposed() for name, t in block.items() if name.endswith(ending) and len(t.shape) > 1}
    if family in ("qwen3_5", "qwen3_5_moe"):
        _restore_delta_net(block, config)
    else:  # Mamba's vectors were made matrices
        block |= {name: _flattened(block[name]) for name in block.keys() & {"ssm_a", "ssm_d", "ssm_norm.weight"}}
    if "ssm_a" in block:
        block["ssm_a"] = block["ssm_a"].mapped(lambda rate: np.log(np.maximum(-rate, 1e-38)))
    for name in ("ssm_conv1d.weight", "shortconv.conv.weight", "ffn_gate_inp_shexp.weight"):
        if name in block:  # an axis of size 1 was dropped
            block[name] = block[name].stacked_as(*([] if "shexp" in name else [block[name].num_rows]), 1)


def _join_gate_and_up(block: Block, kind: str, *, alternates: bool) -> None:
    gate, up = (block.pop(f"ffn_{name}_{kind}.weight") for name in ("gate", "up"))
    *leading, height, _ = gate.shape
    both = concatenate([gate, up], f"{gate.label}+{up.label}")
    order = np.arange(both.num_rows).reshape(2, gate.num_rows // height, height)
    order = order.transpose(1, 2, 0) if alternates else order.swapaxes(0, 1)
    block[f"ffn_gate_up_{kind}.weight"] = both.take(order.ravel()).stacked_as(*leading, 2 * height)


def _side_by_side(gate: Tensor, up: Tensor) -> Tensor:
    if gate.shape != up.shape:
        raise ValueError(f"{gate.label} and {up.label} differ")
    shape = (*gate.shape[:-1], 2 * gate.shape[-1])
    return Tensor(
        *(gate.file, f"{gate.label}+{up.label}", shape),
        lambda rows: np.stack([gate.float_rows(rows), up.float_rows(rows)], axis=2).reshape(len(rows), -1),
    )


def _restore_delta_net(block: Block, config: Config) -> None:
    """Groups the value heads by their key head. GGUF has each key head's first, then each one's second, and so on."""
    num_keys, num_values = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    value_size, key_width = config.count("linear_value_head_dim"), 2 * num_keys * config.count("linear_key_head_dim")
    merges = ("attn_qkv_gate", "attn_qkv", "attn_gate", value_size), ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", 1)
    for merged, first, second, size in merges:
        if both := block.pop(f"{merged}.weight", None):
            split = max(0, both.num_rows - num_values * size)
            block[f"{first}.weight"], block[f"{second}.weight"] = (
                both.rows(0, split),
                both.rows(split, both.num_rows - split),
            )

    def by_key_head(matrix: NDArray[Any]) -> NDArray[Any]:
        return matrix.reshape(len(matrix), num_values // num_keys, num_keys, -1).swapaxes(1, 2).reshape(matrix.shape)

    per_head = ("attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias")
    for name in block.keys() & {"attn_qkv.weight", "ssm_conv1d.weight", *per_head}:
        rows, start = np.arange(block[name].shape[0]), 0 if name in per_head else key_width
        block[name] = _reordered(block[name], np.concatenate([rows[:start], by_key_head(rows[None, start:])[0]]))
    if "ssm_out.weight" in block:
        block["ssm_out.weight"] = block["ssm_out.weight"].with_columns_moved(by_key_head, value_size)


def _flattened(tensor: Tensor) -> Tensor:
    return Tensor(tensor.file, tensor.label, (prod(tensor.shape),), lambda _: tensor.read().reshape(1, -1))


def _reordered(tensor: Tensor, order: NDArray[Any]) -> Tensor:
    """Reorders the first axis of a matrix or a vector."""
    return tensor.mapped(lambda row: row[:, order]) if len(tensor.shape) == 1 else tensor.take(order)
