"""Calls functions in another process of the same program, from one event loop to the other."""

import asyncio
import inspect
import itertools
import pickle
import socket
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import IntEnum, auto
from struct import Struct
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, overload

import numpy as np

from warmturn_server.errors import RequestError, StartupError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_HEAD = Struct("<BQII")  # a message's kind and call, the size of its pickle, and the number of its large buffers
_LARGE_BYTES = 64 << 10


class ChannelClosedError(Exception):
    """The other process has gone."""


class _Kind(IntEnum):
    TELL = auto()
    CALL = auto()
    CANCEL = auto()
    RETURN = auto()
    RAISE = auto()


class Sockets(NamedTuple):
    """One end of a channel. Large arrays have a socket of their own, so that no token waits behind a cache."""

    messages: socket.socket
    buffers: socket.socket

    @classmethod
    def pair(cls) -> tuple["Sockets", "Sockets"]:
        """Returns both ends."""
        messages, buffers = socket.socketpair(), socket.socketpair()
        return cls(messages[0], buffers[0]), cls(messages[1], buffers[1])

    def close(self) -> None:
        """Closes this process's copies."""
        for own in self:
            own.close()


class Channel:
    """Runs methods of the other end's `receiver`. They start in the order in which they were sent.

    Arguments and results are pickled. A call with large arrays starts once those have arrived.
    """

    def __init__(self, sockets: Sockets, receiver: object) -> None:
        self.receiver = receiver
        self._sockets, self._loop = sockets, asyncio.get_running_loop()
        self._call_ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}  # our calls
        self._running: dict[int, asyncio.Task[None]] = {}  # theirs
        self._unsent: list[bytes] = []
        self._has_unsent = asyncio.Event()
        self._buffer_writer, self._buffer_reader = (ThreadPoolExecutor(1, "channel") for _ in range(2))
        self._is_closed = False

    def tell(
        self, method: Callable[Concatenate[Any, Arguments], None], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        """Has a plain method run, and does not wait for it."""
        self._send(_Kind.TELL, 0, (method, args, kwargs))

    @overload
    async def call(
        self,
        method: Callable[Concatenate[Any, Arguments], Awaitable[Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result: ...
    @overload
    async def call(
        self, method: Callable[Concatenate[Any, Arguments], Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result: ...
    async def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Returns a method's result, or raises its error. If this is cancelled, so is the method."""
        if self._is_closed:
            raise ChannelClosedError
        self._send(_Kind.CALL, call_id := next(self._call_ids), (method, args, kwargs))
        result = self._waiting[call_id] = self._loop.create_future()
        try:
            return await result
        except asyncio.CancelledError:
            self._send(_Kind.CANCEL, call_id)
            raise
        finally:
            del self._waiting[call_id], result  # an error's traceback would keep the result, which keeps the error

    async def run(self) -> None:
        """Sends and receives until the other end closes, or until cancelled."""
        reader, writer = await asyncio.open_connection(sock=self._sockets.messages)
        writing = asyncio.create_task(self._keep_writing(writer))
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    kind, call_id, size, num_buffers = _HEAD.unpack(await reader.readexactly(_HEAD.size))
                    data = await reader.readexactly(size + 8 * num_buffers)
                    await self._receive(kind, call_id, data, memoryview(data)[size:].cast("Q"))
        finally:
            self._is_closed = True
            for task in (writing, *self._running.values()):
                task.cancel()
            for result in self._waiting.values():
                _settle(result, _Kind.RAISE, ChannelClosedError())
            with suppress(OSError):
                self._sockets.buffers.shutdown(socket.SHUT_RDWR)  # which wakes both threads
            writer.close()

    def _send(self, kind: _Kind, call_id: int, value: object = None) -> None:
        large: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= _LARGE_BYTES and kind is not _Kind.TELL:
                large.append(view)
                return False
            return True

        if self._is_closed:
            return
        data = pickle.dumps(value, 5, buffer_callback=is_small)
        self._unsent += _HEAD.pack(kind, call_id, len(data), len(large)), data
        for view in large:
            self._unsent.append(np.uint64(view.nbytes).tobytes())
            self._buffer_writer.submit(self._sockets.buffers.sendall, view)
        self._has_unsent.set()

    async def _keep_writing(self, writer: asyncio.StreamWriter) -> None:
        """Writes all the messages of one turn of the event loop at once."""
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            writer.write(b"".join(self._unsent))
            self._unsent.clear()

    async def _receive(self, kind: int, call_id: int, data: bytes, sizes: Sequence[int]) -> None:
        buffers = self._loop.run_in_executor(self._buffer_reader, self._read_buffers, sizes) if sizes else None
        if kind == _Kind.TELL:
            method, args, kwargs = pickle.loads(data)
            method(self.receiver, *args, **kwargs)
        elif kind == _Kind.CALL:
            self._running[call_id] = task = asyncio.create_task(self._answer(call_id, data, buffers))
            task.add_done_callback(lambda _: self._running.pop(call_id))
            await asyncio.sleep(0)
        elif kind == _Kind.CANCEL:
            if running := self._running.get(call_id):
                running.cancel()
                await asyncio.sleep(0)  # it withdraws its request before the next message can touch that cache
        elif buffers:
            buffers.add_done_callback(lambda read: self._take_result(kind, call_id, data, read.result()))
        else:
            self._take_result(kind, call_id, data, ())

    def _take_result(self, kind: int, call_id: int, data: bytes, buffers: Sequence[Any] | None) -> None:
        if (result := self._waiting.get(call_id)) and buffers is not None:
            _settle(result, kind, pickle.loads(data, buffers=buffers))

    async def _answer(self, call_id: int, data: bytes, buffers: asyncio.Future[list[Any] | None] | None) -> None:
        try:
            method, args, kwargs = pickle.loads(data, buffers=await asyncio.shield(buffers) if buffers else ())
            result = method(self.receiver, *args, **kwargs)
            self._send(_Kind.RETURN, call_id, await result if inspect.isawaitable(result) else result)
        except (RequestError, StartupError) as error:
            self._send(_Kind.RAISE, call_id, error)
        except Exception:  # not every exception can be pickled, and none keeps its traceback
            self._send(_Kind.RAISE, call_id, RuntimeError(traceback.format_exc()))

    def _read_buffers(self, sizes: Sequence[int]) -> list[Any] | None:
        """Returns None if the other end has closed."""
        buffers = [np.empty(size, np.uint8) for size in sizes]
        for buffer in buffers:
            rest = buffer.data
            while rest:
                if not (count := self._sockets.buffers.recv_into(rest, 0, socket.MSG_WAITALL)):
                    return None
                rest = rest[count:]
        return buffers


def _settle(result: asyncio.Future[Any], kind: int, value: Any) -> None:
    if not result.done():
        (result.set_exception if kind == _Kind.RAISE else result.set_result)(value)
