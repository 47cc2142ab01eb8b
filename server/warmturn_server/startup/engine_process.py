"""Starts the engine's process, has it load the model and open the tiers, and ends it with the server."""

import asyncio
import atexit
import ctypes
import logging
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn

from warmturn_server.engine.engine import Engine
from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import StartupError
from warmturn_server.generation.engine_link import EngineClient, EngineHost, orphans_through
from warmturn_server.sessions.store.interface import Store
from warmturn_server.sessions.store.opening import finish_opening
from warmturn_server.sessions.sweeper import orphaned_caches
from warmturn_server.startup.kv_budgets import TierOptions, open_bucket, open_tiers
from warmturn_server.startup.loading import EngineOptions, ModelLoader, ModelOptions, ServedModel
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

    model: ModelOptions
    engine: EngineOptions
    tiers: TierOptions


class EngineProcess(NamedTuple):
    """A child that waits to be told what to load."""

    pid: int
    sockets: Sockets


@contextmanager
def fork_engine() -> Iterator[EngineProcess]:
    """Call it before any thread has started. A fork needs no time or memory to import the server again."""
    sys.setswitchinterval(_GIL_SECONDS)
    (ours, theirs), parent = Sockets.pair(), os.getpid()
    if not (pid := os.fork()):
        ours.close()
        _run_child(theirs, parent)
    theirs.close()
    try:
        yield EngineProcess(pid, ours)
    finally:
        os.kill(pid, signal.SIGTERM)  # if it is still loading, it removes its half-written files
        ours.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        while not os.waitpid(pid, os.WNOHANG)[0]:
            time.sleep(0.005)
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)


@asynccontextmanager
async def start_engine(
    process: EngineProcess, setup: EngineSetup, store: Store
) -> AsyncIterator[tuple[ServedModel, EngineClient]]:
    """Has the process load the model, and yields both. The block must stop the engine."""
    channel = Channel(process.sockets, None)
    running, engine = asyncio.create_task(channel.run()), EngineClient(channel, partial(orphaned_caches, store))
    try:
        model = await channel.call(_Starter.load, setup)
        finish_opening(store)  # only now, so that older replicas serve on while the model loads, or if it cannot
        await channel.call(_Starter.start)
        await engine.start()
        yield model, engine
    except ChannelClosedError:
        raise StartupError(f"the engine's process has ended: {_cause_of_death(process.pid)}") from None
    finally:
        running.cancel()


class _Starter:
    """The channel's receiver until the engine runs."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def load(self, setup: EngineSetup) -> ServedModel:
        self._setup, self._bucket = setup, open_bucket(setup.tiers.shared_url) if setup.tiers.shared_url else None
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            self._loaded = ModelLoader(setup.model).load(setup.engine)
        except KeyboardInterrupt:  # unwinding has removed half-written files
            raise StartupError("the start was stopped") from None
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return self._loaded.served

    def start(self) -> None:
        served, runner, limits, draft_model, thread = self._loaded
        device, orphans = served.compiled.target.device, orphans_through(self._channel)
        tiers = open_tiers(self._setup.tiers, device, runner, self._bucket, orphans)
        engine = EngineThread(Engine(runner, limits, served.chat.num_token_ids, tiers, draft_model), thread)
        self._channel.receiver = EngineHost(self._channel, engine, served.chat)
        heap.calm_collector()


def _run_child(sockets: Sockets, parent: int) -> NoReturn:
    async def serve() -> None:
        channel = Channel(sockets, None)
        channel.receiver, trimming = _Starter(channel), asyncio.create_task(heap.keep_trimmed())
        await channel.run()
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
