"""What tenants share of a server's bytes and host time, without a port."""

import asyncio
from contextlib import suppress
from unittest.mock import Mock

import pytest

from tests.support.heavy import credentials, write_keys
from warmturn_server.errors import RequestError
from warmturn_server.frontend import call_scope
from warmturn_server.frontend.http import connections
from warmturn_server.frontend.tenant_limiter import TenantLimiter
from warmturn_server.util.host_time import HostTime

MB = 1 << 20


@pytest.fixture
def host_time(monkeypatch):
    budget = HostTime(cores=0.01)
    for module in (call_scope, connections):
        monkeypatch.setattr(module, "host_time", budget)
    return budget


@pytest.fixture
def call(tmp_path, host_time):
    """Starts a call that holds some bytes and never ends. Returns its refusal, if any."""
    keys, tasks = write_keys(tmp_path / "keys.toml", {name: {} for name in "abc"}), []
    scope = call_scope.CallScope(TenantLimiter(keys), {}, lambda *_: None, 1000, 12 * MB)

    async def run(name, size):
        with (
            scope.open(call_scope.new_call("", "", {}), dict(credentials(name))) as tenant,
            scope.admit(tenant, is_quota_exempt=False),
        ):
            scope.hold_bytes(size)
            await asyncio.Future()

    async def start(name, size):
        tasks.append(task := asyncio.create_task(run(name, size)))
        await asyncio.sleep(0)
        with suppress(asyncio.InvalidStateError):
            return task.exception()

    return start


def test_a_tenant_gets_the_bytes_that_others_leave_and_at_least_its_share(call):
    async def admitted(name, count):
        return sum([await call(name, MB) is None for _ in range(count)])

    async def scenario():
        return [await admitted("a", 2), await admitted("b", 20), await admitted("c", 20)]

    assert asyncio.run(scenario()) == [2, 10, 4]


@pytest.mark.parametrize("has_company", [False, True])
def test_many_refusals_lengthen_the_retry_delay_only_beside_a_quiet_tenant(call, has_company):
    async def scenario():
        await call("a", 12 * MB)
        await call("b" if has_company else "a", 0)
        return [await call("a", MB) for _ in range(100)]

    first, *_, last = refusals = asyncio.run(scenario())
    assert all(isinstance(error, RequestError) for error in refusals)
    assert (first.retry_seconds, last.retry_seconds > 5) == (1, has_company)


@pytest.mark.parametrize("is_wanted", [False, True])
def test_a_body_waits_for_its_tenants_debt_and_then_for_its_call(host_time, is_wanted):
    async def scenario():
        reading = connections._PacedReading(transport := Mock())
        host_time.note_call("quiet")
        reading.charge(0.0001)
        assert not transport.pause_reading.called
        host_time.charge(reading.tenant, 1)
        reading.pause_reading()  # as uvicorn does until the call has taken what was read
        reading.charge(0.0001)
        if is_wanted:
            reading.resume_reading()
        assert not transport.resume_reading.called
        await asyncio.sleep(0.1)
        assert transport.resume_reading.called == is_wanted

    asyncio.run(scenario())
