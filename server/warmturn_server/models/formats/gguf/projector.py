"""Finds the file with a GGUF model's vision encoder, and restores its settings and its tensors' names."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.config import Config
from warmturn_server.models.files import Json
from warmturn_server.models.formats.gguf import blocks, header
from warmturn_server.models.formats.tensors import Floats, Tensor

Tensors = dict[str, Tensor]

# The words of a file's name that do not say which model it is.
_NOT_THE_MODEL = re.compile(r"\b(mmproj|model|gguf|ud|\d{5}-of-\d{5}|(bf|fp?|mxfp|i?q|tq)\d\w*)\b|[\W_]")
_BEST_TYPES_FIRST = "f32", "bf16", "f16"
_IN_LAYER = re.compile(r"v\.blk\.(\d{1,9})\.(\w+)\.(\w+)")

_SIGLIP = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
    "mm.model.fc": "modality_projection.proj",
    "mm.soft_emb_norm": "mm_soft_emb_norm",
    "mm.input_projection.weight": "mm_input_projection_weight",
    "layers": "encoder.layers",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_QWEN = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
    "layers": "blocks",
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_GEMMA_4 = {
    "v.patch_embd": "patch_embedder.input_proj",
    "v.position_embd.weight": "patch_embedder.position_embedding_table",
    "v.std_bias": "std_bias",
    "v.std_scale": "std_scale",
    "mm.input_projection": "embedding_projection",
    "layers": "encoder.layers",
    "ln1": "input_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    **{f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_UNIFIED = {
    "v.patch_embd": "patch_dense",
    "v.position_embd.weight": "pos_embedding",
    "v.patch_norm.3": "pos_norm",
    "v.patch_norm.1": "patch_ln1",
    "v.patch_norm.2": "patch_ln2",
    "mm.input_projection": "embedding_projection",
}


def choose(model: str, names: Iterable[str]) -> str | None:
    """Returns the projector among the files beside or above a model: one that is named after it, or after none.

    Fine-tunes have projectors of the same shape, so the second kind counts only if all the files are of one model.
    """
    stems = {name: _stem(name) for name in names if name.lower().endswith(".gguf") and "imatrix" not in name.lower()}
    near = [
        name for name in stems if _is_projector(name) and PurePosixPath(name).parent in PurePosixPath(model).parents
    ]
    wanted = {_stem(model), *[""] * (set(stems.values()) <= {_stem(model), ""})}

    def rank(name: str) -> tuple[int, str]:
        return next((at for at, kind in enumerate(_BEST_TYPES_FIRST) if kind in name.lower()), 9), name

    return min((name for name in near if stems[name] in wanted), key=rank, default=None)


def _is_projector(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower()


def _stem(name: str) -> str:
    return _NOT_THE_MODEL.sub("", PurePosixPath(name).name.lower())


def read(path: Path, text: Config) -> tuple[Json, Tensors]:
    """Returns what a projector adds to the config.json of its `text` model, and its tensors."""
    values, stored = header.read_files([path])
    metadata, own = Config(values, str(path)), Config(values, str(path)).under("clip.vision.")
    kind = own.get("projector_type", metadata.get("clip.projector_type"))
    if not isinstance(kind, str) or kind not in _KINDS:
        raise StartupError(f"{path}: the projector type {quoted(kind)} is not supported, only {', '.join(_KINDS)}")
    if own.count("projection_dim") != text.count("hidden_size"):
        raise StartupError(f"{path} is the projector of a model of another size")
    tensors = {
        name: blocks.open_tensor(tensor) for name, tensor in stored.items() if not name.startswith(("a.", "mm.a."))
    }
    model_type, names, adjust = _KINDS[kind]
    vision: Json = {"hidden_size": own.get("embedding_length"), "patch_size": own.count("patch_size")}
    processor: Json = {"image_mean": own.get("image_mean"), "image_std": own.get("image_std")}
    try:
        more = adjust(own, tensors, vision, processor)
    except (KeyError, ValueError) as error:
        raise StartupError(f"{path} lacks a tensor or has a wrong shape: {error}") from error
    if model_type.startswith("gemma4") and not text.count_or_zero("hidden_size_per_layer_input"):
        more["use_bidirectional_attention"] = "vision"  # no key says it. Only the small models lack it
    config = {"projector_type": model_type, "vision_config": vision, "image_processor": processor, **more}
    return config, {_restored(name, names, tensor, kind): tensor for name, tensor in tensors.items()}


def _restored(name: str, names: Mapping[str, str], tensor: Tensor, kind: str) -> str:
    stem, _, end = name.rpartition(".")
    if (inner := _IN_LAYER.fullmatch(name)) and inner[2] in names:
        is_wrapped = kind == "gemma4v" and end == "weight" and len(tensor.shape) == 2
        return f"vision_tower.{names['layers']}.{inner[1]}.{names[inner[2]]}{'.linear' * is_wrapped}.{end}"
    if name not in names and stem not in names:
        raise StartupError(f"{tensor.file}: the tensor {quoted(name)} is not supported in this model")
    return f"vision_tower.{names.get(name) or f'{names[stem]}.{end}'}"


def _blocks(own: Config, tensors: Tensors, vision: Json) -> None:
    """Reads the sizes of the blocks. Older converters swapped the names of an MLP's two linears."""
    width, inner = own.count("embedding_length"), max(tensors["v.blk.0.ffn_up.weight"].shape)
    vision |= {"num_hidden_layers": own.count("block_count"), "num_attention_heads": own.count("attention.head_count")}
    vision["intermediate_size"] = inner
    if tensors["v.blk.0.ffn_up.weight"].shape[0] == width != inner:
        others = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        tensors |= {re.sub("ffn_up|ffn_down", lambda old: others[old[0]], name): own for name, own in tensors.items()}


