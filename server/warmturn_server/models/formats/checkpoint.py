"""A model's configuration and weights under the names that transformers gives them, whatever files they came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from warmturn_server.errors import StartupError
from warmturn_server.models.config import Config
from warmturn_server.models.formats.tensors import Origin, Tensor

# Opening a quantized tensor reads some of it, which a start with a compiled model need not do.
Tensors = Mapping[str, Callable[[], Tensor]]

_HEAD = "lm_head"


@dataclass
class Checkpoint:
    """What an architecture builds its graph from."""

    folder: Path  # that of the tokenizer and the configuration
    config: Config
    tensors: Tensors
    weight_files: list[Path]  # with `config`, they decide the compiled model
    num_weights: int  # roughly, for a progress bar
    is_bf16: bool = False
    quantization: str = ""  # a description, if the files are quantized
    is_fp8: bool = False  # it has weights in E4M3
    _opened: dict[str, Tensor] = field(default_factory=dict, init=False)
    _head_is_a_copy: bool | None = field(default=None, init=False)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor, after checking its shape."""
        tensor = self._find(name)
        if tensor.shape != shape:
            raise StartupError(f"{tensor.file}: {name} has shape {tensor.shape}, but config.json implies {shape}")
        return _from_module(name, tensor) if len(shape) == 2 else tensor

    def transposed(self, name: str, rows: int, columns: int) -> Tensor:
        """Returns a matrix that is stored as [columns, rows]."""
        return _from_module(name, self.tensor(name, columns, rows).transposed())

    def number(self, name: str) -> float:
        """Returns a tensor that is one number, which may be infinite."""
        return float(self._find(name).float_rows(np.arange(1)).ravel()[0])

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
        if name not in self.tensors:
            place = self.weight_files[0] if len(self.weight_files) == 1 else self.weight_files[0].parent
            raise StartupError(f"the weights in {place} have no tensor {name}, which config.json calls for")
        if name not in self._opened:
            self._opened[name] = self.tensors[name]()
        return self._opened[name]


def module_of(name: str) -> str:
    """Returns the name under which adapters know a weight's module. Some of GPT-2's files lack its prefix."""
    return name.removeprefix("transformer.").removesuffix(".weight")


def _from_module(name: str, matrix: Tensor) -> Tensor:
    return replace(matrix, origin=Origin(module_of(name), matrix.shape[0]))
