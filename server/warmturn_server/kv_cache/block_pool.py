"""Allocates the blocks of the device's KV budget, with a reference count for each."""

from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is pinned while a running request needs it. Evicting idle caches frees all the others."""

    def __init__(self, num_blocks: int) -> None:
        # A stack, so that the same memory is used again before fresh pages are touched.
        self.free_blocks = list(reversed(range(num_blocks)))
        self.ref_counts = [0] * num_blocks
        self.pin_counts = [0] * num_blocks
        self.num_unpinned = num_blocks

    def allocate(self) -> int:
        """Returns a free block, with one reference."""
        block = self.free_blocks.pop()
        self.ref_counts[block] = 1
        return block

    def share(self, blocks: Sequence[int]) -> list[int]:
        """Adds a reference to each block, and returns a copy of the list."""
        for block in blocks:
            self.ref_counts[block] += 1
        return list(blocks)

    def free(self, blocks: Sequence[int]) -> None:
        """Drops a reference to each block. A block with none left can be allocated again."""
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if not self.ref_counts[block]:
                self.free_blocks.append(block)

    def pin(self, blocks: Iterable[int]) -> None:
        """Marks blocks as needed by one more running request."""
        for block in blocks:
            self.num_unpinned -= not self.pin_counts[block]
            self.pin_counts[block] += 1

    def unpin(self, blocks: Iterable[int]) -> None:
        """Undoes `pin`."""
        for block in blocks:
            self.pin_counts[block] -= 1
            self.num_unpinned += not self.pin_counts[block]

    def count_pinned(self, blocks: Iterable[int]) -> int:
        """Returns how many of `blocks` are pinned."""
        return sum(self.pin_counts[block] > 0 for block in blocks)