def _siglip(own: Config, tensors: Tensors, vision: Json) -> int:
    _blocks(own, tensors, vision)
    vision |= {"image_size": own.count("image_size"), "layer_norm_eps": own.get("attention.layer_norm_epsilon")}
    return own.count("image_size")


def _idefics3(own: Config, tensors: Tensors, vision: Json, processor: Json) -> Json:
    side = _siglip(own, tensors, vision)
    processor["max_image_size"] = {"longest_edge": side}
    processor["size"] = {"longest_edge": own.count("preproc_image_size", 4 * side)}
    return {"scale_factor": own.get("projector.scale_factor")}


def _gemma3(own: Config, tensors: Tensors, vision: Json, processor: Json) -> Json:
    processor["size"] = dict.fromkeys(("width", "height"), side := _siglip(own, tensors, vision))
    tensors["mm.soft_emb_norm.weight"] = tensors["mm.soft_emb_norm.weight"].mapped(lambda gain: gain - 1)
    return {"mm_tokens_per_image": (side // own.count("patch_size") // own.count("projector.scale_factor", 4)) ** 2}


def _qwen(own: Config, tensors: Tensors, vision: Json, processor: Json) -> Json:
    _blocks(own, tensors, vision)
    vision |= {"depth": own.count("block_count"), "num_heads": own.count("attention.head_count")}
    vision["spatial_merge_size"] = own.get("spatial_merge_size")
    vision["num_position_embeddings"] = tensors["v.position_embd.weight"].shape[0]
    first, second = tensors["v.patch_embd.weight"], tensors.pop("v.patch_embd.weight.1")
    shape = (*first.shape[:2], 2, *first.shape[2:])
    tensors["v.patch_embd.weight"] = _rearranged(first, shape, lambda frame: np.stack([frame, second.read()], axis=2))
    # Without these keys, as Qwen3.5's own processor has them.
    processor |= {
        "min_pixels": own.count("image_min_pixels", 1 << 16),
        "max_pixels": own.count("image_max_pixels", 1 << 24),
    }
    return {}


def _gemma4(own: Config, tensors: Tensors, vision: Json, processor: Json) -> Json:
    _blocks(own, tensors, vision)
    vision["head_dim"] = tensors["v.blk.0.attn_q_norm.weight"].shape[0]
    vision["position_embedding_size"] = tensors["v.position_embd.weight"].shape[1]
    vision |= {"standardize": "v.std_bias" in tensors, "use_clipped_linears": "v.blk.0.attn_q.input_max" in tensors}
    kernel = tensors["v.patch_embd.weight"]
    tensors["v.patch_embd.weight"] = _channels_last(kernel, (kernel.shape[0], int(np.prod(kernel.shape[1:]))))
    return {}


def _unified(own: Config, tensors: Tensors, vision: Json, processor: Json) -> Json:
    table = tensors["v.position_embd.weight"]
    _, vision["mm_posemb_size"], vision["mm_embed_dim"] = _, length, width = table.shape
    tensors["v.position_embd.weight"] = _rearranged(table, (length, 2, width), lambda values: values.swapaxes(0, 1))
    for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        tensors[name] = _channels_last(tensors[name], tensors[name].shape)
    return {}


def _channels_last(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return _rearranged(tensor, shape, lambda values: values.reshape(-1, 3, shape[-1] // 3).swapaxes(1, 2))


def _rearranged(tensor: Tensor, shape: tuple[int, ...], change: Callable[[Floats], Floats]) -> Tensor:
    changed = cache(lambda: change(tensor.read()).reshape(-1, shape[-1]))
    return Tensor(tensor.file, tensor.label, shape, lambda rows: changed()[rows])


# By projector type: the model_type, the tensors' names, and what reads the settings and mends the tensors.
_KINDS: dict[str, tuple[str, Mapping[str, str], Callable[[Config, Tensors, Json, Json], Json]]] = {
    "gemma3": ("gemma3", _SIGLIP, _gemma3),
    "gemma4uv": ("gemma4_unified", _UNIFIED, _unified),
    "gemma4v": ("gemma4", _GEMMA_4, _gemma4),
    "idefics3": ("idefics3", _SIGLIP, _idefics3),
    "qwen3vl_merger": ("qwen3_5", _QWEN, _qwen),
}
