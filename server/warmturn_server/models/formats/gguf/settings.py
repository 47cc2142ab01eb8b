"""Translates a GGUF file's metadata into the config.json of its family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.config import Config
from warmturn_server.models.files import Json
from warmturn_server.models.formats.gguf.blocks import open_tensor
from warmturn_server.models.formats.gguf.header import StoredTensor

_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "shortconv.l_cache": "conv_L_cache",
}
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
_GEMMA_3_27B_LAYERS = 62


@dataclass(frozen=True)
class _File:
    own: Config  # the metadata under the architecture's name
    tensors: Mapping[str, StoredTensor]
    config: Config  # what all families have in common

    @property
    def rope(self) -> Json:
        return self.config.section("rope_parameters").values

    def vector(self, name: str) -> list[float]:
        if name not in self.tensors:
            raise StartupError(f"{self.own.file} has no tensor {name}")
        return list(open_tensor(self.tensors[name]).read().ravel().tolist())

    def layers(self, tensor: str, kind: str) -> list[str]:
        """Returns `kind` for each layer that has this tensor, and full attention for the others."""
        count = self.config.count("num_hidden_layers")
        return [kind if f"blk.{index}.{tensor}" in self.tensors else "full_attention" for index in range(count)]

    def by_layer(self, key: str) -> list[float]:
        count, value = self.config.count("num_hidden_layers"), self.own.get(key)
        as_numbers = (
            [int(x) if isinstance(x, bool) else x for x in value] if isinstance(value, list) else [value] * count
        )
        return Config({key: as_numbers}, self.own.file).numbers(key, count)


def read_config(metadata: Config, tensors: Mapping[str, StoredTensor]) -> Config:
    """Returns the settings that the model's config.json would have."""
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in _FAMILIES:
        raise StartupError(
            f"{metadata.file}: the architecture {quoted(architecture)} is not supported, only {', '.join(_FAMILIES)}"
        )
    prefix = f"{architecture}."
    own = Config({k.removeprefix(prefix): v for k, v in metadata.values.items() if k.startswith(prefix)}, metadata.file)
    if "token_embd.weight" not in tensors or own.count("block_count") > len(tensors):
        raise StartupError(f"{metadata.file} lacks the weights of a whole model")
    # Of a value for each layer, the largest stands for the others unless the family says more.
    common: Json = {
        ours: max(own.numbers(key), default=0) if isinstance(value, list) else value
        for key, ours in _KEYS.items()
        if (value := own.get(key)) is not None
    }
    rope = {ours: own.get(key) for key, ours in _ROPE_KEYS.items() if own.get(key, "none") != "none"}
    common |= {
        "num_hidden_layers": own.count("block_count") - own.count_or_zero("nextn_predict_layers"),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "sliding_window": common.get("sliding_window") or None,
        "rope_parameters": rope,
    }
    model_type, more = _FAMILIES[architecture]
    file = _File(own, tensors, Config(common, metadata.file))
    return Config({**common, "model_type": model_type, **more(file)}, metadata.file)


def _llama(file: _File) -> Json:
    file.own.require("expert_count", 0)
    if "rope_freqs.weight" not in file.tensors:
        return {}
    # Llama 3's scaling is stored as a divisor for each frequency, which is what LongRoPE has too.
    factors = dict.fromkeys(("short_factor", "long_factor"), file.vector("rope_freqs.weight"))
    length = {"original_max_position_embeddings": file.own.count("context_length")}
    return {"rope_parameters": {**file.rope, "rope_type": "longrope", "attention_factor": 1, **factors, **length}}


def _ministral3(file: _File) -> Json:
    return {"rope_parameters": {"llama_4_scaling_beta": 0, "mscale": 1, **file.rope}}


def _smollm3(file: _File) -> Json:
    key = "attention.rope_pattern"
    return {"no_rope_layers": file.by_layer(key)} if key in file.own else {}


def _granite(file: _File) -> Json:
    file.own.require("rope.scaling.finetuned", True)  # which says whether it has rope at all
    return {}


def _granite_moe(file: _File) -> Json:
    return _granite(file) | {
        "layer_types": ["attention"] * file.config.count("num_hidden_layers"),
        "position_embedding_type": "rope",
        "shared_intermediate_size": file.own.count("expert_shared_feed_forward_length"),
    }


