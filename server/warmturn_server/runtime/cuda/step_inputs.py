"""A step's inputs in the form that a GPU's graph takes, and the shapes for which CUDA graphs are captured."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmturn_server.runtime import image_inputs
from warmturn_server.runtime.adapters import TOKENS_INPUT
from warmturn_server.runtime.batch import Inputs, ScheduledTokens
from warmturn_server.runtime.cuda import attention_plan
from warmturn_server.runtime.cuda.attention_plan import Room
from warmturn_server.runtime.ort_model import OrtModel

# Beyond this many prompt tokens, a step takes the device far longer than launching it takes the host.
_MOST_PROMPT_TOKENS = 512
_FEWEST_WITH_PROMPTS = 8
_SHORTEST_LENGTH = 512


class GraphShape(NamedTuple):
    """The steps that one CUDA graph serves."""

    num_tokens: int
    has_prompts: bool  # or drafts: a sequence may have several tokens
    length: int = 0  # of the longest sequence, for ONNX Runtime's attention. Ours reads lengths on the device

    @property
    def bounds(self) -> list[int]:
        """The most new tokens of a sequence, and an upper and a lower bound on the longest length."""
        return [1, self.length, 1 if self.length == _SHORTEST_LENGTH else self.length // 2 + 1]


class StepInputs:
    """Translates and pads inputs.

    Our kernels skip padding, so a graph of theirs serves any step of its size. With ONNX Runtime's attention or
    recurrent operators, only steps that decode have graphs, and the runner pads those by repeating a sequence.
    """

    def __init__(self, ort_model: OrtModel, max_batch: int, max_sampled_rows: int, max_length: int) -> None:
        self._names, self._max_batch, self._max_rows = ort_model.input_shapes.keys(), max_batch, max_sampled_rows
        self._max_length = max_length
        self.has_own_attention = "attention_places" in self._names
        self.skips_padding = self.has_own_attention and "conv_saved_rows" not in self._names
        most = max_batch + _MOST_PROMPT_TOKENS if self.skips_padding else 0
        self._sizes = {False: _sizes(1, max_batch), True: _sizes(_FEWEST_WITH_PROMPTS, most)}
        longest = max(_SHORTEST_LENGTH, 1 << (max_length - 1).bit_length())
        self._lengths = [1 << bits for bits in range(_SHORTEST_LENGTH.bit_length() - 1, longest.bit_length())]
        widest_table = longest // ort_model.model.target.block_size
        num_ranks = ort_model.adapters.num_ranks if ort_model.adapters else 0
        self.most_graph_bytes = 4096 + 8 * num_ranks + 1024 * (max_batch + most) + 8 * max_batch * widest_table
        self.most_graph_bytes += 4 * ort_model.input_shapes.get("image_embeddings", [1, 0])[1]

    @property
    def graph_shapes(self) -> list[GraphShape]:
        """The shapes to capture, largest first, so that the others fit in the memory that those took."""
        lengths = [0] if self.has_own_attention else self._lengths
        shapes = (GraphShape(size, kind, n) for kind, sizes in self._sizes.items() for size in sizes for n in lengths)
        return sorted(shapes, reverse=True)

    def shape_for(self, batch: Sequence[ScheduledTokens]) -> GraphShape | None:
        """Returns the smallest shape that serves a batch, if any does."""
        num_tokens = sum([len(scheduled.token_ids) for scheduled in batch])
        sizes = self._sizes[has_prompts := num_tokens > len(batch)]
        if (index := bisect_left(sizes, num_tokens)) == len(sizes) or len(batch) > self._max_batch:
            return None
        if has_prompts and sum([scheduled.num_rows for scheduled in batch]) > self._max_rows:
            return None
        if any(scheduled.image_rows for scheduled in batch):
            return None
        if self.has_own_attention:
            return GraphShape(sizes[index], has_prompts)
        longest = max([scheduled.cache.length for scheduled in batch]) + 1
        return GraphShape(sizes[index], has_prompts, self._lengths[bisect_left(self._lengths, longest)])

    def translate(self, given: Inputs, shape: GraphShape | None) -> Inputs:
        """Returns the graph's inputs, from those that any paged graph takes. With a `shape`, they are padded to it."""
        inputs, room = dict(given), shape and Room.of(shape.num_tokens, shape.has_prompts, self._max_length)
        if "conv_sources" in self._names:
            inputs |= _convolution_sources(given)
        if self.has_own_attention:
            counts, table = np.diff(given["cumulative_sequence_length"]).tolist(), given["block_table"]
            inputs |= attention_plan.plan(
                counts, given["past_seqlens"].tolist(), table.shape[1], room and room.prompt_tiles
            )
            # It comes last, so that its size, which the kernels are not told, moves no other input.
            inputs["block_tables"] = np.stack([table, given.get("window_block_table", table)], axis=2)
        inputs = {name: array for name, array in inputs.items() if name in self._names}
        if shape and room:
            for name, (size, fill) in self._padding(shape, room).items():
                if name in inputs:
                    inputs[name] = _padded(inputs[name], size, fill)
        return inputs

    def _padding(self, shape: GraphShape, room: Room) -> dict[str, tuple[int, int | None]]:
        """Returns the rows that each input has in a CUDA graph, and the value of the rest. None repeats the first."""
        num_tokens = shape.num_tokens
        padding: dict[str, tuple[int, int | None]] = dict.fromkeys(("kept_rows", "kept_places"), (num_tokens, None))
        padding |= {"decode_work": (room.decode_rows, 0), "prompt_work": (room.prompt_rows, 0)}
        padding["logit_rows"] = min(num_tokens, self._max_rows), 0
        if not self.skips_padding:
            return padding
        # The tokens left over are one more sequence, which starts from the state of zeros and saves none.
        num_sequences = min(num_tokens, self._max_batch + 1)
        padding |= {"conv_read_slots": (num_sequences, 0), "state_starts": (num_sequences + 1, num_tokens)}
        padding |= dict.fromkeys(("input_ids", "position_ids", "conv_sources", "conv_saved_sources"), (num_tokens, 0))
        padding |= dict.fromkeys((TOKENS_INPUT, *image_inputs.PER_TOKEN), (num_tokens, 0))
        return padding | dict.fromkeys(("attention_places", "conv_write_slots", "state_write_slots"), (num_tokens, -1))


