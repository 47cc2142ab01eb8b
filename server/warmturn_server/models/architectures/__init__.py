"""One file per architecture, chosen by config.json's model_type."""

from collections.abc import Callable, Sequence
from typing import Protocol

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.architectures import heads
from warmturn_server.models.architectures.gemma3 import Gemma3
from warmturn_server.models.architectures.gemma4 import Gemma4, Gemma4Unified
from warmturn_server.models.architectures.gpt2 import Gpt2
from warmturn_server.models.architectures.gpt_oss import GptOss
from warmturn_server.models.architectures.granite import Granite, GraniteHybrid
from warmturn_server.models.architectures.lfm2 import Lfm2, Lfm2Moe
from warmturn_server.models.architectures.llama import Llama
from warmturn_server.models.architectures.mistral import Ministral3, Mistral
from warmturn_server.models.architectures.muse_glimmer import MuseGlimmer
from warmturn_server.models.architectures.nemotron_h import NemotronH
from warmturn_server.models.architectures.phi3 import Phi3
from warmturn_server.models.architectures.qwen2 import Qwen2
from warmturn_server.models.architectures.qwen3 import Qwen3, Qwen3Moe
from warmturn_server.models.architectures.qwen3_5 import Qwen35, Qwen35Moe
from warmturn_server.models.architectures.smollm3 import SmolLm3
from warmturn_server.models.cache_specs import CacheSpec
from warmturn_server.models.compiled_model import ModelShape
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config
from warmturn_server.models.encoders.bert import Bert, MpNet, Roberta
from warmturn_server.models.encoders.modernbert import ModernBert
from warmturn_server.models.formats import quantization_config


class Architecture(Protocol):
    """A model family, set up from its config.json."""

    @property
    def shape(self) -> ModelShape:
        """The model's sizes."""

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        """What each layer keeps of the past."""

    def build(self, layers: Layers) -> None:
        """Adds the whole model to a graph."""


_BY_MODEL_TYPE: dict[str, Callable[[Config], Architecture]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoehybrid": GraniteHybrid,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "llama": Llama,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "muse_glimmer": MuseGlimmer,
    "nemotron_h": NemotronH,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLm3,
}
_ENCODERS: dict[str, Callable[[Config], Architecture]] = {
    "bert": Bert,
    "modernbert": ModernBert,
    "mpnet": MpNet,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
# Models with vision or audio, which wrap a language model.
_WRAPPERS = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "idefics3",
    "mistral3",
    "muse_glimmer",
    "smolvlm",
    "qwen3_5",
    "qwen3_5_moe",
)
# A decoder that is for embedding is saved without its head, as a plain model.
_CAUSAL_ENDINGS = ("ForCausalLM", "Model", "ForConditionalGeneration")


def _is_wrapped(config: Config) -> bool:
    """Returns whether config.json is that of a supported model with vision or audio."""
    return config.get("model_type") in _WRAPPERS and "text_config" in config


def for_config(config: Config) -> Architecture:
    """Returns the architecture that config.json names, or raises if it is not supported."""
    if head := heads.BY_KIND.get(str(config.get("draft_head"))):
        return _checked(head(config))
    classes = config.get("architectures")
    config = config.text_model() if _is_wrapped(config) else config
    if not (model_type := config.get("model_type")):
        raise StartupError("config.json has no model_type")
    if isinstance(model_type, str) and model_type in _ENCODERS:
        return _checked(_ENCODERS[model_type](config))
    if not isinstance(model_type, str) or not (family := _BY_MODEL_TYPE.get(model_type.removesuffix("_text"))):
        raise StartupError(
            f"config.json: the architecture {quoted(classes or model_type)} (model_type {quoted(model_type)}) is not "
            f"supported; supported model types: {', '.join([*_BY_MODEL_TYPE, *_ENCODERS])}. "
            "An ONNX export of a causal language model may still run"
        )
    if isinstance(classes, list) and classes and not any(str(name).endswith(_CAUSAL_ENDINGS) for name in classes):
        raise StartupError(f"config.json: the architecture {quoted(classes)} is not a causal language model")
    config.require("is_causal", True)
    config.require("use_bidirectional_attention", False, "vision")
    quantization_config.read(config)
    return _checked(family(config))


def _checked(architecture: Architecture) -> Architecture:
    architecture.shape  # noqa: B018  (finds the faults of config.json before any weights are downloaded)
    return architecture
