"""Starts the engine's process, has it load the models and open the tiers, and ends it with the server."""

import asyncio
import atexit
import ctypes
import logging
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from warmturn_server.engine.device_turns import DeviceTurns
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import StartupError
from warmturn_server.generation.adapter_catalog import AdapterCatalog
from warmturn_server.generation.adapter_loader import AdapterLoader
from warmturn_server.generation.encoder_link import EncoderClient, EncoderHost
from warmturn_server.generation.engine_link import EngineClient, EngineHost, ModelClient, orphans_through
from warmturn_server.generation.served import ServedModel
from warmturn_server.sessions.store.interface import Store
from warmturn_server.sessions.store.opening import finish_opening
from warmturn_server.sessions.sweeper import orphaned_caches
from warmturn_server.startup.kv_budgets import TierOptions, open_bucket, open_tiers
from warmturn_server.startup.lineup import load_all, locate_adapters
from warmturn_server.startup.loading import EngineOptions, LoadedModel, ModelOptions
from warmturn_server.util import heap
from warmturn_server.util.channel import Channel, ChannelClosedError, Sockets

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_EXIT_SECONDS = 10
# A call takes the GIL about ten times, and by default would wait 5 ms each time for a busy thread.
_GIL_SECONDS = 0.001


@dataclass(frozen=True)
class EngineSetup:
    """The options of `serve` that the engine's process acts on."""

    models: Sequence[ModelOptions]
    engine: EngineOptions
    tiers: TierOptions
    adapters: Mapping[str, str]  # the source of each name
    adapter_dir: Path | None


class Started(NamedTuple):
    """The models that a process is running."""

    models: list[tuple[ServedModel, ModelClient]]
    adapters: AdapterCatalog
    tokens_by_tenant: Counter[str]  # that they have computed
    pid: int


class EngineProcess(NamedTuple):
    """A child that waits to be told what to load."""

    pid: int
    sockets: Sequence[Sockets]  # for each model


@contextmanager
def fork_engine(num_models: int) -> Iterator[EngineProcess]:
    """Call it before any thread has started. A fork needs no time or memory to import the server again."""
    sys.setswitchinterval(_GIL_SECONDS)
    (ours, theirs), parent = zip(*(Sockets.pair() for _ in range(num_models)), strict=True), os.getpid()
    if not (pid := os.fork()):
        _close(ours)
        _run_child(theirs, parent)
    _close(theirs)
    try:
        yield EngineProcess(pid, ours)
    finally:
        os.kill(pid, signal.SIGTERM)  # if it is still loading, it removes its half-written files
        _close(ours)
        deadline = time.monotonic() + _EXIT_SECONDS
        while not os.waitpid(pid, os.WNOHANG)[0]:
            time.sleep(0.005)
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)


@asynccontextmanager
async def start_engine(process: EngineProcess, setup: EngineSetup, store: Store) -> AsyncIterator[Started]:
    """Has the process load the models, and yields each with its client. The block must stop those."""
    channels, orphans = [Channel(own, None) for own in process.sockets], partial(orphaned_caches, store)
    running, tokens_by_tenant = [asyncio.create_task(channel.run()) for channel in channels], Counter[str]()
    try:
        models, adapters = await channels[0].call(_Starter.load, setup)
        clients = [
            EngineClient(channel, tokens_by_tenant, orphans, store.read_image)
            if model.chat
            else EncoderClient(channel, tokens_by_tenant)
            for model, channel in zip(models, channels, strict=True)
        ]
        finish_opening(store)  # only now, so that older replicas serve on while the model loads, or if it cannot
        await channels[0].call(_Starter.start)
        for client in clients:
            await client.start()
        yield Started(list(zip(models, clients, strict=True)), adapters, tokens_by_tenant, process.pid)
    except ChannelClosedError:
        raise StartupError(f"the engine's process has ended: {_cause_of_death(process.pid)}") from None
    finally:
        for task in running:
            task.cancel()


class _Starter:
    """The first channel's receiver until the models run."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels

    def load(self, setup: EngineSetup) -> tuple[list[ServedModel], AdapterCatalog]:
        self._tiers, self._data_dir, url = setup.tiers, setup.models[0].data_dir, setup.tiers.shared_url
        self._buckets = [open_bucket(url) if url else None for _ in setup.models]
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            adapters = locate_adapters(setup.adapters, setup.adapter_dir)
            self._loaded = load_all(setup.models, setup.engine)
        except KeyboardInterrupt:  # unwinding has removed half-written files
            raise StartupError("the start was stopped") from None
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if taken := [loaded.served.name for loaded in self._loaded if loaded.served.name in adapters.named]:
            raise StartupError(f"a model and an adapter are both called {taken[0]}")
        return [loaded.served for loaded in self._loaded], adapters

    def start(self) -> None:
        turns, count = DeviceTurns(), sum(isinstance(loaded, LoadedModel) for loaded in self._loaded)
        for loaded, channel, bucket in zip(self._loaded, self._channels, self._buckets, strict=True):
            if not isinstance(loaded, LoadedModel):
                channel.receiver = EncoderHost(channel, loaded.runner, turns)
                continue
            served, runner, limits, proposers, thread, vision = loaded
            assert served.chat is not None
            device = served.compiled.target.device
            tiers = open_tiers(self._tiers, device, runner, bucket, orphans_through(channel), count)
            engine = Engine(runner, limits, served.chat.num_token_ids, tiers, proposers)
            engine_thread = EngineThread(engine, thread, turns if len(self._loaded) > 1 else None)
            pool = runner.adapters
            adapters = AdapterLoader(engine_thread, pool, served.chat, self._data_dir) if pool else None
            channel.receiver = EngineHost(channel, engine_thread, served.chat, adapters, vision)
        heap.calm_collector()


def _close(ends: Sequence[Sockets]) -> None:
    for sockets in ends:
        sockets.close()


def _run_child(sockets: Sequence[Sockets], parent: int) -> NoReturn:
    async def serve() -> None:
        channels = [Channel(own, None) for own in sockets]
        channels[0].receiver, trimming = _Starter(channels), asyncio.create_task(heap.keep_trimmed())
        await asyncio.gather(*(channel.run() for channel in channels))
        trimming.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):  # terminals and systemd signal both, and the server drains first
        signal.signal(number, signal.SIG_IGN)
    with suppress(AttributeError):  # only Linux has it. A killed server must not leave a GPU's memory taken
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    status = 0
    try:
        if os.getppid() == parent:
            asyncio.run(serve())
    except Exception:
        log.exception("the engine's process failed")
        status = 1
    finally:  # as multiprocessing ends a fork, without unwinding the parent's stack
        atexit._run_exitfuncs()
        os._exit(status)


def _cause_of_death(pid: int) -> str:
    status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert status is not None
    if status.si_code == os.CLD_EXITED:
        return f"exit status {status.si_status}"
    return f"{signal.strsignal(status.si_status)}" + ", perhaps for lack of memory" * (
        status.si_status == signal.SIGKILL
    )