def _phi3(file: _File) -> Json:
    head_size = max(1, file.own.count("embedding_length") // file.own.count("attention.head_count"))
    rope = {**file.rope, "partial_rotary_factor": file.own.count("rope.dimension_count", head_size) / head_size}
    if "rope_factors_long.weight" in file.tensors:
        rope |= {f"{kind}_factor": file.vector(f"rope_factors_{kind}.weight") for kind in ("short", "long")}
        rope |= {"rope_type": "longrope", "attention_factor": file.own.get("rope.scaling.attn_factor")}
    return {"rope_parameters": rope}


def _gpt2(file: _File) -> Json:
    keys = {"n_layer": "block_count", "n_embd": "embedding_length", "n_head": "attention.head_count"}
    keys |= {"n_positions": "context_length", "layer_norm_epsilon": "attention.layer_norm_epsilon"}
    return {ours: file.own.get(key) for ours, key in {**keys, "n_inner": "feed_forward_length"}.items()}


def _gpt_oss(file: _File) -> Json:
    return {"rope_parameters": {"truncate": False, **file.rope}}


def _lfm2(file: _File) -> Json:
    return {
        "layer_types": file.layers("shortconv.conv.weight", "conv"),
        "num_experts": file.own.get("expert_count"),
        "num_dense_layers": file.own.get("leading_dense_block_count"),
    }


def _qwen3_moe(file: _File) -> Json:
    return {"norm_topk_prob": True}


def _qwen3_5(file: _File) -> Json:
    own, num_values = file.own, file.own.count("ssm.time_step_rank")
    return {
        "layer_types": file.layers("ssm_a", "linear_attention"),
        "num_experts": own.get("expert_count"),
        "partial_rotary_factor": own.count("rope.dimension_count") / own.count("attention.key_length"),
        "linear_conv_kernel_dim": own.count("ssm.conv_kernel"),
        "linear_key_head_dim": own.count("ssm.state_size"),
        "linear_num_key_heads": own.count("ssm.group_count"),
        "linear_num_value_heads": num_values,
        "linear_value_head_dim": own.count("ssm.inner_size") // num_values,
    }


def _gemma3(file: _File) -> Json:
    own = file.own
    # The file has no attention scale. Only the largest model's differs from the usual one.
    is_27b = own.count("block_count") == _GEMMA_3_27B_LAYERS
    size = (
        own.count("embedding_length") / own.count("attention.head_count") if is_27b else own.get("attention.key_length")
    )
    sliding = {"rope_theta": own.number("rope.freq_base_swa", 10_000)}
    return {
        "query_pre_attn_scalar": size,
        "rope_parameters": {"full_attention": file.rope, "sliding_attention": sliding},
    }


def _gemma4(file: _File) -> Json:
    own, slides = file.own, file.by_layer("attention.sliding_window_pattern")
    kv_heads = dict(zip(map(bool, slides), file.by_layer("attention.head_count_kv"), strict=True))
    divisors, first_global = file.vector("rope_freqs.weight"), [*slides, 0].index(0)
    proportional = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / len(divisors)}
    sliding = {"rope_theta": own.number("rope.freq_base_swa", 10_000)}
    global_heads = {"head_dim": own.count("attention.key_length"), "num_key_value_heads": kv_heads.get(False)}
    return {
        "layer_types": ["sliding_attention" if own_slides else "full_attention" for own_slides in slides],
        "rope_parameters": {"full_attention": file.rope | proportional, "sliding_attention": sliding},
        "head_dim": own.count("attention.key_length_swa"),
        "num_key_value_heads": kv_heads.get(True),
        "per_layer_config": {str(index): global_heads for index, own_slides in enumerate(slides) if not own_slides},
        "attention_k_eq_v": f"blk.{first_global}.attn_v.weight" not in file.tensors,
        "hidden_size_per_layer_input": own.count_or_zero("embedding_length_per_layer_input"),
        "enable_moe_block": bool(own.get("expert_count")),
        "num_experts": own.get("expert_count"),
        "top_k_experts": own.get("expert_used_count"),
    }


_FAMILIES: dict[str, tuple[str, Callable[[_File], Json]]] = {
    "gemma3": ("gemma3", _gemma3),
    "gemma4": ("gemma4", _gemma4),
    "gpt2": ("gpt2", _gpt2),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "granite": ("granite", _granite),
    "granitemoe": ("granitemoehybrid", _granite_moe),
    "lfm2": ("lfm2", _lfm2),
    "lfm2moe": ("lfm2_moe", _lfm2),
    "llama": ("llama", _llama),
    "mistral3": ("ministral3", _ministral3),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _llama),
    "qwen3": ("qwen3", _llama),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "qwen35": ("qwen3_5", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe", _qwen3_5),
    "smollm3": ("smollm3", _smollm3),
}
