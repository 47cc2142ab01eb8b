"""Holds LoRA adapters beside a model's weights, so that each row of a batch can have its own.

A *site* is a matmul that adapters may change. Our CPU kernel adds a row's delta as it multiplies, from that adapter's
own memory. At any other site all adapters lie side by side in two pools, and a mask keeps each row's own ranks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.compiler.nodes import Matrix
from warmturn_server.models.formats.lora import LowRank
from warmturn_server.models.formats.tensors import Floats
from warmturn_server.runtime.batch import Bytes, Inputs, ScheduledTokens
from warmturn_server.runtime.memory import CacheMemory

# For each token, the address of its adapter's packed sites or else a number, and the same for each rank of the pools.
TOKENS_INPUT, OWNERS_INPUT = "adapter_of_tokens", "adapter_of_ranks"
_HALF, _LINE = 16, 64  # as in runtime/cpu/kernels/matmul.h, which describes the packed form


@dataclass
class Sites:
    """The sites of one graph, which its backend lists."""

    num_ranks: int  # of all the adapters that are in memory at once
    packed: list[Sequence[Matrix]] = field(default_factory=list)  # a linear's matrix, or its gate and its value
    pooled: list[Matrix] = field(default_factory=list)


class AdapterWeights(NamedTuple):
    """An adapter in the form that a graph's sites take."""

    rank: int
    packed: Bytes
    pooled: list[tuple[NDArray[Any], NDArray[Any]]]  # for each site, its rows of the two pools


