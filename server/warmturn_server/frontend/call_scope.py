"""What happens around every call, whatever its protocol: authentication, quotas, draining and telemetry."""

import asyncio
import logging
import re
import secrets
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from warmturn_server.errors import Reason, RequestError
from warmturn_server.frontend.api_keys import Tenant
from warmturn_server.frontend.tenant_limiter import TenantLimiter
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.telemetry.call import Call, current_call
from warmturn_server.util.fair_pool import current_tenant
from warmturn_server.util.host_time import LOOP_SECONDS_PER_BYTE, host_time

log = logging.getLogger(__name__)

Headers = Mapping[str, str]

# A drain lasts this long after the last call, for requests that were on their way and for peers to hang up.
QUIET_SECONDS = 1
_LARGE_BYTES = 64 << 10  # smaller messages are bounded by the number of calls
_REFUSAL_SECONDS = 0.002
_LOGGABLE_ID = re.compile(r"[\w.:@/+=-]{1,128}", re.ASCII)


class _HeldBytes:
    """The bytes that one call holds in memory. They count against its tenant once they are many."""

    def __init__(self, large_calls: set["_HeldBytes"], maximum: Callable[[], int], is_quota_exempt: bool) -> None:
        """`large_calls` are the tenant's, and may hold `maximum()` bytes together."""
        self._large_calls, self._maximum, self._is_quota_exempt = large_calls, maximum, is_quota_exempt
        self.size = self._num_tasks = 0

    def add(self, size: int, *, may_refuse: bool) -> None:
        """Counts more bytes, or refuses the call.

        A tenant's only large call is never refused. Nor is its only large one that is exempt from quotas, so that it
        can cancel the turns that hold its bytes.
        """
        if size <= 0:
            return
        if self.size + size >= _LARGE_BYTES and self._num_tasks:
            others = self._large_calls - {self}
            if may_refuse and any(other._is_quota_exempt or not self._is_quota_exempt for other in others):
                _check_bytes(others, self.size + size, self._maximum())
            self._large_calls.add(self)
        self.size += size

    def keep_until_the_task_ends(self) -> None:
        """Keeps the bytes counted for as long as the current task runs, even if the call ends sooner."""
        task = asyncio.current_task()
        assert task is not None
        self._num_tasks += 1
        task.add_done_callback(self._release)

    def _release(self, _: object) -> None:
        self._num_tasks -= 1
        if not self._num_tasks:
            self._large_calls.discard(self)


_held_bytes: ContextVar[_HeldBytes] = ContextVar("held_bytes")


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
        """`max_calls` bounds each tenant's open calls, whatever its quotas. Tenants share `max_bytes` in flight."""
        self.max_calls, self._max_bytes = max_calls, max_bytes
        self._num_calls: Counter[tuple[str, bool]] = Counter()
        self._large_calls: defaultdict[str, set[_HeldBytes]] = defaultdict(set)  # by tenant
        self._limiter = limiter
        self._tokens_by_tenant = tokens_by_tenant
        self._on_end = on_end
        self._tasks: set[asyncio.Task[Any]] = set()

    @contextmanager
    def open(self, call: Call, headers: Headers) -> Iterator[Tenant]:
        """Authenticates a call, and records how it ends. Every failure leaves the block as a `RequestError`."""
        with self._recording(call, headers):
            _act_as(call, tenant := self._limiter.authenticate(headers))
            try:
                yield tenant
            except RequestError as error:
                if error.retry_seconds:  # a refusal is work too, so a tenant with many is asked to stay away longer
                    host_time.charge(tenant.name, _REFUSAL_SECONDS)
                    error.retry_seconds = max(error.retry_seconds, host_time.delay(tenant.name))
                raise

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
            call.fail(error.reason, error.metadata.get("field", ""))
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
        if self._num_calls[key := (tenant.name, is_quota_exempt)] >= self.max_calls:
            message = f"this tenant has {self.max_calls} calls open, which fill the queue (--max-queue): retry shortly"
            raise RequestError(Reason.QUEUE_FULL, message, maximum=self.max_calls)
        _count_until_the_task_ends(self._num_calls, key)
        large_calls, max_bytes = self._large_calls[tenant.name], partial(self._max_bytes_of, tenant.name)
        _held_bytes.set(held := _HeldBytes(large_calls, max_bytes, is_quota_exempt))
        held.keep_until_the_task_ends()
        if is_quota_exempt:
            return nullcontext()
        # The answer of a call that changed something is never refused, so the calls after it have to be.
        if len(large_calls) > 1:
            _check_bytes(large_calls, 0, max_bytes())
        return self._limiter.working(tenant, self._tokens_by_tenant, current_call.get() or object())

    def _max_bytes_of(self, tenant: str) -> int:
        """Returns the bytes in flight that other tenants leave to one, and at least its equal share."""
        others = [calls for name, calls in self._large_calls.items() if calls and name != tenant]
        left = self._max_bytes - sum(call.size for calls in others for call in calls)
        return max(left, self._max_bytes // (1 + len(others)))

    @contextmanager
    def detached(self, key: SessionKey, request_id: str) -> Iterator[None]:
        """Runs a detached turn like a call of its own. It was admitted with its Generate, so no quota refuses it."""
        call = Call("warmturn.v1.SessionService", "DetachedTurn", _loggable(request_id), session_id=key.id)
        tenant, place = self._limiter.tenant(key.tenant), current_call.get() or call
        if held := _held_bytes.get(None):  # the turn keeps the request of the call that started it
            held.keep_until_the_task_ends()
        with self._recording(call, {}), self._limiter.occupying(tenant, self._tokens_by_tenant, place):
            _act_as(call, tenant)
            yield
            call.code = "OK"

    def hold_bytes(self, size: int, *, may_refuse: bool = True) -> None:
        """Counts a request or a response against the current call's tenant, until the response has been sent."""
        _held_bytes.get().add(size, may_refuse=may_refuse)

    async def pace_request(self, tenant: Tenant, size: int) -> None:
        """Charges a large message's copying and parsing, which the event loop does, and waits out the tenant's debt."""
        if size >= _LARGE_BYTES:
            await host_time.wait(tenant.name)
            host_time.charge(tenant.name, size * LOOP_SECONDS_PER_BYTE)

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


def _count_until_the_task_ends(counts: Counter[Any], key: object) -> None:
    task = asyncio.current_task()
    assert task is not None
    counts[key] += 1
    task.add_done_callback(lambda _: counts.subtract([key]))


def _check_bytes(calls: set[_HeldBytes], more: int, maximum: int) -> None:
    if (held := sum(call.size for call in calls)) + more > maximum:
        message = f"this tenant has {held} bytes in open calls (--max-bytes-in-flight): retry shortly"
        raise RequestError(Reason.QUEUE_FULL, message, maximum=maximum)


def _loggable(text: str) -> str:
    return text if _LOGGABLE_ID.fullmatch(text) else ""
