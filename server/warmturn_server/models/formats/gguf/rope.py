"""Translates a GGUF file's rope keys and tensors into config.json's rope_parameters, as llama.cpp reads them."""

from collections.abc import Callable, Collection

from warmturn_server.errors import StartupError
from warmturn_server.models.config import Config
from warmturn_server.models.files import Json

# Not yarn_attn_factor. The converter copies it from two keys that mean different things, and llama.cpp ignores it.
_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}


def read(own: Config, tensors: Collection[str], vector: Callable[[str], list[float]]) -> Json:
    """Returns the rope settings. `own` is the metadata under the architecture's name, and `vector` reads a tensor."""
    rope = {ours: own.get(key) for key, ours in _KEYS.items() if key in own}
    own.require("rope.scaling.type", "linear", "none", "yarn", "longrope")
    kind = own.get("rope.scaling.type", "linear")
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in own else "rope.scale_linear"
    factor = own.number(factor_key) if own.get(factor_key) and kind != "none" else 1
    if "rope_factors_long.weight" in tensors:
        divisors = {f"{length}_factor": vector(f"rope_factors_{length}.weight") for length in ("short", "long")}
    elif "rope_freqs.weight" in tensors:
        # Llama 3's scaling is stored as a divisor for each frequency, which is what LongRoPE has too.
        divisors = dict.fromkeys(("short_factor", "long_factor"), vector("rope_freqs.weight"))
        rope["original_max_position_embeddings"] = own.count("context_length")
    else:
        own.require("rope.scaling.attn_factor", 1)
        scaling = {"rope_type": "yarn" if kind == "yarn" else "linear", "factor": factor}
        return rope | (scaling if factor != 1 else {})
    if kind == "yarn":
        raise StartupError(f"{own.file}: rope.scaling.type 'yarn' together with rope factor tensors is not supported")
    divisors = {key: [value * factor for value in values] for key, values in divisors.items()}
    return rope | divisors | {"rope_type": "longrope", "attention_factor": own.get("rope.scaling.attn_factor", 1)}
