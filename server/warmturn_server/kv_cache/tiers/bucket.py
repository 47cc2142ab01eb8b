"""Sessions' caches in an object store that all replicas share. It has no locks or counters, only these objects:

    chunks/NAME.chunk       a piece
    refs/NAME/KEY           empty: the session's cache holds that piece
    sessions/KEY/STAMP      a manifest whose pieces are all written. Stamps sort by time
    sessions/KEY/STAMP.new  one whose pieces are being written

A writer's first object lists all that it will write, so any replica can delete it even if that writer dies. A piece
goes with its last ref. Two replicas that race may lose a piece, which costs a recompute.

In a folder, obstore writes an object as PATH#NUMBER and then renames it. Its listings hide such staging files.
"""

import asyncio
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, from_url

from warmturn_server.errors import StartupError
from warmturn_server.kv_cache.snapshot import CorruptSnapshotError, ForeignSnapshotError
from warmturn_server.kv_cache.tiers.manifest import Manifest, Piece
from warmturn_server.models.files import user_path
from warmturn_server.runtime.batch import Bytes

Item = TypeVar("Item")

FAILURES = BaseError, OSError  # which includes timeouts
_NEW = ".new"
_REQUESTS_AT_ONCE = 8  # for one cache
_ABANDONED_SECONDS = 120  # after which no writer is still at work on a manifest or a piece
STAGING_SECONDS = 5  # after which a staging file that has not been written to is a dead writer's
_WRITERS_OF_A_PIECE = 4  # at once. The staging files of any more are left to a survey
# The folder may hold other things, which a survey must not delete.
_OURS = re.compile(r"chunks/[0-9a-f]{32}\.chunk|refs/[0-9a-f]{32}/\w+|sessions/\w+/\d{20}-[0-9a-f]{8}(\.new)?")
_SCHEMES = ("s3", "gs", "az", "abfs", "abfss")


@dataclass
class Survey:
    """What a listing of the whole bucket found."""

    size: int = 0
    stamps: dict[str, str] = field(default_factory=dict)  # each session's latest
    piece_sizes: dict[str, int] = field(default_factory=dict)
    holders: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    staging: set[str] = field(default_factory=set)  # the paths of the objects that have recent staging files

    @property
    def keys(self) -> set[str]:
        """All sessions that have anything in the bucket."""
        staged = (path.split("/")[1] for path in self.staging if path.startswith("sessions/"))
        return {*self.stamps, *staged}.union(*self.holders.values())


