"""One file per architecture, chosen by config.json's model_type."""

from collections.abc import Callable
from typing import Protocol

from warmturn_server.compiled_model import ModelShape
from warmturn_server.compiler.architectures.llama import Llama
from warmturn_server.compiler.config import Config
from warmturn_server.compiler.layers import Layers
from warmturn_server.errors import StartupError, quoted


class Architecture(Protocol):
    shape: ModelShape

    def build(self, layers: Layers) -> None: ...


_BY_MODEL_TYPE: dict[str, Callable[[Config], Architecture]] = {"llama": Llama}
_LONGEST_CONTEXT = 1 << 24  # positions are fp32, and each has a row in the rotary tables


def for_config(config: Config) -> Architecture:
    model_type, classes = config.get("model_type"), config.get("architectures")
    if not model_type:
        raise StartupError("config.json has no model_type")
    if not isinstance(model_type, str) or model_type not in _BY_MODEL_TYPE:
        raise StartupError(
            f"config.json: the architecture {quoted(classes or model_type)} (model_type {quoted(model_type)}) is not "
            f"supported; supported model types: {', '.join(_BY_MODEL_TYPE)}"
        )
    if isinstance(classes, list) and classes and not any(str(name).endswith("ForCausalLM") for name in classes):
        raise StartupError(f"config.json: the architecture {quoted(classes)} is not a causal language model")
    if config.get("quantization_config"):
        raise StartupError("config.json has a quantization_config: use the model's unquantized checkpoint")
    architecture = _BY_MODEL_TYPE[model_type](config)
    shape = architecture.shape
    if shape.head_size % 16 or not 0 < shape.head_size <= 256:
        raise StartupError(f"a head size of {shape.head_size} is not supported: it must be a multiple of 16, up to 256")
    if shape.context_length > _LONGEST_CONTEXT:
        raise StartupError(f"config.json: max_position_embeddings may be at most {_LONGEST_CONTEXT}")
    if shape.num_heads % shape.num_kv_heads:
        raise StartupError("config.json: num_attention_heads must be a multiple of num_key_value_heads")
    return architecture
