"""One file per architecture, chosen by config.json's model_type."""

from collections.abc import Callable
from typing import Protocol

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.architectures.gpt2 import Gpt2
from warmturn_server.models.architectures.granite import Granite, GraniteHybrid
from warmturn_server.models.architectures.lfm2 import Lfm2
from warmturn_server.models.architectures.llama import Llama
from warmturn_server.models.architectures.mistral import Mistral
from warmturn_server.models.architectures.qwen2 import Qwen2
from warmturn_server.models.architectures.qwen3 import Qwen3
from warmturn_server.models.compiled_model import ModelShape
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config


class Architecture(Protocol):
    """A model family, set up from its config.json."""

    @property
    def shape(self) -> ModelShape:
        """The model's sizes."""

    def build(self, layers: Layers) -> None:
        """Adds the whole model to a graph."""


_BY_MODEL_TYPE: dict[str, Callable[[Config], Architecture]] = {
    "gpt2": Gpt2,
    "granite": Granite,
    "granitemoehybrid": GraniteHybrid,
    "lfm2": Lfm2,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}
_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")


def for_config(config: Config) -> Architecture:
    """Returns the architecture that config.json names, or raises if it is not supported."""
    model_type, classes = config.get("model_type"), config.get("architectures")
    if not model_type:
        raise StartupError("config.json has no model_type")
    if not isinstance(model_type, str) or model_type not in _BY_MODEL_TYPE:
        raise StartupError(
            f"config.json: the architecture {quoted(classes or model_type)} (model_type {quoted(model_type)}) is not "
            f"supported; supported model types: {', '.join(_BY_MODEL_TYPE)}. An ONNX export of it may still run"
        )
    if isinstance(classes, list) and classes and not any(str(name).endswith(_CAUSAL_ENDINGS) for name in classes):
        raise StartupError(f"config.json: the architecture {quoted(classes)} is not a causal language model")
    if config.get("quantization_config"):
        raise StartupError("config.json has a quantization_config: use the model's unquantized checkpoint")
    return _BY_MODEL_TYPE[model_type](config)
