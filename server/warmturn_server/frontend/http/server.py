"""The HTTP port: its routes, CORS and TLS, on uvicorn in the server's own event loop."""

import asyncio
import logging
import socket
import ssl
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from warmturn_server.errors import Reason, StartupError, quoted
from warmturn_server.frontend.address import Address
from warmturn_server.frontend.backend import Backend
from warmturn_server.frontend.call_scope import new_call
from warmturn_server.frontend.http import operator_routes
from warmturn_server.frontend.http.anthropic import messages
from warmturn_server.frontend.http.connections import IDLE_SECONDS, MAX_HEADER_BYTES, Connections
from warmturn_server.frontend.http.errors import HttpError, describe
from warmturn_server.frontend.http.exchange import Endpoint, Exchange
from warmturn_server.frontend.http.fields import IGNORED_HEADER
from warmturn_server.frontend.http.openai import (
    chat_completions,
    compaction,
    completions,
    conversations,
    models,
    responses,
)
from warmturn_server.frontend.http.origins import BrowserPolicy
from warmturn_server.frontend.tls import Certificate
from warmturn_server.telemetry.logs import log_call
from warmturn_server.util.watched import Watched

ENDPOINTS: list[Endpoint] = [
    *models.ENDPOINTS,
    *chat_completions.ENDPOINTS,
    *completions.ENDPOINTS,
    *responses.ENDPOINTS,
    *compaction.ENDPOINTS,
    *conversations.ENDPOINTS,
    *messages.ENDPOINTS,
    *operator_routes.ENDPOINTS,
]

_DEFER_SECONDS = 7  # which the kernel would round up to 1, 3, 7 or 15
_BACKLOG = 2048
# Finds clients that vanished, whose turns would keep their sessions busy.
_TCP_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}
_UNSENT_BYTES = 128 << 10  # or else the kernel would hold megabytes for each client that does not read


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leaves signals to `serve`, which drains both ports."""
        return nullcontext()


class _Application:
    """An endpoint as an ASGI application."""

    def __init__(self, endpoint: Endpoint, backend: Backend, browsers: BrowserPolicy) -> None:
        self._endpoint, self._backend, self._browsers = endpoint, backend, browsers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(self._endpoint, self._backend, scope, receive, send).serve(self._browsers)


class HttpServer:
    """It is bound at once, and answers from `start` on."""

    def __init__(self, address: Address, tls: Watched[Certificate] | None, browsers: BrowserPolicy) -> None:
        self._tls, self._browsers = tls, browsers
        self._socket = _listen(address := address.require_free())
        self.base_url = f"{'https' if tls else 'http'}://{address}/v1"

    def start(self, backend: Backend) -> None:
        """Starts taking requests."""
        config = uvicorn.Config(
            _application(backend, self._browsers),
            http="h11",
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level=logging.ERROR,  # it warns of each malformed request
            access_log=False,
            proxy_headers=False,
            server_header=False,
            reset_contextvars=True,
            timeout_keep_alive=IDLE_SECONDS,
        )
        config.load()
        self._server = _Uvicorn(config)
        tls = _reloading_context(self._tls) if self._tls else None
        connections = Connections(self._server, tls, backend.scope.max_calls)
        self._accepting = asyncio.create_task(connections.accept(self._socket))
        # uvicorn would accept without a limit, so it gets no socket. It keeps the Date header, and drains.
        self._serving = asyncio.create_task(self._server.serve([]))

    async def stop(self, grace_seconds: float) -> None:
        """Refuses new connections, and drops those that are still open after `grace_seconds`."""
        self._accepting.cancel()
        self._server.should_exit = True
        while not (await asyncio.wait([self._serving], timeout=grace_seconds))[0]:
            for connection in list(self._server.server_state.connections):
                connection.transport.abort()
            grace_seconds = 0.1


def _application(backend: Backend, browsers: BrowserPolicy) -> ASGIApp:
    async def health(_: Request) -> JSONResponse:
        """Needs no key, as probes have none."""
        is_ready = backend.health.is_ready
        return JSONResponse({"status": "ok" if is_ready else "unavailable"}, 200 if is_ready else 503)

    routes = [Route(own.path, _Application(own, backend, browsers), methods=[own.method]) for own in ENDPOINTS]
    routes += [Route(path, health) for path in ("/health", "/v1/health")]
    application = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    application.router.redirect_slashes = False
    if not browsers.origins:
        return application
    return CORSMiddleware(
        application,
        allow_origins=browsers.origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["x-request-id", "retry-after", IGNORED_HEADER],
    )


async def _no_such_route(request: Request, _: Exception) -> JSONResponse:
    path = request.scope["path"]
    hint = "" if path.startswith("/v1/") else ": the base URL ends in /v1"
    hint = ": Anthropic's clients take the base URL without /v1" if path.startswith("/v1/v1/") else hint
    (call := new_call("http", "UnknownRoute", request.headers)).fail(Reason.INVALID_FIELD, "url")
    log_call(call)
    cause = HttpError(404, "unknown_url", f"there is no route {request.method} {quoted(path)}{hint}")
    return JSONResponse({"error": describe(cause)}, cause.status)


def _listen(address: Address) -> socket.socket:
    try:
        listener = socket.create_server(
            address.for_bind, family=address.family, backlog=_BACKLOG, dualstack_ipv6=address.host == "[::]"
        )
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}") from error
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # connections inherit these
    for option, value in {**_TCP_KEEPALIVE, socket.TCP_NODELAY: 1, socket.TCP_NOTSENT_LOWAT: _UNSENT_BYTES}.items():
        listener.setsockopt(socket.IPPROTO_TCP, option, value)
    if hasattr(socket, "TCP_DEFER_ACCEPT"):  # Linux keeps a silent connection meanwhile, and lets callers pass it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _DEFER_SECONDS)
    return listener


def _reloading_context(tls: Watched[Certificate]) -> ssl.SSLContext:
    def use_current(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        """OpenSSL calls it early in each handshake, whether or not the client names a server."""
        connection.context = tls.get().context

    context = tls.get().context
    context.sni_callback = use_current
    # A resumed session would skip the check against a client CA that has since been replaced.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    return context
