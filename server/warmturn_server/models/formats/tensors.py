"""The interface of every weight format: a tensor whose rows are read on demand, as floats or as quantized codes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmturn_server.errors import StartupError

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

FP8_MAX = 448  # in E4M3
_PIECE_ELEMENTS = 1 << 18  # small enough for quantization to work in the processor's cache


@dataclass(frozen=True)
class Packing:
    """A form of quantized weights that the runtime takes: 4 or 8 bits in groups of 32, 6 in groups of 16, or fp8."""

    bits: int
    has_offsets: bool = False
    input_order: bytes = b""  # the input of each column as int32, if they are not in their own order
    fp8_group: int = 0  # if the codes are fp8 (E4M3), the size of a group

    @classmethod
    def holding(cls, bits: int, group_size: int, has_offsets: bool) -> "Packing | None":
        """Returns the smallest form that holds such weights exactly, if there is one."""
        fits = (cls(wider, has_offsets) for wider in (4, 6, 8) if wider >= bits)
        return next((packing for packing in fits if group_size % packing.group_size == 0), None)

    @property
    def group_size(self) -> int:
        """The weights that share a scale and an offset."""
        return self.fp8_group or (16 if self.bits == 6 else 32)

    @property
    def stored_bits(self) -> int:
        """The bits that a weight takes in a graph, since MatMulNBits has no 6."""
        return 4 if self.bits == 4 else 8


@dataclass(frozen=True)
class Codes:
    """Quantized rows. A weight is its signed code times its group's scale, plus its group's offset."""

    codes: NDArray[Any]  # [rows, width] of int8 or fp8
    scales: Floats  # [rows, groups]
    offsets: Floats

    def floats(self) -> Floats:
        """Returns the weights."""
        groups = self.codes.reshape(*self.scales.shape, -1)
        return np.asarray(groups * self.scales[..., None] + self.offsets[..., None]).reshape(self.codes.shape)

    def in_groups_of(self, size: int) -> "Codes":
        """Returns the same weights in smaller groups."""
        times = self.codes.shape[1] // size // self.scales.shape[1]
        return Codes(self.codes, self.scales.repeat(times, axis=1), self.offsets.repeat(times, axis=1))


Piece = Floats | Codes


@dataclass(frozen=True)
class FileArray:
    """An array in a file. It is mapped only while it is read, or it would count as this process's memory."""

    file: Path
    name: str
    offset: int
    shape: tuple[int, ...]
    stored_as: str  # the format's name for its type
    dtype: np.dtype[Any]

    def __getitem__(self, index: Any) -> NDArray[Any]:
        return np.array(np.memmap(self.file, self.dtype, "r", self.offset, self.shape or (1,))[index])

    def as_matrix(self) -> "FileArray":
        """Returns it with all axes but the last as one."""
        return replace(self, shape=(prod(self.shape[:-1]), prod(self.shape[-1:])))


@dataclass(frozen=True, eq=False)
class Origin:
    """Says that a matrix is some rows of a module's weight, times a number. An adapter's delta goes the same way."""

    module: str
    module_rows: int
    rows: Indices | None = None  # None for all
    scale: float = 1


