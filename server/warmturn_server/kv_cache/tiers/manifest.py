"""How the tiers hold a snapshot: as pieces that are named by their content, and a manifest that lists them.

A chunk's name is a hash of the one before and of its own tokens, and the first starts from the cache's scope. So caches
with the same prefix have the same pieces, and a longer cache has all but the last of its shorter self's.
"""

import zlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Annotated

import msgspec
import numpy as np

from warmturn_server.kv_cache.snapshot import (
    CorruptSnapshotError,
    ForeignSnapshotError,
    Snapshot,
    SnapshotFormat,
    chunk_size,
)
from warmturn_server.runtime.batch import Bytes
from warmturn_server.runtime.prompt import Count, Prompt, digest

_NAME = b"warmturn-cache "
_FIRST_LINE = _NAME + b"3\n"  # the format's version
_CHECKSUM_SIZE = 4
_Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]  # it becomes a file's name


@dataclass(frozen=True, slots=True)
class Piece:
    """One chunk's KV blocks, or else the window blocks or recurrent states that begin in that chunk."""

    name: _Digest
    index: Count
    size: Annotated[int, msgspec.Meta(ge=0)]  # in bytes
    state_keys: tuple[Count, ...] = ()

    def parts_in(self, snapshot: Snapshot) -> list[Bytes] | None:
        """Returns its arrays, if the snapshot has them all."""
        held, keys = (snapshot.states, self.state_keys) if self.state_keys else (snapshot.chunks, (self.index,))
        return [held[key] for key in keys] if all(key in held for key in keys) else None

    def add_to(self, snapshot: Snapshot, parts: Sequence[Bytes]) -> None:
        """Puts its arrays into a snapshot."""
        if self.state_keys:
            snapshot.states.update(zip(self.state_keys, parts, strict=True))
        else:
            snapshot.chunks[self.index] = parts[0]

    def encode(self, parts: Sequence[Bytes]) -> list[bytes | memoryview]:
        """Returns its bytes without copying them, and a checksum that also covers its name."""
        views: list[bytes | memoryview] = [part.reshape(-1).data for part in parts]
        return [*views, _checksum([self.name.encode(), *views])]

    def decode(self, data: memoryview, block_bytes: int) -> list[Bytes]:
        """Verifies its bytes, and returns arrays that are views of them."""
        if data[self.size :] != _checksum([self.name.encode(), data[: self.size]]):
            raise CorruptSnapshotError
        flat = np.frombuffer(data[: self.size], np.uint8)
        return list(flat.reshape(len(self.state_keys), -1)) if self.state_keys else [flat.reshape(-1, block_bytes)]


@dataclass(frozen=True)
class Manifest:
    """One saved cache. Its pieces are in the order of their chunks."""

    signature: str
    scope: _Digest
    prompt: Prompt
    pieces: list[Piece]

    @classmethod
    def of(cls, saved_as: SnapshotFormat, scope: str, prompt: Prompt, state_keys: Iterable[int]) -> "Manifest":
        """Names the pieces of a cache."""
        size, pieces = chunk_size(saved_as.block_size), []
        keys_by_chunk = {index: tuple(keys) for index, keys in groupby(sorted(state_keys), lambda at: (at - 1) // size)}
        for index, name in enumerate(prompt.chunk_names(scope, size)):
            num_blocks = -(-min(size, len(prompt.token_ids) - index * size) // saved_as.block_size)
            pieces.append(Piece(name, index, num_blocks * saved_as.block_bytes))
            if keys := keys_by_chunk.get(index):
                pieces.append(
                    Piece(digest(f"{name}{keys}".encode()), index, len(keys) * saved_as.group.row_bytes, keys)
                )
        return cls(saved_as.signature, scope, prompt, pieces)

    @classmethod
    def decode(cls, data: bytes) -> "Manifest":
        """Verifies and parses a manifest, which may be of another model."""
        if not data.startswith(_FIRST_LINE):
            raise (
                ForeignSnapshotError
                if data.startswith(_NAME) and len(data) > len(_FIRST_LINE)
                else CorruptSnapshotError
            )
        if _checksum([body := data[:-_CHECKSUM_SIZE]]) != data[-_CHECKSUM_SIZE:]:
            raise CorruptSnapshotError
        try:
            return msgspec.json.decode(body[len(_FIRST_LINE) :], type=cls)
        except (ValueError, RecursionError) as error:
            raise CorruptSnapshotError from error

    def encode(self) -> bytes:
        """Returns a first line, JSON, and a CRC-32."""
        body = _FIRST_LINE + msgspec.json.encode(self)
        return body + _checksum([body])

    def check_suits(self, saved_as: SnapshotFormat) -> None:
        """Raises unless this server would have written the same."""
        if self.signature != saved_as.signature:
            raise ForeignSnapshotError
        state_keys = {key for piece in self.pieces for key in piece.state_keys}
        if self != Manifest.of(saved_as, self.scope, self.prompt, state_keys) or (
            state_keys and not saved_as.group.row_bytes
        ):
            raise CorruptSnapshotError

    @property
    def size(self) -> int:
        """The bytes of all its pieces."""
        return sum(piece.size for piece in self.pieces)

    def needed_for(self, wanted: Prompt, start: int, size: int) -> list[Piece]:
        """Returns the chunks of `size` that a cache of `start` tokens lacks of `wanted`, and the states up to there."""
        positions = range(start, self.prompt.common_length(wanted))
        return [
            piece
            for piece in (self.pieces if positions else ())
            if piece.index * size < positions.stop and (piece.state_keys or piece.index >= positions.start // size)
        ]

    def without(self, names: set[str]) -> "Manifest":
        """Returns a copy that lacks some pieces of windows or states."""
        return replace(self, pieces=[piece for piece in self.pieces if piece.name not in names])


def scope_of(saved_as: SnapshotFormat, namespace: Hashable, key: Hashable) -> str:
    """Returns what keeps chunks apart: those of other models, of other tenants, and of caches that share with none."""
    return digest(repr((saved_as.signature, namespace, str(key) if namespace is None else "")).encode())


def _checksum(parts: Iterable[bytes | memoryview]) -> bytes:
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return value.to_bytes(_CHECKSUM_SIZE)
