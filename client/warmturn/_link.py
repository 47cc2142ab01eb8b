"""What the calls of one client share, and when a failed one is tried again."""

import random
import re
import time
from os import PathLike
from pathlib import Path
from typing import Any

import grpc

from warmturn import errors
from warmturn.errors import invalid_field
from warmturn.types import Tls

DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_RETRY_SECONDS = 30.0

_THIS_MACHINE = re.compile(r"(localhost|127\.[\d.]+|0\.0\.0\.0|\[::1?\])(:\d+)?", re.IGNORECASE)
_WEB_ADDRESS = re.compile(r"\s*(https?|grpcs?)://(?:[^/]*@)?([^/]*)", re.IGNORECASE)
_HEADER_VALUE = re.compile(r"[!-~]{1,128}")
_API_KEY = re.compile(r"[!-~]*")
_FOREVER_SECONDS = 1e9
# A server that has never answered is more likely absent than restarting.
_FIRST_CONTACT_SECONDS = 0.5
# With no reason from the server, these mean that it or a proxy cut the call.
_CUT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)


class Link:
    """A client's address, credentials and retry policy."""

    def __init__(
        self, address: str, timeout: float | None, retry_seconds: float, api_key: str | None, tls: Tls | bool
    ) -> None:
        key = (api_key or "").strip()  # as a file or a secret has it
        if not _API_KEY.fullmatch(key):
            raise invalid_field("api_key", "must be ASCII with no spaces")
        self.metadata = (("authorization", f"Bearer {key}"),) if key else ()
        if url := _WEB_ADDRESS.match(address):
            tls_hint = ", with TLS turned on" if url[1].lower() == "https" else ""
            raise invalid_field("address", f"is HOST:PORT and not a URL: use {url[2]}{tls_hint}")
        self._address = address
        self._tls = Tls() if tls is True else tls or None
        self.timeout = timeout
        self.retry_seconds = retry_seconds
        self.is_closed = False
        self.has_answered = False
        self._channel_options: list[tuple[str, int | str]] = [
            # A page holds at least one whole message, and the server's limit on those is configurable.
            ("grpc.max_receive_message_length", -1),
            # A proxy from the environment cannot reach this machine's loopback, and should not see the prompts.
            ("grpc.enable_http_proxy", int(not _THIS_MACHINE.fullmatch(address))),
            # Without pings, a call would wait forever on a connection that died in silence.
            ("grpc.keepalive_time_ms", 60_000),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.initial_reconnect_backoff_ms", 200),
            ("grpc.max_reconnect_backoff_ms", 2000),
        ]

    def open_channel(self, api: Any) -> Any:
        """Opens a channel with `grpc` or `grpc.aio`."""
        if not (tls := self._tls):
            return api.insecure_channel(self._address, self._channel_options)
        if (tls.cert is None) != (tls.key is None):
            raise invalid_field("tls", "needs both cert and key, or neither")
        credentials = grpc.ssl_channel_credentials(*map(_pem, (tls.ca, tls.key, tls.cert)))
        name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
        return api.secure_channel(self._address, credentials, self._channel_options + name)

    def attempts(self, routing_key: str = "", timeout: float | None = None, *, is_safe: bool = True) -> "Attempts":
        """Starts the retries of one call. Only one that `is_safe` to make twice is retried."""
        return Attempts(self, routing_key, self.timeout if timeout is None else timeout, is_safe)


class Attempts:
    """The deadline and retries of one call."""

    def __init__(self, link: Link, routing_key: str, timeout: float | None, is_safe: bool) -> None:
        self._link = link
        self._is_safe = is_safe
        # gRPC takes infinity as already past.
        self._deadline = None if timeout is None else time.monotonic() + min(timeout, _FOREVER_SECONDS)
        self._failing_since: float | None = None
        # The server refuses a bad id with a better message than gRPC has for a bad header.
        is_valid = isinstance(routing_key, str) and _HEADER_VALUE.fullmatch(routing_key)
        self._metadata = link.metadata + ((("x-routing-key", routing_key),) if is_valid else ())
        self.was_cut = False  # so an earlier attempt may have taken effect

    def options(self) -> dict[str, Any]:
        """Returns gRPC's call options for the next attempt."""
        if self._link.is_closed:  # gRPC's own errors for that differ between its two APIs
            raise errors.CancelledError("the client is closed", grpc.StatusCode.CANCELLED)
        return {"timeout": self._deadline and self._deadline - time.monotonic(), "metadata": self._metadata}

    def note_progress(self) -> None:
        self._link.has_answered, self._failing_since = True, None

    def delay_after(self, error: errors.WarmturnError) -> float:
        """Returns the seconds to wait before the next attempt. Raises `error` if there is to be none."""
        link, now = self._link, time.monotonic()
        link.has_answered |= error.reason is not None
        is_cut = isinstance(error, errors.UnavailableError) or (error.reason is None and error.code in _CUT)
        # A dead replica's lease takes a while to run out.
        is_own_lease = self.was_cut and isinstance(error, errors.SessionBusyError)
        self.was_cut |= is_cut
        self._failing_since = self._failing_since or now
        window = link.retry_seconds if link.has_answered else min(link.retry_seconds, _FIRST_CONTACT_SECONDS)
        delay = min(0.05 + (now - self._failing_since) / 2, 1) * random.uniform(0.5, 1)
        is_in_time = now + delay < min(self._failing_since + window, self._deadline or float("inf"))
        if not (self._is_safe and (is_cut or is_own_lease) and is_in_time) or link.is_closed:
            raise error
        return delay


def _pem(source: bytes | str | PathLike[str] | None) -> bytes | None:
    if source is None:
        return None
    try:
        data = source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()
    except OSError as error:
        name = "PEM text, which must be bytes" if "-----" in str(source) else str(source)
        raise invalid_field("tls", f"cannot read {name}: {error.strerror}") from None
    if b"-----BEGIN " not in data:
        raise invalid_field("tls", f"{'a value' if isinstance(source, bytes) else str(source)} is not in PEM format")
    return data.removeprefix(b"\xef\xbb\xbf")
