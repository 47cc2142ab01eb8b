"""The inputs with which a decoder takes images: their embeddings, and their tokens' positions and reach."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmturn_server.models.image_format import ImageFormat
from warmturn_server.runtime.batch import Inputs, ScheduledTokens
from warmturn_server.runtime.prompt import overlapping

# Those with a row for each token.
PER_TOKEN = "embedding_rows", "rotary_positions", "last_visible"


def image_inputs(
    batch: Sequence[ScheduledTokens], input_ids: NDArray[Any], shapes: Mapping[str, Any], images: ImageFormat | None
) -> Inputs:
    """Returns those of the inputs that a graph has, and overwrites the `input_ids` of images' tokens."""
    inputs: Inputs = {}
    if images:
        inputs = _embeddings(batch, shapes["image_embeddings"][1])
        if any(scheduled.image_rows for scheduled in batch):
            input_ids[inputs["embedding_rows"] < 0] = images.pad_token_id
    if "rotary_positions" in shapes:
        inputs["rotary_positions"] = np.array([own for item in batch for own in _rotary_positions(item)], np.int64)
    if "last_visible" in shapes:
        inputs["last_visible"] = np.array([own for item in batch for own in _last_visible(item)], np.int32)
    return inputs


def _embeddings(batch: Sequence[ScheduledTokens], width: int) -> Inputs:
    parts = [rows for scheduled in batch for _, rows in scheduled.image_rows]
    sources, num_left = list[int](), sum(map(len, parts))
    for scheduled in batch:
        sources += range(first := len(sources), first + len(scheduled.token_ids))
        for offset, rows in scheduled.image_rows:
            sources[first + offset : first + offset + len(rows)] = range(-num_left, len(rows) - num_left)
            num_left -= len(rows)
    embeddings = np.concatenate(parts) if parts else np.zeros((1, width), np.float32)  # not every kernel takes none
    return {"image_embeddings": embeddings, "embedding_rows": np.array(sources, np.int64)}


def _rotary_positions(scheduled: ScheduledTokens) -> Iterator[tuple[int, int, int]]:
    """Yields each token's time, row and column. An image takes only as many positions as its longer side has tokens."""
    position, stop, shift = scheduled.positions.start, scheduled.positions.stop, 0
    for span in overlapping(scheduled.cache.prompt.images, 0, stop):
        if span.stop > position:
            yield from ((at - shift,) * 3 for at in range(position, span.start))
            first, inside = (
                span.start - shift,
                range(max(0, position - span.start), min(span.length, stop - span.start)),
            )
            yield from ((first, first + at // span.columns, first + at % span.columns) for at in inside)
            position = span.stop
        shift += span.length - max(span.columns, span.length // span.columns)
    yield from ((at - shift,) * 3 for at in range(position, stop))


def _last_visible(scheduled: ScheduledTokens) -> list[int]:
    positions, first = list(scheduled.positions), scheduled.cache.length
    for offset, rows in scheduled.image_rows:
        positions[offset : offset + len(rows)] = [first + offset + len(rows) - 1] * len(rows)
    return positions