@dataclass(frozen=True, eq=False)
class Tensor:
    """A model's weight. A *row* runs along its last axis, and rows are numbered through all the other axes."""

    file: Path
    label: str  # unique to its values
    shape: tuple[int, ...]
    fetch: Callable[[Indices], Piece]  # gives codes if there is a `packing`, and otherwise floats
    packing: Packing | None = None
    transpose: "Tensor | None" = None  # if that is how it is stored
    origin: Origin | None = None

    @property
    def num_rows(self) -> int:
        """The product of all axes but the last."""
        return prod(self.shape[:-1])

    def pieces(self) -> Iterator[Floats]:
        """Yields the rows in fp32, a few at a time so that memory stays small."""
        return (self._finite(self.float_rows(rows)) for rows in self._spans())

    def code_pieces(self) -> Iterator[Codes]:
        """Yields the rows of a tensor that has a packing, a few at a time."""
        for rows in self._spans():
            piece = self.fetch(rows)
            assert isinstance(piece, Codes)
            yield Codes(piece.codes, self._finite(piece.scales), self._finite(piece.offsets))

    def read(self) -> Floats:
        """Returns the whole tensor in fp32."""
        return np.concatenate(list(self.pieces())).reshape(self.shape)

    def float_rows(self, rows: Indices) -> Floats:
        """Returns some rows in fp32."""
        if not isinstance(piece := self.fetch(rows), Codes):
            return piece
        order = self.packing and self.packing.input_order
        return piece.floats()[:, np.argsort(np.frombuffer(order, np.int32))] if order else piece.floats()

    def take(self, rows: Indices, label: str = "") -> "Tensor":
        """Returns a matrix of these rows."""
        taken, own = (
            self._derived(lambda wanted: self.fetch(rows[wanted]), label, (len(rows), self.shape[-1])),
            self.origin,
        )
        return replace(taken, origin=own and replace(own, rows=rows if own.rows is None else own.rows[rows]))

    def rows(self, first: int, count: int) -> "Tensor":
        """Returns a matrix of consecutive rows."""
        return self.take(np.arange(first, first + count), f"{self.label}.from_{first}")

    def stacked_as(self, *leading_axes: int) -> "Tensor":
        """Returns the same rows under other leading axes."""
        return self._derived(self.fetch, shape=(*leading_axes, self.shape[-1]))

    def scaled(self, factors: float | Floats) -> "Tensor":
        """Multiplies by a number, or each row by its own."""
        by_row = np.broadcast_to(np.asarray(factors, np.float32), self.num_rows)

        def fetch(rows: Indices) -> Piece:
            piece, own = self.fetch(rows), by_row[rows, None]
            if isinstance(piece, Codes):
                return Codes(piece.codes, piece.scales * own, piece.offsets * own)
            return np.asarray(piece * own)

        if np.all(factors == 1):
            return self
        own = None if np.ndim(factors) else self.origin
        return replace(self._derived(fetch), origin=own and replace(own, scale=own.scale * float(factors)))

    def mapped(self, function: Callable[[Floats], Floats]) -> "Tensor":
        """Applies a function to each row's floats."""
        return Tensor(self.file, self.label, self.shape, lambda rows: function(self.float_rows(rows)))

    def with_columns_moved(self, move: Callable[[NDArray[Any]], NDArray[Any]], run: int) -> "Tensor":
        """Applies a function that reorders runs of `run` columns in a matrix of any width."""
        if not self.packing or run % self.packing.group_size:
            return self.mapped(move)
        return self._derived(lambda rows: _combine([self.fetch(rows)], lambda arrays: move(arrays[0])))

    def transposed(self) -> "Tensor":
        """Swaps the last two axes."""
        if self.transpose:
            return self.transpose
        *leading, height, width = self.shape
        matrix = lru_cache(1)(lambda index: self.rows(index * height, height).read().T)

        def fetch(rows: Indices) -> Piece:
            return _gather(rows, rows // width, lambda index, own: matrix(index)[own % width])

        return Tensor(self.file, self.label, (*leading, width, height), fetch, transpose=self)

    def _derived(self, fetch: Callable[[Indices], Piece], label: str = "", shape: tuple[int, ...] = ()) -> "Tensor":
        return Tensor(self.file, label or self.label, shape or self.shape, fetch, self.packing)

    def _spans(self) -> Iterator[Indices]:
        step = max(1, _PIECE_ELEMENTS // max(1, prod(self.shape[-1:])))
        return (np.arange(start, min(start + step, self.num_rows)) for start in range(0, self.num_rows, step))

    def _finite(self, values: Floats) -> Floats:
        if not np.isfinite(values).all():
            raise StartupError(f"{self.file}: {self.label} holds NaN or infinite values")
        return values


def concatenate(parts: Sequence[Tensor], label: str) -> Tensor:
    """Returns a matrix of all the rows of `parts`. It keeps their codes only if they have the same packing."""
    first, starts = parts[0], np.cumsum([0, *(part.num_rows for part in parts)])
    if odd := next((part for part in parts if part.shape[-1] != first.shape[-1]), None):
        raise StartupError(f"{odd.file}: {odd.label} has shape {odd.shape}, which does not go with {first.shape}")
    packing = first.packing if all(part.packing == first.packing for part in parts) else None

    def from_part(index: int, rows: Indices) -> Piece:
        return (parts[index].fetch if packing else parts[index].float_rows)(rows - starts[index])

    def fetch(rows: Indices) -> Piece:
        return _gather(rows, np.searchsorted(starts, rows, side="right") - 1, from_part)

    return Tensor(first.file, label, (int(starts[-1]), first.shape[-1]), fetch, packing)


def _gather(rows: Indices, owners: Indices, fetch: Callable[[int, Indices], Piece]) -> Piece:
    """Fetches each row from its owner, and returns them in the order asked for."""
    pieces = [fetch(owner, rows[owners == owner]) for owner in np.unique(owners).tolist()]
    places = np.argsort(np.argsort(owners, kind="stable"))
    return pieces[0] if len(pieces) == 1 else _combine(pieces, lambda arrays: np.concatenate(arrays)[places])


def _combine(pieces: Sequence[Any], function: Callable[[list[NDArray[Any]]], NDArray[Any]]) -> Piece:
    """Applies a function to pieces of floats, or in turn to the codes, scales and offsets of quantized ones."""
    if not isinstance(pieces[0], Codes):
        return function(list(pieces))
    return Codes(*(function([getattr(piece, name) for piece in pieces]) for name in ("codes", "scales", "offsets")))
