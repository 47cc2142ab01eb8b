"""All that decides a KV cache's content. Caches are compared and named only through this."""

import hashlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Annotated, NamedTuple

from msgspec import Meta

Count = Annotated[int, Meta(ge=0, lt=1 << 31)]


class ImageSpan(NamedTuple):
    """The placeholder tokens of one tile of an image."""

    start: Count
    length: Count
    columns: Count  # of the tile, in tokens
    digest: str  # of the image's file
    tile: Count = 0

    @property
    def stop(self) -> int:
        """The position after its last token."""
        return self.start + self.length


Images = tuple[ImageSpan, ...]  # in order


def overlapping(images: Images, start: int, stop: int) -> Images:
    """Returns the spans that have tokens from `start` up to `stop`."""
    return images[bisect_right(images, start, key=attrgetter("stop")) : bisect_left(images, (stop,))]


@dataclass(slots=True)
class Prompt:
    """Token ids, the adapter that reads them, and the images that some of them stand for."""

    token_ids: list[Count] = field(default_factory=list)
    adapter: str = ""
    images: Images = ()

    def prefix(self, length: int) -> "Prompt":
        """Returns a copy of its first tokens, with the images that start among them."""
        return Prompt(self.token_ids[:length], self.adapter, overlapping(self.images, 0, length))

    def common_length(self, other: "Prompt") -> int:
        """Returns for how many leading tokens the two have the same cache."""
        if self.adapter != other.adapter:
            return 0
        if self.images == other.images:
            return common_length(self.token_ids, other.token_ids)
        different = (span.start for span in {*self.images} ^ {*other.images})
        return min([common_length(self.token_ids, other.token_ids), *different])

    def part(self, start: int, stop: int) -> bytes:
        """Returns bytes that tell the tokens from `start` to `stop` from any others that follow the same prefix."""
        token_ids = array("i", self.token_ids[start:stop])
        images = list(map(tuple, overlapping(self.images, start, start + len(token_ids))))
        return repr((self.adapter, images)).encode() + token_ids.tobytes()

    def key(self, start: int, stop: int) -> Hashable:
        """Like `part`, but quicker, and only for this process."""
        return (
            self.part(start, stop)
            if self.images and overlapping(self.images, start, stop)
            else (self.adapter, *self.token_ids[start:stop])
        )

    def chunk_names(self, scope: str, size: int) -> Iterator[str]:
        """Yields a name for each chunk of `size` tokens, which hashes all before it. The last may be shorter."""
        name = scope
        for start in range(0, len(self.token_ids), size):
            yield (name := digest(name.encode() + self.part(start, start + size)))


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the length of two sequences' common prefix."""
    length, start = min(len(first), len(second)), 0
    for step in (256, 16):
        while start < length and first[start : start + step] == second[start : start + step]:
            start += step
    return next((index for index in range(start, length) if first[index] != second[index]), length)


def digest(data: bytes) -> str:
    """Returns a hash that can be a file's name."""
    return hashlib.sha256(data).hexdigest()[:32]
