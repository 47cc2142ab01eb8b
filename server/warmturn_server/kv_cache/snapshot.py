"""A snapshot is a cache copied off its device. This also has its binary format in exports."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np

from warmturn_server.runtime.batch import MAX_CHECKPOINTS, Bytes, SequenceCache
from warmturn_server.runtime.layer_group import LayerGroup
from warmturn_server.runtime.prompt import Images, Prompt
from warmturn_server.runtime.runner import Runner

_NAME = b"warmturn-cache "
_FIRST_LINE = _NAME + b"1\n"  # the format's version
_NUMBER_SIZE = 4
# Each turn writes its last chunk again, and a shared prefix ends in one that is not shared. Smaller means more files.
_CHUNK_TOKENS = 64


def chunk_size(block_size: int) -> int:
    """Returns the tokens in a chunk, which is the unit that tiers store and share. It is whole blocks."""
    return max(1, _CHUNK_TOKENS // block_size) * block_size


class CorruptSnapshotError(Exception):
    """The bytes are cut short or damaged."""


class ForeignSnapshotError(Exception):
    """The snapshot is of other weights, another layout or float type, or another format version."""


@dataclass(eq=False)
class Snapshot:
    """One sequence's tokens, KV blocks, and window blocks or recurrent states, in host memory.

    It may lack the chunks that its destination already has.
    """

    prompt: Prompt
    chunks: dict[int, Bytes] = field(default_factory=dict)  # by index. Each has a row for each block, with all layers
    states: dict[int, Bytes] = field(default_factory=dict)  # the rows of the runner's `group`, by key

    @property
    def token_ids(self) -> list[int]:
        """Its tokens."""
        return self.prompt.token_ids

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return sum(rows.size for rows in (*self.chunks.values(), *self.states.values()))

    def read_from(self, runner: Runner, cache: SequenceCache, blocks: range) -> None:
        """Fills in these blocks from a cache that starts with the snapshot's tokens."""
        size, length = runner.block_size, len(self.token_ids)
        for index, positions, rows in _by_chunk(size, blocks.start * size, min(blocks.stop * size, length)):
            if index not in self.chunks:
                num_tokens = min(chunk_size(size), length - index * chunk_size(size))
                self.chunks[index] = np.empty((-(-num_tokens // size), runner.saved_block_bytes), np.uint8)
            self.states |= runner.read(cache, positions, self.chunks[index][rows])

    def write_to(self, runner: Runner, cache: SequenceCache, end: int) -> None:
        """Extends a cache that holds a prefix of this snapshot to `end` tokens. It must own the blocks for them."""
        size = runner.block_size
        for index, positions, rows in _by_chunk(size, len(cache.token_ids) // size * size, end):
            runner.write(cache, positions, self.chunks[index][rows], self.states)
            cache.token_ids += self.token_ids[len(cache.token_ids) : positions.stop]


def _by_chunk(block_size: int, start: int, end: int) -> Iterator[tuple[int, range, slice]]:
    """Splits positions, from a block's start on. Yields each chunk's index, its positions, and their rows in it."""
    size = chunk_size(block_size)
    for index in range(start // size, -(-end // size)):
        first, stop = max(start - index * size, 0), min(end - index * size, size)
        yield (
            index,
            range(index * size + first, index * size + stop),
            slice(first // block_size, -(-stop // block_size)),
        )


@dataclass(frozen=True)
class _Header:
    signature: str
    token_ids: list[int]
    state_positions: list[int]
    adapter: str = ""
    images: Images = ()


@dataclass(frozen=True)
class SnapshotFormat:
    """Encodes snapshots: a first line, the header's size, a JSON header, blocks, states, and a CRC-32."""

    signature: str  # equal only where snapshots mean the same
    block_size: int
    block_bytes: int
    are_finite: Callable[[Bytes], bool]  # of saved blocks
    group: LayerGroup = field(default_factory=LayerGroup)  # whose rows the states are

    @classmethod
    def of(cls, runner: Runner) -> "SnapshotFormat":
        """Returns the format of a runner's snapshots."""
        return cls(runner.signature, runner.block_size, runner.saved_block_bytes, runner.are_finite, runner.group)

    def largest_size(self, num_tokens: int) -> int:
        """Returns a bound on the encoded size."""
        spacing = self.group.tokens_per_saved_row
        num_states = 2 * MAX_CHECKPOINTS + (num_tokens // spacing if spacing else 0)
        return 4096 + 16 * num_tokens + self._data_size(num_tokens, num_states)

    def encode(self, snapshot: Snapshot) -> Iterator[bytes | memoryview]:
        """Yields the snapshot's bytes in pieces, without copying its blocks."""
        prompt, keys = snapshot.prompt, list(snapshot.states)
        header = msgspec.json.encode(_Header(self.signature, prompt.token_ids, keys, prompt.adapter, prompt.images))
        chunks = (snapshot.chunks[index] for index in range(len(snapshot.chunks)))
        start, checksum = _FIRST_LINE + len(header).to_bytes(_NUMBER_SIZE) + header, 0
        for piece in (
            memoryview(start),
            *(rows.reshape(-1).data for rows in (*chunks, *snapshot.states.values())),
        ):
            checksum = zlib.crc32(piece, checksum)
            yield piece
        yield checksum.to_bytes(_NUMBER_SIZE)

    def decode(self, data: memoryview) -> Snapshot:
        """Verifies and parses a snapshot. The result is a view of `data`."""
        if data[: len(_FIRST_LINE)] != _FIRST_LINE:
            is_other_version = data[: len(_NAME)] == _NAME and len(data) > len(_FIRST_LINE)
            raise ForeignSnapshotError if is_other_version else CorruptSnapshotError
        body, checksum = data[:-_NUMBER_SIZE], int.from_bytes(data[-_NUMBER_SIZE:])
        if zlib.crc32(body) != checksum:
            raise CorruptSnapshotError
        start = len(_FIRST_LINE) + _NUMBER_SIZE
        end = start + int.from_bytes(body[len(_FIRST_LINE) : start])
        try:
            header = msgspec.json.decode(body[start:end], type=_Header)
        except (ValueError, RecursionError) as error:
            raise CorruptSnapshotError from error
        if header.signature != self.signature:
            raise ForeignSnapshotError
        num_tokens, positions = len(header.token_ids), header.state_positions
        if len(body) - end != self._data_size(num_tokens, len(positions)) or not num_tokens:
            raise CorruptSnapshotError
        blocks, states = np.split(np.frombuffer(body[end:], np.uint8), [self._data_size(num_tokens, 0)])
        by_position = dict(zip(positions, states.reshape(len(positions), self.group.row_bytes), strict=True))
        rows, step = blocks.reshape(-1, self.block_bytes), chunk_size(self.block_size) // self.block_size
        prompt = Prompt(header.token_ids, header.adapter, header.images)
        return Snapshot(prompt, dict(enumerate(np.split(rows, range(step, len(rows), step)))), by_position)

    def is_whole(self, snapshot: Snapshot) -> bool:
        """Returns whether the model can go on from the snapshot's end."""
        length = len(snapshot.token_ids)
        return self.group.resumable(snapshot.states, length) == length

    def is_finite(self, snapshot: Snapshot) -> bool:
        """Returns whether the snapshot is free of NaN and infinity, which attention would spread."""
        pools = self.group.pools
        has_finite_states = not pools or all(pools.are_finite(row[np.newaxis]) for row in snapshot.states.values())
        return has_finite_states and all(map(self.are_finite, snapshot.chunks.values()))

    def _data_size(self, num_tokens: int, num_states: int) -> int:
        return -(-num_tokens // self.block_size) * self.block_bytes + num_states * self.group.row_bytes