class AdapterPool:
    """The adapters that a model can run now, by the hashes of their files. Only the engine's thread changes it."""

    def __init__(self, sites: Sites, memory: CacheMemory, float_type: FloatType) -> None:
        self._sites, self._memory, self._dtype = sites, memory, float_type.dtype
        self.num_ranks = sites.num_ranks
        self._owners = np.full(sites.num_ranks, -1, np.int64)
        self._packed: dict[str, Bytes] = {}
        self._pools = [
            [memory.zeros([sites.num_ranks * len(own.parts), size], float_type) for size in (own.width, own.columns)]
            for own in sites.pooled
        ]

    def prepare(self, deltas: Mapping[str, LowRank]) -> AdapterWeights:
        """Checks that an adapter fits the model, and lays it out. Any thread may call it."""
        matrices = [*self._sites.pooled, *(matrix for site in self._sites.packed for matrix in site)]
        shapes = {part.module: (part.module_rows, matrix.width) for matrix in matrices for part in matrix.parts}
        for module, delta in deltas.items():
            if module not in shapes:
                raise StartupError(f"it changes {module}, which the model lacks, or which only a merged adapter can")
            if (shape := (len(delta.up), delta.down.shape[1])) != shapes[module]:
                raise StartupError(f"its {module} has the shape {shape}, and the model's has {shapes[module]}")
        if (rank := max(len(delta.down) for delta in deltas.values())) > self.num_ranks:
            raise StartupError(f"its rank is {rank}, and --adapter-ranks is {self.num_ranks}")
        packed = [_pack(site, deltas) for site in self._sites.packed]
        sizes, table_bytes = np.array([len(own) for own in packed], np.int64), _LINE * (1 + len(packed) // 8)
        table = np.where(sizes, table_bytes + sizes.cumsum() - sizes, 0).tobytes().ljust(table_bytes, b"\0")
        pooled = [self._by_rank(matrix, deltas, rank) for matrix in self._sites.pooled]
        return AdapterWeights(rank, np.frombuffer(b"".join([table, *packed]), np.uint8), pooled)

    def add(self, key: str, weights: AdapterWeights) -> None:
        """Puts an adapter into ranks that are free. There must be enough."""
        free = np.flatnonzero(self._owners < 0)[: weights.rank].tolist()
        for _, run in groupby(enumerate(free), lambda pair: pair[1] - pair[0]):
            (first, place), *rest = run
            for pools, parts in zip(self._pools, weights.pooled, strict=True):
                for pool, rows in zip(pools, parts, strict=True):
                    data = rows[first : first + 1 + len(rest)].reshape(-1).view(np.uint8)
                    self._memory.write(pool, place * rows[0].nbytes, data)
        self._packed[key], self._owners[free] = weights.packed, weights.packed.ctypes.data

    def remove(self, key: str) -> None:
        """Frees an adapter that no request is using."""
        self._owners[self._owners == self._packed.pop(key).ctypes.data] = -1

    def bind(self, binding: ort.IOBinding) -> None:
        """Binds the pools."""
        for site, pools in enumerate(self._pools):
            for name, pool in zip(pool_names(site), pools, strict=True):
                self._memory.bind(binding, pool, name)

    def inputs(self, batch: Sequence[ScheduledTokens]) -> Inputs:
        """Returns the inputs that say whose each token is."""
        keys = [scheduled.cache.prompt.adapter for scheduled in batch]
        addresses = np.array([self._packed[key].ctypes.data if key else 0 for key in keys], np.int64)
        tokens = {TOKENS_INPUT: addresses.repeat([len(scheduled.token_ids) for scheduled in batch])}
        return tokens | ({OWNERS_INPUT: self._owners} if self._pools else {})

    def _by_rank(self, matrix: Matrix, deltas: Mapping[str, LowRank], rank: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns a site's two matrices as [rank, parts, width] and [rank, parts, columns]."""
        down, up = (np.zeros((rank, len(matrix.parts), size), np.float32) for size in (matrix.width, matrix.columns))
        for index, (columns, delta) in _changes(matrix, deltas).items():
            # At unit length no rank can overflow, which a mask of zeros would pass to other adapters' rows as NaN.
            lengths = np.linalg.norm(delta.down, axis=1, keepdims=True).clip(min=1e-20)
            down[: len(lengths), index], up[: len(lengths), index, columns] = delta.down / lengths, delta.up.T * lengths
        with np.errstate(over="ignore"):
            down, up = down.astype(self._dtype), up.astype(self._dtype)
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise StartupError(f"its change of {matrix.parts[0].module} is beyond the range of {self._dtype}")
        return down, up


def pool_names(site: int) -> tuple[str, str]:
    """Returns the names of a site's two inputs."""
    return f"adapter_down.{site}", f"adapter_up.{site}"


def _changes(matrix: Matrix, deltas: Mapping[str, LowRank]) -> dict[int, tuple[slice, LowRank]]:
    """Returns, for each part of a matrix that an adapter changes, its columns and their delta."""
    changes, start = {}, 0
    for index, part in enumerate(matrix.parts):
        rows = np.concatenate([np.arange(first, first + count) for first, count in part.runs])
        if delta := deltas.get(part.module):
            changes[index] = (
                slice(start, start + len(rows)),
                LowRank(delta.down, delta.up[rows] * np.float32(part.scale)),
            )
        start += len(rows)
    return changes


def _pack(site: Sequence[Matrix], deltas: Mapping[str, LowRank]) -> bytes:
    """Returns one site as matmul.h has it, or nothing if the adapter leaves it alone."""
    changes = [(side, *change) for side, matrix in enumerate(site) for change in _changes(matrix, deltas).values()]
    if not changes:
        return b""
    down = np.concatenate([delta.down for _, _, delta in changes])
    down = np.pad(down, ((0, -len(down) % _HALF), (0, 0)))
    num_columns = site[0].columns + -site[0].columns % (2 * _HALF // len(site))
    up, first = np.zeros((len(site), num_columns, len(down)), np.float32), 0
    for side, columns, delta in changes:
        up[side, columns, first : (first := first + len(delta.down))] = delta.up
    # In a gated strip, the halves of the two matrices alternate.
    halves = up.reshape(len(site), -1, _HALF, len(down)).transpose(1, 0, 3, 2).reshape(-1, len(down), _HALF)
    is_used = np.asarray(halves.any(axis=2))
    starts = is_used.argmax(axis=1)
    span = max(1, int(((len(down) - is_used[:, ::-1].argmax(axis=1) - starts) * is_used.any(axis=1)).max()))
    starts = np.minimum(starts, len(down) - span)
    down_steps, up_steps = _steps(down, 1), _steps(halves, (0, 2))
    kept = np.take_along_axis(halves / up_steps, (starts[:, None] + np.arange(span))[..., None], axis=1)
    groups = (down / down_steps).reshape(-1, _HALF, down.shape[1]).transpose(0, 2, 1)
    head = np.array([len(down), span, *starts], np.int32), down_steps.ravel() * up_steps.ravel()
    data = b"".join(own.tobytes() for own in (*head, groups.round().astype(np.int8), kept.round().astype(np.int8)))
    return data + bytes(-len(data) % _LINE)


def _steps(values: Floats, axes: int | tuple[int, ...]) -> Floats:
    """Returns each rank's scale in int8. A step's time goes with the bytes of all its rows' adapters."""
    steps: Floats = np.abs(values).max(axis=axes, keepdims=True).clip(min=1e-16) / np.float32(127)
    return steps
