"""Translates a GGUF file's metadata into the config.json of its family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from gguf.constants import ExpertGatingFuncType

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.config import Config
from warmturn_server.models.files import Json
from warmturn_server.models.formats.gguf import encoders, rope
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
# Keys with which llama.cpp runs a model in a way that this server does not, and the values that change nothing.
_NEUTRAL = {"attention.causal": (True,), "expert_group_count": (1, 0), "realtime_delay_tokens": (0,)}
# Its sizes, rope base and context. The files have no other sign of its sliding window.
_MISTRAL_7B_V0_1 = {
    "block_count": 32,
    "embedding_length": 4096,
    "feed_forward_length": 14_336,
    "attention.head_count_kv": 8,
    "rope.freq_base": 10_000,
    "context_length": 32_768,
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

    def sliding_layers(self) -> Json:
        """Returns the layer_types of a file that says which layers have its window, as a list or as a period."""
        if (key := "attention.sliding_window_pattern") not in self.own:
            return {}
        if isinstance(self.own.get(key), list):
            slides = self.by_layer(key)
        else:
            period = self.own.count_or_zero(key)
            slides = [not period or (index + 1) % period for index in range(self.config.count("num_hidden_layers"))]
        return {"layer_types": ["sliding_attention" if own else "full_attention" for own in slides]}


def model_type(metadata: Config) -> str:
    """Returns transformers' name for the file's architecture, or raises if that is not supported."""
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in _FAMILIES:
        known = ", ".join([*_FAMILIES, *encoders.ARCHITECTURES])
        raise StartupError(f"{metadata.file}: the architecture {quoted(architecture)} is not supported, only {known}")
    return _FAMILIES[architecture][0]


def read_config(metadata: Config, tensors: Mapping[str, StoredTensor]) -> Config:
    """Returns the settings that the model's config.json would have."""
    family, architecture = model_type(metadata), str(metadata.get("general.architecture"))
    own = metadata.under(f"{architecture}.")
    if "token_embd.weight" not in tensors or own.count("block_count") > len(tensors):
        raise StartupError(f"{metadata.file} lacks the weights of a whole model")
    if "prism.hadamard.version" in metadata:
        raise StartupError(f"{metadata.file}: prism.hadamard, which rotates activations, is not supported")
    for key, values in _NEUTRAL.items():
        own.require(key, *values)
    if isinstance(own.get("expert_used_count"), list) and len(set(own.numbers("expert_used_count")) - {0}) > 1:
        raise StartupError(f"{metadata.file}: an expert_used_count that differs between layers is not supported")
    # Of a value for each layer, the largest stands for the others unless the family says more.
    common: Json = {
        ours: max(own.numbers(key), default=0) if isinstance(value, list) else value
        for key, ours in _KEYS.items()
        if (value := own.get(key)) is not None
    }
    # Gemma 4's rope_freqs say which channels do not turn.
    rope_tensors = tensors.keys() - {"rope_freqs.weight"} if family == "gemma4" else tensors.keys()
    common |= {
        "num_hidden_layers": own.count("block_count") - own.count_or_zero("nextn_predict_layers"),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "sliding_window": common.get("sliding_window") or None,
        "rope_parameters": rope.read(own, rope_tensors, partial(_vector, tensors, own.file)),
    }
    file = _File(own, tensors, Config(common, metadata.file))
    return Config(
        {**common, "model_type": family, **_turned_share(file), **_FAMILIES[architecture][1](file)}, metadata.file
    )


def _vector(tensors: Mapping[str, StoredTensor], file: str, name: str) -> list[float]:
    if name not in tensors:
        raise StartupError(f"{file} has no tensor {name}")
    return list(open_tensor(tensors[name]).read().ravel().tolist())


def _head_size(file: _File) -> int:
    usual = file.own.count("embedding_length") // file.config.count("num_attention_heads")
    return file.own.count("attention.key_length", max(1, usual))


def _turned_share(file: _File) -> Json:
    share = file.own.count("rope.dimension_count", _head_size(file)) / _head_size(file)
    return {} if share == 1 else {"partial_rotary_factor": share}


def _dense(file: _File) -> Json:
    file.own.require("expert_count", 0)
    return {}


def _llama(file: _File) -> Json:
    has_window = all(file.own.get(key) == value for key, value in _MISTRAL_7B_V0_1.items())
    return _dense(file) | ({"model_type": "mistral", "sliding_window": 4096} if has_window else {})


def _ministral3(file: _File) -> Json:
    return {"rope_parameters": {"llama_4_scaling_beta": 0, "mscale": 1, **file.rope}}


def _smollm3(file: _File) -> Json:
    key = "attention.rope_pattern"
    return {"no_rope_layers": file.by_layer(key)} if key in file.own else {}


def _granite_scales(file: _File) -> Json:
    # A scale that is 0 or absent is the usual one.
    unset = {key: 1 for key in ("embedding_multiplier", "residual_multiplier") if file.config.get(key) == 0}
    return unset | {"attention_multiplier": file.config.get("attention_multiplier") or _head_size(file) ** -0.5}


