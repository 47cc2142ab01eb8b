"""Reads a checkpoint's configuration and safetensors weights. Never runs its code or unpickles."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.config import Config
from warmturn_server.models.files import checked_size, read_json

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_FLOAT_TYPES = {"F32": FloatType.FP32, "F16": FloatType.FP16, "BF16": FloatType.BF16}
_HEAD = "lm_head"
# Where models with vision or audio keep their language model.
_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_PIECE_ELEMENTS = 1 << 18  # small enough for quantization to work in the processor's cache


@dataclass(frozen=True)
class Tensor:
    """A tensor in a safetensors file. Its data is read only on demand."""

    file: Path
    name: str
    shape: tuple[int, ...]
    stored_as: str
    is_transposed: bool = False  # `shape` is then the reverse of the file's
    first_row: int | None = None  # if it is only some rows of the file's tensor
    scale: float = 1  # multiplies the file's values
    offset: float = 0  # is then added to them

    @property
    def label(self) -> str:
        """A name that also tells the parts of one tensor apart."""
        return self.name if self.first_row is None else f"{self.name}.from_{self.first_row}"

    @property
    def float_type(self) -> FloatType:
        """The type that it is stored in. Raises for one that is not a float."""
        if self.stored_as not in _FLOAT_TYPES:
            raise StartupError(
                f"{self.file}: {self.name} is stored as {self.stored_as}; only fp32, fp16 and bf16 weights are "
                "supported, so use the model's unquantized checkpoint"
            )
        return _FLOAT_TYPES[self.stored_as]

    def rows(self, first: int, count: int) -> "Tensor":
        """Returns some rows of a whole tensor."""
        return replace(self, shape=(count, *self.shape[1:]), first_row=first)

    def pieces(self) -> Iterator[NDArray[np.float32]]:
        """Yields the tensor in fp32, a few rows at a time so that memory stays small."""
        rows = max(1, _PIECE_ELEMENTS // int(np.prod(self.shape[1:])))
        end = (first := self.first_row or 0) + self.shape[0]
        with safe_open(self.file, framework="numpy") as file:
            view = file.get_slice(self.name)
            for start in range(first, end, rows):
                span = slice(start, min(start + rows, end))
                piece = np.ascontiguousarray(view[:, span].T if self.is_transposed else view[span], np.float32)
                if not np.isfinite(piece).all():
                    raise StartupError(f"{self.file}: {self.name} holds NaN or infinite values")
                is_changed = self.scale != 1 or self.offset
                yield piece * np.float32(self.scale) + np.float32(self.offset) if is_changed else piece

    def read(self) -> NDArray[np.float32]:
        """Returns the whole tensor in fp32."""
        return np.concatenate(list(self.pieces()))


@dataclass(frozen=True)
class DerivedTensor:
    """A tensor that is put together from those in the files, a few rows at a time."""

    label: str
    shape: tuple[int, ...]
    float_type: FloatType  # of its origin
    pieces: Callable[[], Iterator[NDArray[np.float32]]]


AnyTensor = Tensor | DerivedTensor


class Checkpoint:
    """A Hugging Face model folder with one or more safetensors files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.weight_files = _weight_files(folder)
        self.config = Config(read_json(folder / "config.json"))
        tensors = [tensor for file in self.weight_files for tensor in _list_tensors(file)]
        self._tensors = {_WRAPPER.sub("", tensor.name): tensor for tensor in tensors}
        self._head_is_a_copy: bool | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def is_bf16(self) -> bool:
        """Whether any weight is stored in bfloat16."""
        return any(tensor.stored_as == "BF16" for tensor in self._tensors.values())

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor, after checking its shape."""
        tensor = self._find(name)
        if tensor.shape != shape:
            raise StartupError(f"{tensor.file}: {name} has shape {tensor.shape}, but config.json implies {shape}")
        return tensor

    def transposed(self, name: str, rows: int, columns: int) -> Tensor:
        """Returns a matrix that is stored as [columns, rows]."""
        return replace(self.tensor(name, columns, rows), shape=(rows, columns), is_transposed=True)

    def num_rows(self, name: str) -> int:
        """Returns the size of a tensor's first axis."""
        return max(self._find(name).shape[:1], default=0)

    def refuse_extra_layer(self, module: str) -> None:
        """Raises if the weights go on past the last layer that config.json counts."""
        if f"{module}.weight" in self:
            raise StartupError(f"the weights have {module}.weight, but config.json's count of layers ends before it")

    def vocabulary_modules(self, embedding: str) -> tuple[str, str]:
        """Returns the names of the embedding and the head. A tied pair may be stored under either or both."""
        stored = [module for module in (embedding, _HEAD) if f"{module}.weight" in self]
        if len(stored) == 2:
            return (_HEAD if self._has_copy_as_head(embedding) else embedding), _HEAD
        config = self.config.text_model()
        flag = "tie_embedding" if "tie_embedding" in config else "tie_word_embeddings"
        return (stored[0], stored[0]) if stored and config.flag(flag) is not False else (embedding, _HEAD)

    def _has_copy_as_head(self, embedding: str) -> bool:
        if self._head_is_a_copy is None:
            table, head = (self._find(f"{module}.weight") for module in (embedding, _HEAD))
            self._head_is_a_copy = table.shape == head.shape and all(map(np.array_equal, table.pieces(), head.pieces()))
        return self._head_is_a_copy

    def _find(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise StartupError(f"the weights in {self.folder} have no tensor {name}, which config.json calls for")
        tensor = self._tensors[name]
        tensor.float_type  # noqa: B018  (refuses quantized tensors before their packed shapes confuse)
        return tensor


def shard_names(index: Path) -> list[str]:
    """Returns the files that a safetensors index lists."""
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
    """Returns the error for a model without usable weights, with advice for the files that it does have."""
    if "adapter_config.json" in file_names:
        return StartupError(f"{model} is an adapter, such as a LoRA: merge it into its base model first")
    pickles = [name for name in file_names if name.endswith((".bin", ".pt", ".pth")) and name != "training_args.bin"]
    if pickles:
        return StartupError(
            f"{model} has only pickled weights ({min(pickles)}), which can run code when loaded: "
            "convert them to safetensors"
        )
    if loose := [name for name in file_names if name.endswith(".safetensors")]:
        return StartupError(f"{model} has {min(loose)}, but neither {SINGLE_FILE} nor {SHARD_INDEX} beside config.json")
    if any(name.endswith(".gguf") for name in file_names):
        return StartupError(f"{model} has only GGUF files: use the safetensors checkpoint that they were made from")
    return StartupError(f"{model} has neither {SINGLE_FILE} nor {SHARD_INDEX}, and no ONNX file")


def _list_tensors(path: Path) -> list[Tensor]:
    checked_size(path)
    try:
        with safe_open(path, framework="numpy") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (not iterable)
            return [Tensor(path, name, tuple(view.get_shape()), view.get_dtype()) for name, view in views.items()]
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    except SafetensorError as error:
        raise StartupError(f"{path} is cut short or damaged ({error}): download it again") from error
