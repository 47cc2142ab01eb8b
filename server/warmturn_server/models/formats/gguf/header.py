"""Parses a GGUF file's header. The gguf package's reader trusts the sizes in it, and makes an array of every token."""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.files import Json, checked_size
from warmturn_server.models.formats.tensors import FileArray

Parsed = TypeVar("Parsed")

_MAGIC = b"GGUF"
# The largest vocabularies take about 15 MB, in half a million merges.
_MAX_HEADER_BYTES, _MAX_ITEMS = 128 << 20, 4 << 20
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a GGUF file."""

    shape: tuple[int, ...]  # in numpy's order
    kind: GGMLQuantizationType
    rows: FileArray  # of bytes


def part_names(name: str) -> list[str]:
    """Returns the names of all parts of a split file, given any of them, or else just that name."""
    if not (match := _PART.fullmatch(name)) or not int(match[2]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[2]}{match[3]}" for number in range(1, int(match[2]) + 1)]


def has_magic(path: Path) -> bool:
    """Returns whether a path is a file that starts as GGUF does, whatever its name."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def read_type(path: Path) -> str:
    """Returns what a file holds, such as a model, an adapter, an imatrix or an mmproj, without its vocabulary."""
    return _read_file(path, _Parser.parse_type)


def read_files(paths: list[Path]) -> tuple[Json, dict[str, StoredTensor]]:
    """Returns the metadata and the tensors of a file, or of all parts of a split one."""
    metadata, tensors = _read_file(paths[0], _Parser.parse)
    if (count := metadata.get("split.count") or 1) != len(paths):
        raise StartupError(f"{paths[0]} is one of {count} parts, whose names must end like -00001-of-00002.gguf")
    for path in paths[1:]:
        tensors |= _read_file(path, _Parser.parse)[1]
    return metadata, tensors


def _read_file(path: Path, parse: Callable[["_Parser"], Parsed]) -> Parsed:
    size = checked_size(path)
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise StartupError(f"{path} is not a GGUF file")
        try:
            return parse(_Parser(path, file, size))
        except ValueError as error:
            raise StartupError(f"{path} is cut short or damaged ({error}): download it again") from error


class _Parser:
    """Checks every count against the bytes that are left, before it reads or allocates anything for it."""

    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self._path, self._file, self._size = path, file, size
        self._bytes_left, self._items_left = min(size, _MAX_HEADER_BYTES) - file.tell(), _MAX_ITEMS

    def parse(self) -> tuple[Json, dict[str, StoredTensor]]:
        num_tensors, num_keys = self._counts()
        metadata = {self._string(): self._value(self._number("I")) for _ in range(num_keys)}
        entries = [self._tensor_entry() for _ in range(num_tensors)]
        if type(alignment := metadata.get("general.alignment", 32)) is not int or alignment < 1:
            raise ValueError(f"its alignment is {quoted(alignment)}")
        start = -(-self._file.tell() // alignment) * alignment
        return metadata, {name: self._tensor(name, shape, kind, start + at) for name, shape, kind, at in entries}

    def parse_type(self) -> str:
        for _ in range(self._counts()[1]):
            if (key := self._string()).startswith("tokenizer."):
                break
            value = self._value(self._number("I"))
            if key == "general.type":
                return str(value)
            if (key, value) == ("general.architecture", "clip"):
                return "mmproj"
        return "model"

    def _counts(self) -> tuple[int, int]:
        if (version := self._number("I")) not in (2, 3):
            raise StartupError(f"{self._path} is GGUF version {version}; 2 and 3 in little-endian are supported")
        return self._count(), self._count()

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, rank = self._string(), self._number("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"{quoted(name)} has {rank} axes")
        return name, tuple(self._numbers("Q", rank)[::-1]), self._number("I"), self._number("Q")

    def _tensor(self, name: str, shape: tuple[int, ...], type_id: int, offset: int) -> StoredTensor:
        if type_id not in GGML_QUANT_SIZES:
            raise StartupError(f"{self._path}: {quoted(name)} has the unknown type {type_id}")
        block_size, block_bytes = GGML_QUANT_SIZES[kind := GGMLQuantizationType(type_id)]
        rows = prod(shape[:-1]), shape[-1] // block_size * block_bytes
        if shape[-1] % block_size or not 0 < prod(rows) <= self._size - offset:
            raise ValueError(f"{quoted(name)} of shape {shape} does not fit in it")
        return StoredTensor(shape, kind, FileArray(self._path, name, offset, rows, kind.name, np.dtype(np.uint8)))

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._string() if kind == _STRING else self._number(self._code(kind))
        kind, count = self._number("I"), self._count()
        return [self._string() for _ in range(count)] if kind == _STRING else self._numbers(self._code(kind), count)

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise ValueError(f"a value has the type {kind}")
        return _SCALARS[kind]

    def _count(self) -> int:
        if (count := int(self._number("Q"))) > min(self._bytes_left, self._items_left):
            raise ValueError(f"its header claims {count} items")
        self._items_left -= count
        return count

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(f"<{code}"))))

    def _take(self, size: int) -> bytes:
        if size > self._bytes_left:
            raise ValueError(f"its header claims {size} more bytes")
        self._bytes_left -= size
        return self._file.read(size)