def _convolution_sources(given: Inputs) -> Inputs:
    """Returns the inputs of kernels/recurrent.py, which reads states where they lie instead of gathering them."""
    history = given["conv_saved_rows"].shape[1]
    in_pool = given["conv_read_slots"][:, np.newaxis] * history + np.arange(history)
    sources = np.concatenate([-1 - in_pool.ravel(), np.arange(len(given["input_ids"]))])
    lags = np.stack([given[f"conv_lag_rows.{lag}"] for lag in range(1, history + 1)], axis=1)
    return {"conv_sources": sources[lags], "conv_saved_sources": sources[given["conv_saved_rows"]]}


def _padded(array: NDArray[Any], num_rows: int, fill: int | None) -> NDArray[Any]:
    """Joins bytes, since numpy would hand over the GIL."""
    assert len(array) <= num_rows
    if fill is None:
        row = array[:1].tobytes()
    else:
        row = fill.to_bytes(array.itemsize, sys.byteorder, signed=True) * prod(array.shape[1:])
    rest = row * (num_rows - len(array))
    return np.frombuffer(bytearray(array.data) + rest, array.dtype).reshape(num_rows, *array.shape[1:])


def _sizes(fewest: int, most: int) -> list[int]:
    """Returns powers of two up to 16, then multiples of 16, of 32 beyond 64 and of 64 beyond 512, and `most` itself."""
    ladder = 1, 2, 4, 8, *range(16, 64, 16), *range(64, 512, 32), *range(512, most, 64)
    return [*(size for size in ladder if fewest <= size < most), *[most] * (most > 0)]
