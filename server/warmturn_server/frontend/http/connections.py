"""Accepts the HTTP port's connections, and bounds their number, their idle time and the work of reading from them."""

import asyncio
import logging
import math
import socket
import ssl
import time
from asyncio import sslproto
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto

import h11
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.h11_impl import H11Protocol

from warmturn_server.errors import Reason, RequestError
from warmturn_server.frontend.call_scope import clear_frames
from warmturn_server.util import descriptors
from warmturn_server.util.host_time import LOOP_SECONDS_PER_BYTE, host_time
from warmturn_server.util.workers import SMALL_BYTES

log = logging.getLogger(__name__)

BODY_SECONDS = 60
# Longer than clients and proxies keep an idle connection, so that none sends a request into one that is closing.
IDLE_SECONDS = 620
MAX_HEADER_BYTES = 32 << 10
_CONNECTIONS_PER_CALL = 8  # for each call that one tenant may have open
_MAX_ANONYMOUS = 1024
_EVICTIONS_PER_SECOND = 1000
_POLL_SECONDS = 0.02
_SWEEP_SECONDS = 1
_COMPLAINT_SECONDS = 60
# Headers and chunked bodies are parsed a line at a time, in Python, so they are read a little at a time.
_SMALL_READ_BYTES, _LARGE_READ_BYTES = 4 << 10, 256 << 10
_MANY_LINES, _SECONDS_PER_LINE = 64, 5e-6
_WRITE_BUFFER_BYTES = 64 << 10
_LONGEST_PAUSE = 500  # as a multiple of a read's work, so that a body of 4 MiB still arrives within its time

# asyncio fills a buffer of this size for each TLS connection, before its handshake. Its default is 256 KiB.
sslproto.SSLProtocol.max_size = 32 << 10
# It warns of each write between a client's hanging up and the loop's next turn, so any client could fill the log.
_LATE_WRITE_WARNINGS = "socket.send() raised exception.", "SSL connection is closed"
logging.getLogger("asyncio").addFilter(lambda record: record.msg not in _LATE_WRITE_WARNINGS)


class _Phase(Enum):
    HEADERS = auto()
    CALL = auto()
    UNWANTED_BODY = auto()  # of a refused request. Closing at once could lose the refusal
    IDLE = auto()


_TIMEOUTS = {
    _Phase.HEADERS: descriptors.HANDSHAKE_SECONDS,
    _Phase.CALL: math.inf,
    _Phase.UNWANTED_BODY: BODY_SECONDS,
    _Phase.IDLE: IDLE_SECONDS + descriptors.HANDSHAKE_SECONDS,  # uvicorn closes it first, but waits for its reader
}


