"""Authenticates callers as tenants, and holds tenants to their quotas."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from warmturn_server.errors import Reason, RequestError
from warmturn_server.frontend.api_keys import Tenant, parse_keys
from warmturn_server.sessions.session import DEFAULT_TENANT
from warmturn_server.util.watched import Watched


@dataclass
class _Allowance:
    """A token bucket. Work is charged after it is done, so the level can go below zero."""

    level: float
    num_charged: int
    filled_at: float = field(default_factory=time.monotonic)


class TenantLimiter:
    """Without a keys file, every caller is the default tenant, which has no quotas."""

    def __init__(self, keys_file: Path | None) -> None:
        self._keys = Watched("API keys", [keys_file], partial(parse_keys, keys_file)) if keys_file else None
        self._open_calls: defaultdict[str, Counter[object]] = defaultdict(Counter)  # by tenant and place
        self._tokens_in_flight: Counter[str] = Counter()
        self._allowances: dict[str, _Allowance] = {}

    def authenticate(self, headers: Mapping[str, str]) -> Tenant:
        """Returns the tenant whose key is in the `authorization` header, or in Anthropic's `x-api-key`, or raises."""
        if not self._keys:
            return Tenant(DEFAULT_TENANT)
        scheme, _, bearer = headers.get("authorization", "").strip().partition(" ")
        if not (keys := [key for key in (bearer * (scheme.lower() == "bearer"), headers.get("x-api-key")) if key]):
            message = "this server needs an API key, in the header `authorization: Bearer KEY` or `x-api-key: KEY`"
            raise RequestError(Reason.UNAUTHENTICATED, message)
        for key in keys:
            if tenant := self._keys.get().tenant_of(key.strip()):
                return tenant
        raise RequestError(Reason.UNAUTHENTICATED, "the API key is not known, or was revoked")

    def tenant(self, name: str) -> Tenant:
        """Returns a tenant with its present quotas."""
        return (self._keys.get().by_name.get(name) if self._keys else None) or Tenant(name)

    def working(
        self, tenant: Tenant, tokens_by_tenant: Mapping[str, int], place: object
    ) -> AbstractContextManager[None]:
        """Refuses a call if its tenant is at a quota, and otherwise returns its `occupying`."""
        if (most := tenant.max_concurrent_requests) and len(self._open_calls[tenant.name]) >= most:
            message = f"this tenant has its quota of {most} requests open: retry when one has ended"
            raise RequestError(Reason.QUOTA_EXCEEDED, message, quota="max_concurrent_requests", maximum=most)
        self._check_tokens(tenant, tokens_by_tenant.get(tenant.name, 0))
        return self.occupying(tenant, tokens_by_tenant, place)

    @contextmanager
    def occupying(self, tenant: Tenant, tokens_by_tenant: Mapping[str, int], place: object) -> Iterator[None]:
        """Counts work against its tenant's concurrency quota, and charges its computed tokens at the end.

        A detached turn and the call that started it have the same `place`, and count once.
        """
        places = self._open_calls[tenant.name]
        places[place] += 1
        try:
            yield
        finally:
            places[place] -= 1
            if not places[place]:
                del places[place]
            self._charge(tenant, tokens_by_tenant.get(tenant.name, 0))

    @asynccontextmanager
    async def computing(self, name: str, tokens_by_tenant: Mapping[str, int], num_tokens: int) -> AsyncIterator[None]:
        """Holds a running call back while its tenant is in debt, counting the tokens that are being computed."""
        while rate := (tenant := self.tenant(name)).tokens_per_minute:
            if (level := self._charge(tenant, tokens_by_tenant.get(name, 0)) - self._tokens_in_flight[name]) > 0:
                break
            await asyncio.sleep(min(1, 0.01 - level * 60 / rate))
        self._tokens_in_flight[name] += num_tokens
        try:
            yield
        finally:
            self._tokens_in_flight[name] -= num_tokens

    def _check_tokens(self, tenant: Tenant, num_computed: int) -> None:
        if (rate := tenant.tokens_per_minute) and (level := self._charge(tenant, num_computed)) <= 0:
            message = f"this tenant has used its quota of {rate} tokens a minute: retry later"
            error = RequestError(Reason.QUOTA_EXCEEDED, message, quota="tokens_per_minute", maximum=rate)
            error.retry_seconds = (1 - level) * 60 / rate
            raise error

    def _charge(self, tenant: Tenant, num_computed: int) -> float:
        if not (rate := tenant.tokens_per_minute):
            self._allowances.pop(tenant.name, None)
            return 0
        old, now = self._allowances.get(tenant.name) or _Allowance(rate, num_computed), time.monotonic()
        level = min(rate, old.level + (now - old.filled_at) * rate / 60) - (num_computed - old.num_charged)
        self._allowances[tenant.name] = _Allowance(level, num_computed, now)
        return level
