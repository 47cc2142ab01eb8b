"""Temperature, top-p, min-p and the draw: in C where that was built (kernels/sampling.h), or else in numpy."""

import ctypes
import functools
import math

import numpy as np
from numpy.typing import NDArray

from warmturn_server.runtime import kernels
from warmturn_server.runtime.batch import Logits

Ids = NDArray[np.intp]

_NO_MEMORY = -1
_native_draw = functools.cache(kernels.sampler)


class NotFiniteError(FloatingPointError):
    def __init__(self) -> None:
        super().__init__("the model's logits are NaN or infinite; in fp16, try --precision bf16")


def likeliest(logits: Logits) -> int:
    top = int(logits.argmax())  # or else the first NaN
    if not math.isfinite(logits[top]):
        raise NotFiniteError
    return top


def draw(logits: Logits, sharpness: float, top_p: float, min_p: float, random: float) -> int:
    """`logits` are contiguous fp32. `sharpness` is 1 / temperature, and `random` is in [0, 1)."""
    if native := _native_draw():
        address = ctypes.addressof(ctypes.c_char.from_buffer(logits.data))
        if (index := native(address, logits.nbytes // 4, sharpness, top_p, min_p, random)) < 0:
            raise MemoryError if index == _NO_MEMORY else NotFiniteError
        return index
    ids, weights = candidates(logits, sharpness, top_p, min_p)
    cumulative = np.cumsum(weights, dtype=np.float64)
    return int(ids[cumulative.searchsorted(random * cumulative[-1], side="right")])


def candidates(logits: Logits, sharpness: float, top_p: float, min_p: float) -> tuple[Ids, Logits]:
    """The tokens that are left, with their weights relative to the likeliest."""
    weights = np.exp((logits - logits[likeliest(logits)]) * np.float32(sharpness))
    ids = _nucleus(weights, top_p) if top_p < 1 else np.arange(len(weights))
    ids = ids[weights[ids] >= min_p] if min_p else ids
    return ids, weights[ids]


def _nucleus(weights: Logits, top_p: float) -> Ids:
    """In id order, so that a near tie in rank does not change a seed's draw."""
    wanted = top_p * (total := float(weights.sum(dtype=np.float64)))
    # Tokens below this floor hold less than 1 - top_p together.
    likely = np.flatnonzero(weights >= min(1, (total - wanted) / len(weights)))
    ranked = np.sort(own := weights[likely])[::-1]
    count = min(int(np.cumsum(ranked, dtype=np.float64).searchsorted(wanted)) + 1, len(ranked))
    is_kept = own >= ranked[count - 1]
    if surplus := np.count_nonzero(is_kept) - count:
        is_kept[np.flatnonzero(own == ranked[count - 1])[-surplus:]] = False
    kept: Ids = likely[is_kept]
    return kept
