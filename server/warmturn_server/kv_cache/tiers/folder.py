"""A folder of caches: a file for each cache's manifest and for each piece, within a budget."""

import itertools
import logging
import os
import shutil
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from warmturn_server.kv_cache.snapshot import (
    CorruptSnapshotError,
    ForeignSnapshotError,
    Snapshot,
    SnapshotFormat,
    chunk_size,
)
from warmturn_server.kv_cache.tiers.manifest import Manifest, Piece
from warmturn_server.kv_cache.tiers.piece_index import PieceIndex
from warmturn_server.runtime.batch import Bytes
from warmturn_server.runtime.prompt import Prompt

log = logging.getLogger(__name__)

_MANIFEST, _PIECE = ".kv", ".chunk"
_LARGEST_MANIFEST = 16 << 20  # a file of the older format may take gigabytes
_MOST_HEADER_BYTES = 64  # of a piece's file
_READS_AT_ONCE = 8  # the system reads ahead within a file, but not into the next
# Caches are disposable, and the transcripts on the same disk are not.
_MOST_LEFT_FREE = 1 << 30


class CacheFolder:
    """Keeps snapshots as files, and evicts the least recently used. Only one thread may change it.

    Servers that share `root` each take a numbered folder in it.
    """

    def __init__(self, root: Path, budget: int, snapshot_format: SnapshotFormat) -> None:
        self.budget = budget
        self._format = snapshot_format
        self._readers = ThreadPoolExecutor(_READS_AT_ONCE, "cache-read")
        self._is_failing = False
        self.num_evictions = self.num_failures = 0
        self.path, self._lock = _claim(root)
        self._swept: dict[Path, int] = {}  # unclaimed folders, with their modification times after the last sweep
        self.index = _index_and_tidy(self.path)
        self._make_room(0)

    def __contains__(self, key: Hashable) -> bool:
        return key in self.index.keys

    def read(self, key: str, wanted: Prompt, start: int) -> Snapshot:
        """Reads and verifies a cache's chunks, from token `start` to the end of its common prefix with `wanted`."""
        (manifest := _read_manifest(self.path, key)).check_suits(self._format)
        snapshot, pieces = (
            Snapshot(manifest.prompt),
            manifest.needed_for(wanted, start, chunk_size(self._format.block_size)),
        )
        # Allocated here, since glibc keeps what each reader has freed for that thread alone.
        buffers = [np.empty(piece.size + _MOST_HEADER_BYTES, np.uint8) for piece in pieces]
        reads = [self._readers.submit(self._read_piece, *pair) for pair in zip(pieces, buffers, strict=True)]
        for piece, parts in zip(pieces, reads, strict=True):
            try:
                piece.add_to(snapshot, parts.result())
            except (CorruptSnapshotError, OSError):
                for holder in self.index.holders_of(piece.name):  # or else no later write would replace the piece
                    self.remove(holder)
                raise
        self.mark_used([key])
        return snapshot

    def write(self, key: str, manifest: Manifest, snapshot: Snapshot) -> None:
        """Saves a cache, or logs why it cannot. It needs no fsync, since the checksums catch a damaged file."""
        present = self.index.hold_present(token := object(), (piece.name for piece in manifest.pieces))
        new = {piece: piece.parts_in(snapshot) for piece in manifest.pieces if piece.name not in present}
        files = {piece.name + _PIECE: piece.encode(parts) for piece, parts in new.items() if parts}
        sizes = {piece.name: sum(map(len, files.get(piece.name + _PIECE, ()))) for piece in manifest.pieces}
        files[key + _MANIFEST] = [encoded := manifest.encode()]  # last, so that it names no piece that is not there
        try:
            self.remove(key)
            is_whole = all(new.values())  # unless a piece that it counted on was found damaged meanwhile
            if not is_whole or manifest.size + len(encoded) > self.budget:
                return
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if not self._make_room(sum(sizes.values()) + len(encoded)):
                raise OSError("the disk is nearly full")
            for name, parts in files.items():
                with (partial := self.path / "next.partial").open("wb") as file:
                    file.writelines(parts)
                partial.replace(self.path / name)
            self.index.add(key, sizes, len(encoded))
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.warning("cannot save caches in %s, so they will be computed again: %s", self.path, error)
            self._is_failing = True
            self.num_failures += 1
            _unlink(self.path, [*files, "next.partial"])
        finally:
            self.remove(token)

    def remove(self, holder: Hashable) -> None:
        """Deletes a cache, or ends a hold on pieces. The pieces that no other holds go too."""
        own = [f"{holder}{_MANIFEST}"] * (holder in self)
        _unlink(self.path, [*own, *(name + _PIECE for name in self.index.remove(holder))])

    def mark_used(self, keys: Iterable[str]) -> None:
        """Marks caches as used, the last most recently. The files' times carry the order over a restart."""
        now = time.time_ns()
        for number, key in enumerate(key for key in keys if key in self):
            self.index.keys.move_to_end(key)
            with suppress(OSError):
                os.utime(self.path / (key + _MANIFEST), ns=(now + 1000 * number,) * 2)

    def sweep_unclaimed(self, gone: Callable[[list[str]], list[str]], *, has_removals: bool) -> None:
        """Deletes the caches that are `gone` from the folders of servers that have stopped. Any one thread may call it.

        Without `has_removals`, it skips the folders that have not changed since it last looked.
        """
        try:
            folders = list(self.path.parent.glob("[0-9]*/"))
        except OSError:  # as when the process is out of descriptors
            self._swept.clear()  # so that the next sweep makes up for this one
            return
        for path in folders:
            with suppress(OSError, Timeout):  # a running server sweeps its own
                is_swept = self._swept.pop(path, None) == path.stat().st_mtime_ns
                if path == self.path or not path.name.isdigit():
                    continue
                if has_removals or not is_swept:
                    with FileLock(path.with_suffix(".lock"), blocking=False):
                        keys = gone([file.stem for file in path.glob(f"*{_MANIFEST}")])
                        _unlink(path, (key + _MANIFEST for key in keys))
                        if keys or not is_swept:
                            _index_and_tidy(path)
                self._swept[path] = path.stat().st_mtime_ns

    def close(self) -> None:
        """Lets another server take the folder."""
        self._readers.shutdown()
        self._lock.release()

    def _read_piece(self, piece: Piece, buffer: Bytes) -> list[Bytes]:
        with (self.path / (piece.name + _PIECE)).open("rb") as file:
            return piece.decode(buffer.data[: file.readinto(buffer.data)], self._format.block_bytes)

    def _make_room(self, size: int) -> bool:
        def fits() -> bool:
            disk = shutil.disk_usage(self.path)
            return self.index.size + size <= self.budget and disk.free - size >= min(_MOST_LEFT_FREE, disk.total // 10)

        while self.index.keys and not fits():
            self.remove(next(iter(self.index.keys)))
            self.num_evictions += 1
        return fits()


def _index_and_tidy(folder: Path) -> PieceIndex:
    """Indexes a folder's caches, and deletes unfinished files and the pieces that no manifest names."""
    index, sizes = PieceIndex(), {path.stem: path.stat().st_size for path in folder.glob(f"*{_PIECE}")}
    files = [(path.stat(), path.stem) for path in folder.glob(f"*{_MANIFEST}")]
    for status, key in sorted(files, key=lambda file: file[0].st_mtime_ns):
        names = []
        with suppress(CorruptSnapshotError, ForeignSnapshotError, OSError):  # its reader will be told
            names = [piece.name for piece in _read_manifest(folder, key).pieces]
        index.add(key, {name: sizes[name] for name in names if name in sizes}, status.st_size)
    _unlink(folder, [path.name for path in folder.glob("*.partial")])
    _unlink(folder, (name + _PIECE for name in sizes if not index.holders_of(name)))
    return index


def _read_manifest(folder: Path, key: str) -> Manifest:
    with (folder / (key + _MANIFEST)).open("rb") as file:
        return Manifest.decode(file.read(min(os.fstat(file.fileno()).st_size, _LARGEST_MANIFEST)))


def _unlink(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        try:
            (folder / name).unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot remove a cache file: %s", error)


def _claim(root: Path) -> tuple[Path, FileLock]:
    for number in itertools.count():
        (path := root / str(number)).mkdir(0o700, parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock"), thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            break
    return path, lock
