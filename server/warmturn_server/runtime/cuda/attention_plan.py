"""Divides a step's attention among a GPU's thread blocks. The result is input to kernels/attention.py.

`attention_places` has four numbers for each token: where its sequence's row of the block table starts, its position,
its first partial result, and into how many splits its cache is cut. `decode_work` and `prompt_work` have a row for each
split of each tile of tokens: the tile's first token, its number of tokens, and the split.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmturn_server.runtime.batch import Inputs

Numbers = NDArray[np.integer]

TILE_TOKENS = 128  # of a prompt
MAX_SPLITS = 64
# The caches are cut so that there are up to this many more splits than tiles, which is enough to fill a large GPU.
_DECODE_SPLITS, _PROMPT_SPLITS = 64, 16
NUM_PARTIALS = _DECODE_SPLITS + _PROMPT_SPLITS * TILE_TOKENS
_SHORTEST_SPLIT = 256
# Even an empty row of `prompt_work` costs time, so a CUDA graph has few. Further prompts attend token by token.
_PROMPTS_IN_A_GRAPH = 8


class Room(NamedTuple):
    """The rows of `decode_work` and `prompt_work` in a CUDA graph, and how many of those may be whole prompt tiles."""

    decode_rows: int
    prompt_rows: int
    prompt_tiles: int

    @classmethod
    def of(cls, num_tokens: int, has_prompts: bool, max_length: int) -> "Room":
        """Returns enough for any step of up to `num_tokens`."""
        splits = max(0, max_length // _SHORTEST_SPLIT - 1)
        tiles = has_prompts * (num_tokens // TILE_TOKENS + min(_PROMPTS_IN_A_GRAPH, num_tokens // 2))
        decode_rows = num_tokens + min(_DECODE_SPLITS, num_tokens * splits)
        return cls(decode_rows, tiles + min(_PROMPT_SPLITS, tiles * splits), tiles)


def plan(counts: Numbers, past: Numbers, table_width: int, most_tiles: int | None = None) -> Inputs:
    """Returns the inputs for sequences that have `past` tokens and get `counts` more."""
    sequences = np.repeat(np.arange(len(counts)), counts)
    offsets = np.arange(len(sequences)) - (counts.cumsum() - counts)[sequences]
    positions, splits = past[sequences] + offsets, np.ones(len(sequences), np.int64)
    is_tiled = counts > 1
    if most_tiles is not None and is_tiled.any():
        longest_first = np.argsort(-counts, kind="stable")
        is_tiled[longest_first[(-(-counts[longest_first] // TILE_TOKENS)).cumsum() > most_tiles]] = False
    in_tile = is_tiled[sequences]

    singles = np.flatnonzero(~in_tile)
    splits[singles] = _num_splits(positions[singles] + 1, _DECODE_SPLITS)
    firsts = np.flatnonzero(in_tile & (offsets % TILE_TOKENS == 0))
    sizes = np.minimum(counts[sequences[firsts]] - offsets[firsts], TILE_TOKENS)
    splits[in_tile] = np.repeat(_num_splits(positions[firsts] + sizes, _PROMPT_SPLITS), sizes)

    partials = splits * (splits > 1)
    places = sequences * table_width, positions, partials.cumsum() - partials, splits
    return {
        "attention_places": np.stack(places, axis=1, dtype=np.int32),
        "decode_work": _work(singles, np.ones_like(singles), splits[singles]),
        "prompt_work": _work(firsts, sizes, splits[firsts])[::-1],  # a prompt's longest tiles start first
    }


def _num_splits(lengths: Numbers, spare: int) -> Numbers:
    """Cuts caches into pieces of about one length. Those that are cut have at most `spare` pieces together."""
    return np.minimum(np.maximum(lengths // max(_SHORTEST_SPLIT, -(-int(lengths.sum()) // spare)), 1), MAX_SPLITS)


def _work(firsts: Numbers, sizes: Numbers, splits: Numbers) -> NDArray[np.int32]:
    tiles = np.repeat(np.arange(len(firsts)), splits)
    work = np.zeros((len(tiles), 4), np.int32)
    work[:, 0], work[:, 1] = firsts[tiles], sizes[tiles]
    work[:, 2] = np.arange(len(tiles)) - (splits.cumsum() - splits)[tiles]
    return work