def _granite(file: _File) -> Json:
    file.own.require("rope.scaling.finetuned", True)  # which says whether it has rope at all
    return _granite_scales(file)


def _granite_hybrid(file: _File) -> Json:
    own = file.own
    return _granite_scales(file) | {
        "layer_types": file.layers("ssm_a", "mamba"),
        "position_embedding_type": "nope" if own.flag("rope.scaling.finetuned") is False else "rope",
        "num_local_experts": own.count_or_zero("expert_count"),
        "shared_intermediate_size": own.count("expert_shared_feed_forward_length"),
        "mamba_expand": own.count_or_zero("ssm.inner_size") / own.count("embedding_length"),
        "mamba_n_heads": own.get("ssm.time_step_rank"),
        "mamba_n_groups": own.get("ssm.group_count"),
        "mamba_d_state": own.get("ssm.state_size"),
        "mamba_d_conv": own.get("ssm.conv_kernel"),
    }


def _nemotron_h(file: _File) -> Json:
    own, signs = file.own, {"ssm_a": "mamba", "ffn_up.weight": "mlp", "ffn_gate_inp.weight": "moe"}
    kinds = zip(*(file.layers(*sign) for sign in signs.items()), strict=True)
    return {
        "layers_block_type": [next((kind for kind in own if kind in signs.values()), "attention") for own in kinds],
        "mamba_num_heads": own.count("ssm.time_step_rank"),
        "mamba_head_dim": own.count("ssm.inner_size") / own.count("ssm.time_step_rank"),
        "n_groups": own.count("ssm.group_count"),
        "ssm_state_size": own.count("ssm.state_size"),
        "conv_kernel": own.count("ssm.conv_kernel"),
        "n_routed_experts": own.get("expert_count"),
        "norm_topk_prob": own.get("expert_weights_norm"),
        "routed_scaling_factor": own.get("expert_weights_scale"),
        "moe_latent_size": own.get("moe_latent_size") or None,
    }


def _muse_glimmer(file: _File) -> Json:
    slides = file.by_layer("attention.sliding_window_pattern")
    return {
        **file.sliding_layers(),
        "layer_rope_theta": slides,
        "output_multiplier": file.own.number("logit_scale"),
        "qk_scale_factor": _vector(file.tensors, file.own.file, "blk.0.attn_q_norm.weight")[0],
    }


def _phi3(file: _File) -> Json:
    return {"original_max_position_embeddings": file.rope.get("original_max_position_embeddings")}


def _gpt2(file: _File) -> Json:
    keys = {"n_layer": "block_count", "n_embd": "embedding_length", "n_head": "attention.head_count"}
    keys |= {"n_positions": "context_length", "layer_norm_epsilon": "attention.layer_norm_epsilon"}
    return {ours: file.own.get(key) for ours, key in {**keys, "n_inner": "feed_forward_length"}.items()}


def _gpt_oss(file: _File) -> Json:
    file.own.require("rope.freq_base_swa", file.own.get("rope.freq_base"))
    return {"rope_parameters": {"truncate": False, **file.rope}, **file.sliding_layers()}


def _lfm2(file: _File) -> Json:
    file.own.require("attention.sliding_window", 0)
    file.own.require("expert_gating_func", int(ExpertGatingFuncType.SIGMOID))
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
        "mrope_section": own.numbers("rope.dimension_sections")[:3] or None,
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
        **file.sliding_layers(),
        "query_pre_attn_scalar": size,
        "rope_parameters": {"full_attention": file.rope, "sliding_attention": sliding},
    }


def _gemma4(file: _File) -> Json:
    own, slides = file.own, file.by_layer("attention.sliding_window_pattern")
    kv_heads = dict(zip(map(bool, slides), file.by_layer("attention.head_count_kv"), strict=True))
    divisors, first_global = _vector(file.tensors, own.file, "rope_freqs.weight"), [*slides, 0].index(0)
    proportional = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / len(divisors)}
    sliding = {"rope_theta": own.number("rope.freq_base_swa", 10_000)}
    global_heads = {"head_dim": own.count("attention.key_length"), "num_key_value_heads": kv_heads.get(False)}
    return {
        **file.sliding_layers(),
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
    "granitehybrid": ("granitemoehybrid", _granite_hybrid),
    "granitemoe": ("granitemoehybrid", _granite_hybrid),
    "lfm2": ("lfm2", _lfm2),
    "lfm2moe": ("lfm2_moe", _lfm2),
    "llama": ("llama", _llama),
    "mistral3": ("ministral3", _ministral3),
    "muse-glimmer": ("muse_glimmer", _muse_glimmer),
    "nemotron_h": ("nemotron_h", _nemotron_h),
    "nemotron_h_moe": ("nemotron_h", _nemotron_h),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _dense),
    "qwen3": ("qwen3", _dense),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "qwen35": ("qwen3_5", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe", _qwen3_5),
    "smollm3": ("smollm3", _smollm3),
}
