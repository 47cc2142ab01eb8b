"""Reads a checkpoint's configuration and safetensors weights. Never runs its code or unpickles."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from warmturn_server.compiled_model import FloatType
from warmturn_server.compiler.config import Config
from warmturn_server.errors import StartupError, quoted
from warmturn_server.model_files import read_json, refuse_lfs_pointer

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_FLOAT_TYPES = {"F32": FloatType.FP32, "F16": FloatType.FP16, "BF16": FloatType.BF16}
_PIECE_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Tensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    stored_as: str

    @property
    def float_type(self) -> FloatType:
        if self.stored_as not in _FLOAT_TYPES:
            raise StartupError(
                f"{self.file}: {self.name} is stored as {self.stored_as}; only fp32, fp16 and bf16 weights are "
                "supported, so use the model's unquantized checkpoint"
            )
        return _FLOAT_TYPES[self.stored_as]

    def pieces(self) -> Iterator[NDArray[np.float32]]:
        """The tensor in fp32, some rows at a time so that memory stays small."""
        rows = max(1, _PIECE_ELEMENTS // int(np.prod(self.shape[1:])))
        with safe_open(self.file, framework="numpy") as file:
            view = file.get_slice(self.name)
            for start in range(0, self.shape[0], rows):
                piece = view[start : min(start + rows, self.shape[0])].astype(np.float32)
                if not np.isfinite(piece).all():
                    raise StartupError(f"{self.file}: {self.name} holds NaN or infinite values")
                yield piece


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = Config(read_json(folder / "config.json"))
        self.weight_files = _weight_files(folder)
        self._tensors = {tensor.name: tensor for file in self.weight_files for tensor in _list_tensors(file)}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def is_bf16(self) -> bool:
        return any(tensor.stored_as == "BF16" for tensor in self._tensors.values())

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._tensors:
            raise StartupError(f"the weights in {self.folder} have no tensor {name}, which config.json calls for")
        tensor = self._tensors[name]
        tensor.float_type  # noqa: B018  (refuses quantized tensors before their packed shapes confuse)
        if tensor.shape != shape:
            raise StartupError(f"{tensor.file}: {name} has shape {tensor.shape}, but config.json implies {shape}")
        return tensor


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise StartupError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise StartupError(f"{index} names the shard {quoted(name)}, which is not a file in its folder")
    return sorted(set(weight_map.values()))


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


def no_safetensors(model: str, file_names: list[str]) -> StartupError:
    pickles = [name for name in file_names if name.endswith((".bin", ".pt", ".pth")) and name != "training_args.bin"]
    if pickles:
        return StartupError(
            f"{model} has only pickled weights ({min(pickles)}), which can run code when loaded: "
            "convert them to safetensors"
        )
    return StartupError(f"{model} has neither {SINGLE_FILE} nor {SHARD_INDEX}")


def _list_tensors(path: Path) -> list[Tensor]:
    try:
        with path.open("rb") as raw:
            refuse_lfs_pointer(path, raw.read(64))
        with safe_open(path, framework="numpy") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (not iterable)
            return [Tensor(path, name, tuple(view.get_shape()), view.get_dtype()) for name, view in views.items()]
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    except SafetensorError as error:
        raise StartupError(f"{path} is cut short or damaged ({error}): download it again") from error
