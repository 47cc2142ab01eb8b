"""Keeps the adapters that requests name in an engine's memory, and evicts the least recently used."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import Reason, RequestError, StartupError, quoted
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.models.compiler.fingerprint import file_digest
from warmturn_server.models.formats.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from warmturn_server.runtime.adapters import AdapterPool, AdapterWeights
from warmturn_server.runtime.prompt import digest
from warmturn_server.text.config import TextConfig

log = logging.getLogger(__name__)

_WAIT_SECONDS = 30  # for room, which a stream that nobody reads could keep for ever


class AdapterFiles(NamedTuple):
    """An adapter's name, and the folder that PEFT wrote."""

    name: str
    folder: Path


@dataclass
class _Resident:
    key: str  # the hash of its files, which names its caches on every replica
    rank: int
    num_users: int = 0


class AdapterLoader:
    """An adapter whose files have changed is a new one. Requests that are running finish on the old."""

    def __init__(self, engine: EngineThread, pool: AdapterPool, model: ChatModel, data_dir: Path) -> None:
        self._engine, self._pool, self._model, self._data_dir = engine, pool, model, data_dir
        self._residents: OrderedDict[str, _Resident] = OrderedDict()  # by key, least recently used first
        self._known: dict[Path, tuple[object, str | StartupError]] = {}  # each folder's state, and its key or fault
        self._loading, self._released = asyncio.Lock(), asyncio.Event()
        self._is_full = False  # so newcomers queue, or the adapters in memory would never all be idle

    @asynccontextmanager
    async def using(self, files: AdapterFiles) -> AsyncIterator[str]:
        """Keeps an adapter in memory while the block runs, and yields its key."""
        try:
            if self._is_full or not (resident := self._find(files.folder)):
                async with asyncio.timeout(_WAIT_SECONDS) as deadline, self._loading:
                    resident = self._find(files.folder) or await self._load(files, deadline)
        except StartupError as error:
            message = f"the adapter {quoted(files.name)} cannot be used: {error}".replace(f"{files.folder}/", "")
            raise RequestError(Reason.ADAPTER_UNUSABLE, message, model=files.name) from None
        except TimeoutError:
            message = "other adapters are in use, and fill the room for them (--adapter-ranks): retry shortly"
            raise RequestError(Reason.QUEUE_FULL, message, maximum=self._pool.num_ranks) from None
        resident.num_users += 1
        try:
            yield resident.key
        finally:
            resident.num_users -= 1
            self._residents.move_to_end(resident.key)
            self._released.set()

    def _find(self, folder: Path) -> _Resident | None:
        state, outcome = self._known.get(folder, (None, ""))
        if state != _state_of(folder):
            return None
        if isinstance(outcome, StartupError):
            raise StartupError(str(outcome))
        return self._residents.get(outcome)

    async def _load(self, files: AdapterFiles, deadline: asyncio.Timeout) -> _Resident:
        state, due = _state_of(files.folder), deadline.when()
        deadline.reschedule(None)  # a large file may take long to read
        try:
            key, weights = await asyncio.to_thread(self._read, files.folder)
            if _state_of(files.folder) != state:
                raise StartupError("its files changed while they were read: retry")
        except StartupError as error:
            log.warning("the adapter %s cannot be used: %s", files.name, error)
            self._known[files.folder] = state, error
            raise
        self._known[files.folder] = state, key
        deadline.reschedule(due)
        if key not in self._residents:
            await self._make_room(weights.rank)
            # The engine takes its messages in order, so the adapter is there before any request for it.
            self._engine.call(lambda: self._pool.add(key, weights))
            self._residents[key] = _Resident(key, weights.rank)
        return self._residents[key]

    async def _make_room(self, rank: int) -> None:
        try:
            while sum(own.rank for own in self._residents.values()) + rank > self._pool.num_ranks:
                if idle := next((own.key for own in self._residents.values() if not own.num_users), None):
                    self._engine.call(partial(self._pool.remove, self._residents.pop(idle).key))
                    continue
                self._is_full = True
                self._released.clear()
                await self._released.wait()
        finally:
            self._is_full = False

    def _read(self, folder: Path) -> tuple[str, AdapterWeights]:
        deltas = Adapter(folder).low_rank_deltas()
        template = TextConfig.read(folder).chat_template
        if template and template.strip() != (self._model.template_source or "").strip():
            raise StartupError("it has another chat template than the model: serve the model with that --chat-template")
        try:
            hashes = [file_digest(folder / name, self._data_dir) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
        except OSError as error:
            raise StartupError(f"cannot read it: {error.strerror}") from error
        return digest("".join(hashes).encode()), self._pool.prepare(deltas)


def _state_of(folder: Path) -> object:
    """Returns what changes whenever one of a folder's files does."""
    try:
        files = [(path.name, path.stat()) for path in folder.iterdir() if path.exists()]
    except OSError as error:
        raise StartupError(f"cannot read it: {error.strerror}") from error
    return sorted((name, own.st_ino, own.st_size, own.st_ctime_ns) for name, own in files)
