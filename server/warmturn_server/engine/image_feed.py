"""Supplies a request with its images' embeddings, which are computed only for tokens that no cache has."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from warmturn_server.runtime.batch import Rows
from warmturn_server.runtime.prompt import Images, ImageSpan, overlapping

# The images within this many tokens are encoded together, and a request holds the embeddings of about as many.
_TOKENS_AHEAD = 4096


class ImageFeed:
    """Only the engine thread uses it."""

    def __init__(self, spans: Images, encode: Callable[[Images], Future[list[Rows]]]) -> None:
        self._spans, self._encode = spans, encode
        self._rows: dict[ImageSpan, Rows] = {}
        self._pending: tuple[Images, Future[list[Rows]]] | None = None
        self.wake: Callable[[], None] = lambda: None  # has `collect` called between steps

    def has_tokens_from(self, position: int) -> bool:
        """Returns whether any image reaches past a position. If none does, it needs no embeddings any more."""
        if is_past := position >= self._spans[-1].stop:
            self.close()
        return not is_past

    def num_ready(self, start: int, stop: int) -> int:
        """Returns how many tokens from `start` on can be computed now. If none, it has the next images encoded."""
        self._rows = {span: rows for span, rows in self._rows.items() if span.stop > start}
        missing = next((span for span in overlapping(self._spans, start, stop) if span not in self._rows), None)
        if missing and missing.start <= start and not self._pending:
            near = overlapping(self._spans, start, start + _TOKENS_AHEAD)
            self._pending = near, self._encode(near)
            self._pending[1].add_done_callback(lambda _: self.wake())
        return max(0, (missing.start if missing else stop) - start)

    def collect(self) -> None:
        """Takes the embeddings that have been computed, or raises why they could not be."""
        if self._pending and self._pending[1].done():
            (spans, result), self._pending = self._pending, None
            self._rows |= zip(spans, result.result(), strict=True)

    def rows(self, positions: range) -> Sequence[tuple[int, Rows]]:
        """Returns the embeddings among these positions, each run with its offset."""
        start, stop = positions.start, positions.stop
        return [
            (max(0, span.start - start), self._rows[span][max(0, start - span.start) : stop - span.start])
            for span in overlapping(self._spans, start, stop)
        ]

    def span_across(self, position: int) -> ImageSpan | None:
        """Returns the span that has tokens on both sides of a boundary."""
        return next((span for span in overlapping(self._spans, position, position + 1) if span.start < position), None)

    def close(self) -> None:
        """Stops any encoding, and frees the embeddings."""
        if self._pending:
            self._pending[1].cancel()
        self._rows, self._pending = {}, None