class Bucket:
    """Its methods raise one of `FAILURES` if the store fails."""

    def __init__(self, url: str) -> None:
        """Takes credentials and the endpoint from the environment, as each cloud's own tools do."""
        scheme, _, path = url.strip().partition("://")
        self._folder: Path | None = None
        try:
            if scheme.lower() == "file" and path:
                (folder := user_path(path)).mkdir(0o770, parents=True, exist_ok=True)
                self._store: Any = LocalStore(folder, automatic_cleanup=True)
                self._folder = folder
            elif scheme.lower() in _SCHEMES and not (parts := urlsplit(url)).password and not parts.query:
                options: Any = {"allow_http": True, "timeout": timedelta(seconds=30)}
                retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=5)}
                # It deletes one object at a time anyway, and not every S3 server has the bulk call.
                config: Any = {"disable_bulk_delete": True} if scheme.lower() == "s3" else None
                url = f"{scheme.lower()}://{path}"
                self._store = from_url(url, config=config, client_options=options, retry_config=retries)
            else:
                raise StartupError(
                    "--kv-shared must be s3://BUCKET/PREFIX (or gs, az) or file:///FOLDER, with no password or query"
                )
        except (*FAILURES, ValueError) as error:
            raise StartupError(f"cannot use --kv-shared: {brief(error)}") from error

    async def stamps(self, key: str) -> list[str]:
        """Returns the stamps of a session's manifests, oldest first."""
        return sorted([path.rpartition("/")[2] for path, *_ in await self._list(f"sessions/{key}")])

    async def manifest(self, key: str, stamp: str) -> Manifest:
        """Reads and verifies a manifest."""
        return Manifest.decode(bytes(await self._get(f"sessions/{key}/{stamp}")))

    async def piece(self, piece: Piece, block_bytes: int) -> list[Bytes]:
        """Reads and verifies a piece."""
        return await asyncio.to_thread(piece.decode, await self._get(_path_of(piece.name)), block_bytes)

    async def write(
        self, key: str, manifest: Manifest, parts_of: Callable[[Piece], Awaitable[list[Bytes] | None]]
    ) -> int:
        """Makes a manifest its session's only one, and returns the bytes that it added.

        `parts_of` is asked only for the pieces that the bucket lacks. If it has lost a chunk, the old manifest stays.
        """
        known = await self._names(key, complete(await self.stamps(key))[-1:])
        stamp, lost, added = f"{time.time_ns():020}-{secrets.token_hex(4)}", set[Piece](), len(manifest.encode())

        async def write_piece(piece: Piece) -> None:
            nonlocal added
            await self._put(f"refs/{piece.name}/{key}", b"")
            with suppress(FileNotFoundError):
                await obstore.head_async(self._store, _path_of(piece.name))
                return
            if parts := await parts_of(piece):
                await self._put(_path_of(piece.name), await asyncio.to_thread(lambda: b"".join(piece.encode(parts))))
                added += piece.size
            else:
                lost.add(piece)

        await self._put(f"sessions/{key}/{stamp}{_NEW}", manifest.encode())
        await for_each(write_piece, (piece for piece in manifest.pieces if piece.name not in known))
        if all(piece.state_keys for piece in lost):
            await self._put(f"sessions/{key}/{stamp}", manifest.without({piece.name for piece in lost}).encode())
        await self._keep_latest(key, stamp + _NEW, {piece.name for piece in manifest.pieces})
        return added

    async def remove(self, key: str, damaged: Iterable[str] = (), held: Iterable[str] = ()) -> None:
        """Deletes a session's manifests, the pieces that no other holds, and `damaged` ones whoever holds them.

        `held` names pieces that it has refs to, in case no manifest lists them any more.
        """
        await for_each(self._delete, (_path_of(name) for name in damaged))
        await self._sweep_staging(f"sessions/{key}/*", seconds=0)
        stamps = await self.stamps(key)
        await self._drop(key, stamps, {*held, *await self._names(key, stamps)})

    async def survey(self) -> Survey:
        """Lists everything, and deletes what a damaged manifest, a race or a dead writer has left behind."""
        found, old = Survey(), time.time() - _ABANDONED_SECONDS
        for pattern in ("chunks/*", "refs/*/*", "sessions/*/*"):
            found.staging |= await self._sweep_staging(pattern, STAGING_SECONDS)
        # In the reverse of the order of writing, so that whatever is found has its ref and its manifest found too.
        chunks, refs, manifests = [await self._list(folder) for folder in ("chunks", "refs", "sessions")]
        for path, size, _ in manifests:
            key, _, stamp = path.removeprefix("sessions/").partition("/")
            found.stamps[key] = max(stamp, found.stamps.get(key, ""))
            found.size += size
        for path, _, changed_at in refs:
            name, _, key = path.removeprefix("refs/").partition("/")
            if key in found.stamps or changed_at > old:
                found.holders[name].add(key)
            else:
                await self._delete(path)
        for path, size, _ in chunks:
            if (name := path.removeprefix("chunks/").removesuffix(".chunk")) in found.holders or await self._list(
                f"refs/{name}"
            ):
                found.piece_sizes[name] = size
                found.size += size
            else:
                await self._delete(path)
        return found

    async def _keep_latest(self, key: str, own: str, own_names: set[str]) -> None:
        """Drops all manifests but the latest whole one, and those that other replicas are writing."""
        stamps = await self.stamps(key)
        kept = [stamp for stamp in stamps if stamp != own and is_being_written(stamp, _ABANDONED_SECONDS)]
        kept += complete(stamps)[-1:]
        dropped = [stamp for stamp in stamps if stamp not in kept]
        names = own_names | await self._names(key, (stamp for stamp in dropped if stamp != own))
        await self._drop(key, dropped, names - await self._names(key, kept))

    async def _drop(self, key: str, stamps: list[str], names: set[str]) -> None:
        async def release(name: str) -> None:
            await self._delete(f"refs/{name}/{key}")
            if not await self._list(f"refs/{name}", limit=1):
                await self._delete(_path_of(name))
                if self._folder:
                    await asyncio.to_thread(_unlink_staging, self._folder / _path_of(name))

        await for_each(release, names)
        await for_each(self._delete, (f"sessions/{key}/{stamp}" for stamp in stamps))  # last, for a crash in between

    async def _sweep_staging(self, pattern: str, seconds: float) -> set[str]:
        """Deletes the staging files that are at least `seconds` old, and returns the object paths of the others."""

        def sweep(folder: Path) -> set[str]:
            recent = set()
            for file in list(folder.glob(f"{pattern}#[0-9]*")):
                if _OURS.fullmatch(path := file.relative_to(folder).as_posix().rpartition("#")[0]):
                    with suppress(FileNotFoundError):
                        if seconds and time.time() - file.stat().st_mtime < seconds:
                            recent.add(path)
                        else:
                            file.unlink()
            return recent

        return await asyncio.to_thread(sweep, self._folder) if self._folder else set()

    async def _names(self, key: str, stamps: Iterable[str]) -> set[str]:
        names = set()
        for stamp in stamps:
            with suppress(FileNotFoundError, CorruptSnapshotError, ForeignSnapshotError):
                names |= {piece.name for piece in (await self.manifest(key, stamp)).pieces}
        return names

    async def _list(self, folder: str, limit: int = 0) -> list[tuple[str, int, float]]:
        """Returns the path, size and time of the objects in a folder."""
        found = []
        async for batch in obstore.list(self._store, folder, chunk_size=limit or 1000):
            ours = (item for item in batch if _OURS.fullmatch(item["path"]))
            found += [(item["path"], item["size"], item["last_modified"].timestamp()) for item in ours]
            if limit and found:
                break
        return found

    async def _get(self, path: str) -> memoryview:
        return memoryview(await (await obstore.get_async(self._store, path)).bytes_async())

    async def _put(self, path: str, data: bytes) -> None:
        await obstore.put_async(self._store, path, data, use_multipart=False)

    async def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            await obstore.delete_async(self._store, path)


