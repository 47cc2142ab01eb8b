"""All that decides a KV cache's content. Caches are compared and named only through this."""

import hashlib
from array import array
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
Images = tuple[tuple[Count, str], ...]  # where each one's placeholder tokens start, and the hash of its pixels


@dataclass(slots=True)
class Prompt:
    """Token ids, the adapter that reads them, and the images that some of them stand for."""

    token_ids: list[Count] = field(default_factory=list)
    adapter: str = ""
    images: Images = ()

    def prefix(self, length: int) -> "Prompt":
        """Returns a copy of its first tokens, with the images that start among them."""
        return Prompt(self.token_ids[:length], self.adapter, tuple(own for own in self.images if own[0] < length))

    def common_length(self, other: "Prompt") -> int:
        """Returns for how many leading tokens the two have the same cache."""
        if self.adapter != other.adapter:
            return 0
        if self.images == other.images:
            return common_length(self.token_ids, other.token_ids)
        different = (start for start, _ in {*self.images} ^ {*other.images})
        return min([common_length(self.token_ids, other.token_ids), *different])

    def part(self, start: int, stop: int) -> bytes:
        """Returns bytes that tell the tokens from `start` to `stop` from any others that follow the same prefix."""
        token_ids = array("i", self.token_ids[start:stop])
        images = [own for own in self.images if 0 <= own[0] - start < len(token_ids)]
        return repr((self.adapter, images)).encode() + token_ids.tobytes()

    def key(self, start: int, stop: int) -> Hashable:
        """Like `part`, but quicker, and only for this process."""
        return (
            self.part(start, stop)
            if self.images and any(start <= own[0] < stop for own in self.images)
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
