"""Divides a step's attention among a GPU's thread blocks. The result is input to kernels/attention.py.

`attention_places` has four numbers for each token: where its sequence's row of the block table starts, its position,
its first partial result, and into how many splits its cache is cut. `decode_work` and `prompt_work` have a row for each
split of each tile of tokens: the tile's first token, its number of tokens, and the split.
"""

import sys
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmturn_server.runtime.batch import Inputs

TILE_TOKENS = 128  # of a prompt
MAX_SPLITS = 64
# The caches are cut so that there are up to this many more splits than tiles, which is enough to fill a large GPU.
_DECODE_SPLITS, _PROMPT_SPLITS = 64, 16
NUM_PARTIALS = _DECODE_SPLITS + _PROMPT_SPLITS * TILE_TOKENS
_SHORTEST_SPLIT = 256
# Even an empty row of `prompt_work` costs time, so a CUDA graph has few. Further prompts attend token by token.
_PROMPTS_IN_A_GRAPH = 8


class Room(NamedTuple):
    """The fixed sizes of attention's work lists in one CUDA graph. Each row is the work of one thread block."""

    decode_rows: int
    prompt_rows: int
    prompt_tiles: int  # of `prompt_rows`, those for tiles of tokens. The rest are for further splits of their caches

    @classmethod
    def of(cls, num_tokens: int, has_prompts: bool, max_length: int) -> "Room":
        """Returns enough for any step of up to `num_tokens`."""
        splits = max(0, max_length // _SHORTEST_SPLIT - 1)
        tiles = has_prompts * (num_tokens // TILE_TOKENS + min(_PROMPTS_IN_A_GRAPH, num_tokens // 2))
        decode_rows = num_tokens + min(_DECODE_SPLITS, num_tokens * splits)
        return cls(decode_rows, tiles + min(_PROMPT_SPLITS, tiles * splits), tiles)


def plan(counts: Sequence[int], past: Sequence[int], table_width: int, most_tiles: int | None = None) -> Inputs:
    """Returns the inputs for sequences that have `past` tokens and get `counts` more.

    It works on lists, since numpy would hand the GIL to the event loop a dozen times in each step.
    """
    tiled, room = set[int](), sys.maxsize if most_tiles is None else most_tiles
    for count, index in sorted([(count, index) for index, count in enumerate(counts) if count > 1], reverse=True):
        if (room := room + -count // TILE_TOKENS) >= 0:
            tiled.add(index)
    tiles: list[tuple[int, int, int, bool]] = []  # each one's row of the table, position and size, and if of a prompt
    for index, (count, before) in enumerate(zip(counts, past, strict=True)):
        if count == 1:
            tiles.append((index * table_width, before, 1, False))
        else:
            size, end = TILE_TOKENS if index in tiled else 1, before + count
            tiles += [(index * table_width, at, min(size, end - at), size > 1) for at in range(before, end, size)]
    # Caches are cut into pieces of about one length, so those that are cut have no more than the spare splits together.
    shares = [
        max(_SHORTEST_SPLIT, -(-sum([at + size for _, at, size, own in tiles if own == is_prompt]) // spare))
        for is_prompt, spare in enumerate((_DECODE_SPLITS, _PROMPT_SPLITS))
    ]
    places, work, num_partials = array("i"), (array("i"), array("i")), 0
    for table_row, position, size, is_prompt in tiles:
        splits = min((position + size) // shares[is_prompt], MAX_SPLITS) or 1
        for split in range(splits):
            work[is_prompt].extend((len(places) // 4, size, split, 0))
        for own in range(position, position + size):
            places.extend((table_row, own, num_partials, splits))
            num_partials += splits if splits > 1 else 0
    by_token, decoding, prompts = (np.frombuffer(own, np.int32).reshape(-1, 4) for own in (places, *work))
    return {"attention_places": by_token, "decode_work": decoding, "prompt_work": prompts[::-1]}  # longest tiles first