def _path_of(piece_name: str) -> str:
    return f"chunks/{piece_name}.chunk"


def _unlink_staging(file: Path) -> None:
    """Deletes a piece's staging files without listing its folder, which is large."""
    for number in range(1, _WRITERS_OF_A_PIECE + 1):
        file.with_name(f"{file.name}#{number}").unlink(missing_ok=True)


def complete(stamps: Iterable[str]) -> list[str]:
    """Returns the stamps of the manifests whose pieces were all written."""
    return [stamp for stamp in stamps if not stamp.endswith(_NEW)]


def is_being_written(stamp: str, seconds: float) -> bool:
    """Returns whether a manifest is not complete, and was begun within `seconds`."""
    return stamp.endswith(_NEW) and stamp > f"{int((time.time() - seconds) * 1e9):020}"


async def for_each(work: Callable[[Item], Coroutine[None, None, None]], items: Iterable[Item]) -> None:
    """Works on a few items at a time, in order. The first failure cancels the rest."""
    remaining = iter(items)

    async def take_turns() -> None:
        for item in remaining:
            await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_REQUESTS_AT_ONCE):
                group.create_task(take_turns())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def brief(error: BaseException) -> str:
    """Returns an error's first line. obstore adds many more."""
    return str(error).partition("\n")[0][:300] or "it does not answer in time"
