"""Vision encoders, chosen by the model_type of the model that has them."""

import re
from collections.abc import Callable
from dataclasses import replace

from warmturn_server.errors import StartupError
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.vision.gemma4 import Gemma4Vision, UnifiedVision
from warmturn_server.models.vision.qwen3_5 import Qwen35Vision
from warmturn_server.models.vision.siglip import Gemma3Vision, Idefics3Vision
from warmturn_server.models.vision.tower import Tower

_BY_MODEL_TYPE: dict[str, Callable[[Checkpoint], Tower]] = {
    "gemma3": Gemma3Vision,
    "gemma4": Gemma4Vision,
    "gemma4_unified": UnifiedVision,
    "idefics3": Idefics3Vision,
    "qwen3_5": Qwen35Vision,
    "qwen3_5_moe": Qwen35Vision,
    "smolvlm": Idefics3Vision,
}
# Where files keep an encoder and its projector. That differs between families, and between versions of transformers.
_MODULES = "vision_tower|vision_model|visual|vision_embedder|embed_vision|multimodal_embedder|connector"
_PREFIX = re.compile(rf"^(model\.)?(({_MODULES}|multi_modal_projector)\.)+")


def find(checkpoint: Checkpoint) -> Tower | str | None:
    """Returns a checkpoint's encoder, or why that cannot be used, or None if the model has none."""
    config = checkpoint.config
    if "vision_config" not in config:
        return None
    if not (family := _BY_MODEL_TYPE.get(str(config.get("projector_type", config.get("model_type"))))):
        return "its vision encoder is not supported"
    own = {_PREFIX.sub("vision.", name): tensor for name, tensor in checkpoint.tensors.items() if _PREFIX.match(name)}
    if not own:
        return "its files lack the vision encoder's weights"
    if "image_processor" not in config:
        return "it has no preprocessor_config.json"
    try:
        tower = family(replace(checkpoint, tensors=own))
        tower.format  # noqa: B018  (checks the settings)
    except StartupError as error:
        return str(error)
    return tower
