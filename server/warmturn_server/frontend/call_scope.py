"""What happens around every call, whatever its protocol: authentication, quotas, draining and telemetry."""

import asyncio
import logging
import re
import secrets
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, nullcontext
from typing import Any

from warmturn_server.errors import Reason, RequestError
from warmturn_server.frontend.api_keys import Tenant
from warmturn_server.frontend.tenant_limiter import TenantLimiter
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.telemetry.call import Call, current_call
from warmturn_server.util.fair_pool import current_tenant
from warmturn_server.util.host_time import host_time

log = logging.getLogger(__name__)

Headers = Mapping[str, str]

# A drain lasts this long after the last call, for requests that were on their way and for peers to hang up.
QUIET_SECONDS = 1
_LARGE_BYTES = 64 << 10  # smaller messages are bounded by the number of calls
_LOOP_SECONDS_PER_BYTE = 10e-9
_LOGGABLE_ID = re.compile(r"[\w.:@/+=-]{1,128}", re.ASCII)


class CallScope:
    """Runs calls as their tenants, and keeps track of those that are open."""

    def __init__(
        self,
        limiter: TenantLimiter,
        tokens_by_tenant: Mapping[str, int],
        on_end: Callable[[Call, Headers], None],
        max_calls: int,
        max_bytes: int,
    ) -> None:
        """`max_calls` and `max_bytes` bound what each tenant has in flight, whatever its quotas."""
        self._max_calls, self._max_bytes = max_calls, max_bytes
        self._num_calls: Counter[tuple[str, bool]] = Counter()
        self._num_bytes: Counter[str] = Counter()
        self._limiter = limiter
        self._tokens_by_tenant = tokens_by_tenant
        self._on_end = on_end
        self._tasks: set[asyncio.Task[Any]] = set()

    @contextmanager
    def open(self, call: Call, headers: Headers) -> Iterator[Tenant]:
        """Authenticates a call, and records how it ends. Every failure leaves the block as a `RequestError`."""
        with self._recording(call, headers):
            _act_as(call, tenant := self._limiter.authenticate(headers))
            yield tenant

    @contextmanager
    def _recording(self, call: Call, headers: Headers) -> Iterator[None]:
        task = asyncio.current_task()
        assert task is not None
        # The task outlives this block, until the response and the status are sent.
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        current_call.set(call)
        try:
            yield
        except RequestError as error:
            call.fail(error.reason)
            raise
        except Exception as error:
            log.exception("%s failed", call.method)
            call.fail(Reason.INTERNAL)
            raise RequestError(Reason.INTERNAL, f"{call.method} failed; the server's log has the details") from error
        finally:
            self._on_end(call, headers)

    def admit(self, tenant: Tenant, *, is_quota_exempt: bool) -> AbstractContextManager[None]:
        """Refuses a call at once if its tenant has too many open. Otherwise it counts while the block runs.

        Calls that are exempt from quotas are counted apart, so that an overloaded tenant can still cancel and delete.
        """
        if self._num_calls[key := (tenant.name, is_quota_exempt)] >= self._max_calls:
            message = f"this tenant has {self._max_calls} calls open, which fill the queue (--max-queue): retry shortly"
            raise RequestError(Reason.QUEUE_FULL, message, maximum=self._max_calls)
        _count_until_the_task_ends(self._num_calls, key, 1)
        if is_quota_exempt:
            return nullcontext()
        return self._limiter.working(tenant, self._tokens_by_tenant, current_call.get() or object())

    @contextmanager
    def detached(self, key: SessionKey, request_id: str) -> Iterator[None]:
        """Runs a detached turn like a call of its own. It was admitted with its Generate, so no quota refuses it."""
        call = Call("warmturn.v1.SessionService", "DetachedTurn", _loggable(request_id), session_id=key.id)
        tenant, place = self._limiter.tenant(key.tenant), current_call.get() or call
        with self._recording(call, {}), self._limiter.occupying(tenant, self._tokens_by_tenant, place):
            _act_as(call, tenant)
            yield
            call.code = "OK"

    def hold_bytes(self, tenant: Tenant, size: int, *, may_refuse: bool = True) -> None:
        """Counts a large request or response against its tenant until the call's response has been sent."""
        if size < _LARGE_BYTES:
            return
        if may_refuse and (held := self._num_bytes[tenant.name]) and held + size > self._max_bytes:
            message = f"this tenant has {held} bytes in open calls (--max-bytes-in-flight): retry shortly"
            raise RequestError(Reason.QUEUE_FULL, message, maximum=self._max_bytes)
        _count_until_the_task_ends(self._num_bytes, tenant.name, size)

    async def pace_request(self, tenant: Tenant, size: int) -> None:
        """Charges a large message's copying and parsing, which the event loop does, and waits out the tenant's debt."""
        if size >= _LARGE_BYTES:
            await host_time.wait(tenant.name)
            host_time.charge(tenant.name, size * _LOOP_SECONDS_PER_BYTE)

    def within_rate(self, tenant: str, num_tokens: int) -> AbstractAsyncContextManager[None]:
        """Waits until a running call's tenant may compute more tokens."""
        return self._limiter.computing(tenant, self._tokens_by_tenant, num_tokens)

    async def drained(self) -> None:
        """Returns once no call has been open for `QUIET_SECONDS`."""
        while True:
            if self._tasks:
                await asyncio.wait(self._tasks)
            await asyncio.sleep(QUIET_SECONDS)
            if not self._tasks:
                return


def new_call(service: str, method: str, headers: Headers) -> Call:
    """Starts the record of a call, under the caller's `x-request-id` or a random one."""
    return Call(service, method, _loggable(headers.get("x-request-id", "")) or secrets.token_hex(8))


def identify(call: Call, headers: Headers, session_id: str, request_id: str) -> None:
    """Adds the ids from a request's body to its record. An `x-request-id` header takes precedence."""
    call.session_id = _loggable(session_id)
    if "x-request-id" not in headers:
        call.request_id = _loggable(request_id) or call.request_id


def clear_frames(error: BaseException | None) -> None:
    """Frees the request that a failed call's frames hold.

    They are in a reference cycle with the exception. The garbage collector counts objects and not bytes, so it would
    let hundreds of large requests pile up.
    """
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _act_as(call: Call, tenant: Tenant) -> None:
    call.tenant = tenant.name
    current_tenant.set(tenant.name)
    host_time.note_call(tenant.name)


def _count_until_the_task_ends(counts: Counter[Any], key: object, amount: int) -> None:
    task = asyncio.current_task()
    assert task is not None
    counts[key] += amount
    task.add_done_callback(lambda _: counts.subtract({key: amount}))


def _loggable(text: str) -> str:
    return text if _LOGGABLE_ID.fullmatch(text) else ""
