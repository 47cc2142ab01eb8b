"""Counts the users of each block of the KV budget."""

from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is pinned while a running job needs it. Evicting idle caches frees all the others."""

    def __init__(self, num_blocks: int) -> None:
        # A stack, so that the same memory is used again before fresh pages are touched.
        self.free = list(reversed(range(num_blocks)))
        self.users = [0] * num_blocks
        self.pins = [0] * num_blocks
        self.num_unpinned = num_blocks

    def take(self) -> int:
        block = self.free.pop()
        self.users[block] = 1
        return block

    def share(self, blocks: Sequence[int]) -> list[int]:
        for block in blocks:
            self.users[block] += 1
        return list(blocks)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):
            self.users[block] -= 1
            if not self.users[block]:
                self.free.append(block)

    def pin(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.num_unpinned -= not self.pins[block]
            self.pins[block] += 1

    def unpin(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.pins[block] -= 1
            self.num_unpinned += not self.pins[block]

    def count_pinned(self, blocks: Iterable[int]) -> int:
        return sum(self.pins[block] > 0 for block in blocks)
