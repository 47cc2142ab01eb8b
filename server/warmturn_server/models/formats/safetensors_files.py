"""Reads a Hugging Face folder's safetensors files. Never runs the model's code or unpickles."""

import json
import os
import re
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.config import Config
from warmturn_server.models.files import PREPROCESSOR_CONFIG, PROCESSOR_CONFIG, checked_size, read_json, read_section
from warmturn_server.models.formats import quantization_config, quantized
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.formats.tensors import FileArray

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_TYPES: dict[str, Any] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}
# What torch.compile and PEFT put into names, and where models with vision or audio keep their language model.
_TRAINING_WRAPPERS = re.compile(r"^base_model\.model\.|\b_orig_mod\.|(?<=\.)base_layer\.")
_MULTIMODAL_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)(language|text)_model\.")
_FIRST_LAYER = re.compile(r"((model\.)?layers|(transformer\.)?h)\.0\.")


def read_checkpoint(folder: Path) -> Checkpoint:
    """Opens a folder with config.json and one or more safetensors files."""
    files, config = _weight_files(folder), Config(read_json(folder / "config.json"))
    if "vision_config" in config:  # these settings decide what a cache holds, so they join the fingerprint
        newer = read_section(folder / PROCESSOR_CONFIG, "image_processor")
        processor = newer or read_json(folder / PREPROCESSOR_CONFIG, optional=True)
        config = Config({**config.values, "image_processor": processor or None})
    arrays = _without_common_prefix(read_arrays(files))
    if lora := next((array for name, array in arrays.items() if ".lora_" in name), None):
        raise StartupError(
            f"{lora.file} has LoRA tensors such as {lora.name} among its weights: merge them, or save an adapter"
        )
    if "embed_tokens.weight" in arrays:  # saved without the class that adds the head
        arrays = {name if name.startswith("lm_head.") else f"model.{name}": array for name, array in arrays.items()}
    settings = quantization_config.read(config)
    tensors = quantized.open_tensors(arrays, settings)
    packed = {"I32": 8, "U8": 2}  # weights in an element, usually
    num_weights = sum(prod(array.shape) * packed.get(array.stored_as, 1) for array in arrays.values())
    types, method = {array.stored_as for array in arrays.values()}, str(settings.get("quant_method", ""))
    return Checkpoint(folder, config, tensors, files, num_weights, "BF16" in types, method, "F8_E4M3" in types)


def read_arrays(files: Iterable[Path]) -> dict[str, FileArray]:
    """Returns the arrays in these files, by their names in a plain text model."""
    arrays = (array for file in files for array in _list_arrays(file))
    return {_plain_name(array.name): array for array in arrays}


def shard_names(index: Path) -> list[str]:
    """Returns the files that a safetensors index lists."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise StartupError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise StartupError(f"{index} names the shard {quoted(name)}, which is not a file in its folder")
    return sorted(set(weight_map.values()))


def no_safetensors(model: str, file_names: list[str]) -> StartupError:
    """Returns the error for a model without usable weights, with advice for the files that it does have."""
    pickles = [name for name in file_names if name.endswith((".bin", ".pt", ".pth")) and name != "training_args.bin"]
    if pickles:
        return StartupError(
            f"{model} has only pickled weights ({min(pickles)}), which can run code when loaded: "
            "convert them to safetensors"
        )
    if loose := [name for name in file_names if name.endswith(".safetensors")]:
        return StartupError(f"{model} has {min(loose)}, but neither {SINGLE_FILE} nor {SHARD_INDEX} beside config.json")
    return StartupError(f"{model} has neither {SINGLE_FILE} nor {SHARD_INDEX}, and no GGUF or ONNX file")


def _plain_name(name: str) -> str:
    name = _MULTIMODAL_WRAPPER.sub("", _TRAINING_WRAPPERS.sub("", name))
    return re.sub(r"^backbone\.", "model.", name)  # as Nemotron's files call it


def _without_common_prefix(arrays: dict[str, FileArray]) -> dict[str, FileArray]:
    """Removes what a training wrapper put before every name, such as DistributedDataParallel's `module.`."""
    first_layers = [name for name in arrays if ".0." in name]
    for length in range(len(os.path.commonprefix(list(arrays))) + 1):  # noqa: RUF071  (these are no paths)
        if any(_FIRST_LAYER.match(_plain_name(name[length:])) for name in first_layers):
            return {_plain_name(name[length:]): array for name, array in arrays.items()}
    return arrays


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SHARD_INDEX).exists():
        shards = [folder / name for name in shard_names(folder / SHARD_INDEX)]
        missing = [shard.name for shard in shards if not shard.exists()]
        if not missing:
            return shards
        if len(missing) < len(shards) or not (folder / SINGLE_FILE).exists():
            raise StartupError(f"{folder} lacks the shard {missing[0]}, which {SHARD_INDEX} lists")
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    raise no_safetensors(str(folder), [path.name for path in folder.iterdir()])


def _list_arrays(path: Path) -> list[FileArray]:
    """The library validates the header, but neither gives offsets nor reads FP8 into numpy."""
    checked_size(path)
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    except SafetensorError as error:
        raise StartupError(f"{path} is cut short or damaged ({error}): download it again") from error
    header.pop("__metadata__", None)
    return [
        FileArray(
            *(path, name, start + entry["data_offsets"][0], tuple(entry["shape"])),
            *(entry["dtype"], np.dtype(_TYPES.get(entry["dtype"], np.uint8))),
        )
        for name, entry in header.items()
    ]