class Connections:
    """The open connections of a port. When it is full, a new one replaces the one that has waited longest.

    Anonymous connections, which have never had a call admitted, go first. One that has a call open is never replaced.
    """

    def __init__(self, server: uvicorn.Server, tls: ssl.SSLContext | None, max_calls: int) -> None:
        """`max_calls` is how many calls a tenant may have open."""
        self.server, self._tls = server, tls
        self.read_buffer = memoryview(bytearray(_LARGE_READ_BYTES))
        self._capacity = min(descriptors.max_connections(descriptors.HTTP_SHARE), _CONNECTIONS_PER_CALL * max_calls)
        self._max_anonymous = max(1, min(self._capacity // 2, _MAX_ANONYMOUS))
        # Each with the time when it began to wait, oldest first.
        self._anonymous: dict[Connection, float] = {}
        self._idle: dict[Connection, float] = {}
        self._num_calls: Counter[Hashable] = Counter()
        self._handshakes: set[asyncio.Task[None]] = set()
        self._complained_at = -math.inf

    async def accept(self, listener: socket.socket) -> None:
        """Accepts connections and closes the overdue ones, until cancelled. Then it closes the listener."""
        sweeping = asyncio.create_task(self._keep_swept())
        listener.setblocking(False)
        try:
            while True:
                await asyncio.sleep(0)  # so that a burst does not hold up the calls on open connections
                while not self._make_room():
                    await asyncio.sleep(_POLL_SECONDS)  # meanwhile the kernel queues new ones
                try:
                    accepted, _ = listener.accept()
                except BlockingIOError:
                    await _readable(listener)
                    continue
                except OSError as error:
                    self._complain(f"cannot accept connections: {error.strerror}")
                    await asyncio.sleep(_POLL_SECONDS)
                    continue
                self._anonymous[connection := Connection(self, accepted)] = time.monotonic()
                self._handshakes.add(task := asyncio.create_task(self._shake_hands(connection, accepted)))
                task.add_done_callback(self._handshakes.discard)
        finally:
            sweeping.cancel()
            listener.close()
            for connection in [own for own in self._anonymous if not own.transport]:
                connection.drop()

    @contextmanager
    def serving(self, connection: "Connection", owner: Hashable) -> Iterator[None]:
        """Counts a connection as `owner`'s while the block runs. Refuses an owner that has as many as are left."""
        if (num_own := self._num_calls[owner]) >= self._capacity - self._num_calls.total():
            message = f"this tenant has {num_own} requests open, which is its share of the connections: retry shortly"
            raise RequestError(Reason.QUEUE_FULL, message, maximum=num_own)
        self.forget(connection)
        self._num_calls[owner] += 1
        try:
            yield
        finally:
            self._num_calls[owner] -= 1
            if connection.is_open and not connection.tenants:
                self._idle[connection] = time.monotonic()

    def forget(self, connection: "Connection") -> None:
        """Stops counting a connection among those that wait."""
        self._anonymous.pop(connection, None)
        self._idle.pop(connection, None)

    async def _shake_hands(self, connection: "Connection", accepted: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted, ssl=self._tls)
        except OSError as error:
            clear_frames(error)  # they hold its TLS buffers
            self.forget(connection)

    def _make_room(self) -> bool:
        """Returns whether another connection may be accepted, after closing one if that takes it."""
        if len(self._anonymous) >= self._max_anonymous:
            lines = [self._anonymous]
        elif len(self._anonymous) + len(self._idle) + self._num_calls.total() >= self._capacity:
            lines = [self._anonymous, self._idle]
        else:
            return True
        # A real caller needs a moment to send its headers, and whoever reconnects at once must not keep the loop busy.
        due = time.monotonic() - self._max_anonymous / _EVICTIONS_PER_SECOND
        for connection, since in (next(iter(line.items())) for line in lines if line):
            if since < due:
                self._complain(f"is full, and closes connections that send nothing (it takes {self._capacity})")
                connection.drop()
                return True
        return False

    async def _keep_swept(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection in [own for own in (*self._anonymous, *self._idle) if own.closes_at < now]:
                connection.drop()

    def _complain(self, problem: str) -> None:
        if (now := time.monotonic()) - self._complained_at > _COMPLAINT_SECONDS:
            self._complained_at = now
            log.warning("the HTTP port %s", problem)


class _PacedReading(FlowControl):
    """Reads a connection's bodies only as fast as its tenant's host time allows, also those of refused requests."""

    tenant = "/"  # of its latest request. Callers without a key share this name, which no tenant can have
    _timer: asyncio.TimerHandle | None = None
    _resumes = False  # whether uvicorn wants more, once the pause is over

    def charge(self, seconds: float) -> None:
        """Counts the work of a read, and pauses reading until that is paid for."""
        host_time.charge(self.tenant, seconds)
        self._resumes = not self.read_paused
        if not self._timer and (delay := host_time.delay(self.tenant)):
            self.pause_reading()
            self._timer = asyncio.get_running_loop().call_later(min(delay, _LONGEST_PAUSE * seconds), self._go_on)

    def resume_reading(self) -> None:
        self._resumes = True
        if not self._timer:
            super().resume_reading()

    def _go_on(self) -> None:
        self._timer = None
        if self._resumes:
            super().resume_reading()


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """One connection. A request finds it in its ASGI scope, as `state["connection"]`."""

    def __init__(self, port: Connections, accepted: socket.socket) -> None:
        super().__init__(port.server.config, port.server.server_state, {"connection": self})
        self._port, self._socket = port, accepted
        self._phase, self.closes_at = _Phase.HEADERS, time.monotonic() + _TIMEOUTS[_Phase.HEADERS]
        self._num_plain_bytes = 0  # that are known to be left of a body with a length
        self._is_chunked = False
        self.is_open = True
        self.tenants: list[str] = []  # of its open calls. A pipelined one may start just before the last has ended

    @contextmanager
    def serving(self, tenant: str, *, is_quota_exempt: bool) -> Iterator[None]:
        """Keeps the connection open while the block runs a call, or refuses a tenant that has its share of them."""
        with self._port.serving(self, (tenant, is_quota_exempt)):
            self.tenants.append(tenant)
            self._update_phase()
            try:
                yield
            finally:
                self.tenants.remove(tenant)
                self._update_phase()

    def drop(self) -> None:
        """Closes it at once, with whatever is unsent."""
        self.is_open = False
        self._port.forget(self)
        if self.transport:
            self.transport.abort()
        else:
            with suppress(OSError):  # which fails its handshake
                self._socket.shutdown(socket.SHUT_RDWR)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = self.reading = _PacedReading(transport)
        transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open, self.app_state = False, {}
        self._port.forget(self)
        super().connection_lost(None)  # after an error, uvicorn's idle timer would keep this object for minutes

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._port.read_buffer[: max(_SMALL_READ_BYTES, self._num_plain_bytes)]

    def buffer_updated(self, nbytes: int) -> None:
        self._num_plain_bytes -= nbytes
        self.data_received(data := bytes(self._port.read_buffer[:nbytes]))
        if self.conn.their_state is h11.SEND_BODY:
            num_lines = data.count(b"\n") if self._is_chunked else 0
            if num_lines > _MANY_LINES and self.cycle.response_complete:
                self.drop()
            elif num_lines > _MANY_LINES or nbytes > SMALL_BYTES:
                self.reading.charge(num_lines * _SECONDS_PER_LINE + nbytes * LOOP_SECONDS_PER_BYTE)
        elif len(self.conn.trailing_data[0]) > 2 * MAX_HEADER_BYTES:  # of pipelined requests
            self.drop()

    def handle_events(self) -> None:
        last = self.cycle
        super().handle_events()
        if self.cycle is not last:
            headers = dict(self.headers)
            self._is_chunked = b"transfer-encoding" in headers
            has_more = self.conn.their_state is h11.SEND_BODY and not self._is_chunked
            self._num_plain_bytes = int(headers[b"content-length"]) - len(self.cycle.body) if has_more else 0
        self._update_phase()

    def on_response_complete(self) -> None:
        self.cycle.body = bytearray()  # of a refused request
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """Answers malformed HTTP, unless a response has begun. uvicorn would log a traceback for each second answer."""
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        else:
            self.transport.close()

    def _update_phase(self) -> None:
        if self.tenants:
            phase = _Phase.CALL
        elif self.conn.their_state is h11.SEND_BODY:
            phase = _Phase.UNWANTED_BODY
        elif self.conn.their_state is h11.IDLE and self.conn.trailing_data[0]:
            phase = _Phase.HEADERS
        else:
            phase = _Phase.IDLE
        if phase is not self._phase:
            self._phase, self.closes_at = phase, time.monotonic() + _TIMEOUTS[phase]


async def _readable(listener: socket.socket) -> None:
    """Waits for a connection. asyncio's `sock_accept` logs a traceback if one arrives just as it is cancelled."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(listener)
