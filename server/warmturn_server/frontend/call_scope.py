"""What happens around every call, whatever its protocol: authentication, quotas, draining and telemetry."""

import asyncio
import logging
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from warmturn_server.errors import Reason, RequestError
from warmturn_server.frontend.api_keys import Tenant
from warmturn_server.frontend.tenant_limiter import TenantLimiter
from warmturn_server.telemetry.call import Call, current_call

log = logging.getLogger(__name__)

Headers = Mapping[str, str]

# A drain lasts this long after the last call, for requests that were on their way and for peers to hang up.
QUIET_SECONDS = 1
_LOGGABLE_ID = re.compile(r"[\w.:@/+=-]{1,128}", re.ASCII)


class CallScope:
    """Runs calls as their tenants, and keeps track of those that are open."""

    def __init__(
        self, limiter: TenantLimiter, tokens_by_tenant: Mapping[str, int], on_end: Callable[[Call, Headers], None]
    ) -> None:
        self._limiter = limiter
        self._tokens_by_tenant = tokens_by_tenant
        self._on_end = on_end
        self._tasks: set[asyncio.Task[Any]] = set()

    @contextmanager
    def open(self, call: Call, headers: Headers) -> Iterator[Tenant]:
        """Authenticates a call, and records how it ends. Every failure leaves the block as a `RequestError`."""
        task = asyncio.current_task()
        assert task is not None
        # The task outlives this block, until the response and the status are sent.
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        current_call.set(call)
        try:
            tenant = self._limiter.authenticate(headers)
            call.tenant = tenant.name
            yield tenant
        except RequestError as error:
            call.fail(error.reason)
            raise
        except Exception as error:
            log.exception("%s failed", call.method)
            call.fail(Reason.INTERNAL)
            raise RequestError(Reason.INTERNAL, f"{call.method} failed; the server's log has the details") from error
        finally:
            self._on_end(call, headers)

    def within_quotas(self, tenant: Tenant) -> AbstractContextManager[None]:
        """Counts a call against its tenant's quotas while the block runs, or refuses it."""
        return self._limiter.working(tenant, self._tokens_by_tenant)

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


def _loggable(text: str) -> str:
    return text if _LOGGABLE_ID.fullmatch(text) else ""
