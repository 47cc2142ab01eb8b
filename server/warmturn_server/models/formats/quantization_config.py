"""Reads config.json's quantization_config, and refuses the settings under which the weights would be misread."""

import re

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.config import Config

_METHODS = ("awq", "gptq", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4")
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"),
)
# What each of these adds to the arithmetic of a quantized layer.
_UNSUPPORTED = {
    "transform_config": "rotates activations",
    "rotation": "rotates activations",
    "adapter": "corrects the weights from another file",
    "is_marlin_format": "packs the weights for one kernel",
}


def read(config: Config) -> Config:
    """Returns the quantization settings, which are empty for a plain model."""
    config = config.text_model()
    # Early versions of compressed-tensors had a key of their own.
    own = config.section("quantization_config" if "quantization_config" in config else "compression_config")
    if not own.values:
        return own
    if (method := own.get("quant_method")) not in _METHODS:
        raise StartupError(
            f"config.json: the quantization method {quoted(method)} is not supported, only {', '.join(_METHODS)}"
        )
    if key := next((key for key in _UNSUPPORTED if own.get(key)), None):
        raise StartupError(f"config.json: a quantization with {key}, which {_UNSUPPORTED[key]}, is not supported")
    if method in ("awq", "gptq"):
        own = Config({key: value.lower() if isinstance(value, str) else value for key, value in own.values.items()})
        for key in ("version", "checkpoint_format", "format") if method == "awq" else ("checkpoint_format", "format"):
            own.require(key, *(["gemm"] if method == "awq" else ["gptq", "gptq_v2"]))
        own.require("bits", *([4] if method == "awq" else [4, 2, 3, 8]))
        if own.get("backend") == "llm-awq":
            raise StartupError("config.json: the backend 'llm-awq' has a layout that is not supported, only gemm")
    if method == "compressed-tensors":
        own.require("format", *_COMPRESSED_FORMATS)
        own.section("sparsity_config").require("format", "dense")
        for group in _groups(own):
            group.require("format", *_COMPRESSED_FORMATS)
            (weights := group.section("weights")).require("strategy", "group", "channel", "tensor", "block")
            weights.require("type", "int", "float")
            weights.require("num_bits", *([8] if weights.get("type") == "float" else range(8, 1, -1)))
    return own


def weight_scheme(settings: Config, *module_names: str) -> Config:
    """Returns how compressed-tensors quantized the weight of a module, which may go by several names.

    A group that names the module comes before one whose pattern matches it, and that before one for its whole class.
    """
    groups = [group for group in _groups(settings) if "weights" in group]
    if len(groups) == 1:
        return groups[0].section("weights")
    targets = [(str(target), group) for group in groups for target in group.strings("targets")]
    kind = "Embedding" if "embed_tokens" in module_names[0] else "Linear"
    for target, group in sorted(targets, key=lambda item: (item[0] == kind, item[0].startswith("re:"), item[0])):
        if target == kind or any(_matches(target, name) for name in module_names):
            return group.section("weights")
    raise StartupError(f"config.json: none of the config_groups says how {module_names[0]} is quantized")


def gptqmodel_version(settings: Config) -> tuple[int, int] | None:
    """Returns the major and minor version of the GPTQModel that wrote a checkpoint, if it did."""
    found = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})", str(settings.section("meta").get("quantizer")))
    return (int(found[1]), int(found[2])) if found else None


def _groups(settings: Config) -> list[Config]:
    groups = settings.section("config_groups")
    return [groups.section(name) for name in groups.values]


def _matches(target: str, name: str) -> bool:
    try:
        return bool(re.match(target.removeprefix("re:"), name)) if target.startswith("re:") else target == name
    except re.error as error:
        raise StartupError(f"config.json: config_groups has the bad target {quoted(target)}") from error
