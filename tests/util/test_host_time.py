"""The pacing of bulk work, on a simulated clock."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from warmturn_server.util import host_time


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(host_time, "time", clock)
    return clock


def work_done(clock, heavy, bystanders):
    """Returns the CPU seconds that each heavy tenant gets in 20 seconds, if it asks for all."""
    budget, seconds = host_time.HostTime(cores=0.25), dict.fromkeys(heavy, 0)
    for _ in range(2000):
        clock.now += 0.01
        for tenant in [*heavy, *bystanders]:
            budget.note_call(tenant)
        for tenant in heavy:
            if not budget.delay(tenant):
                budget.charge(tenant, 0.01)
                seconds[tenant] += 0.01
        assert not any(map(budget.delay, bystanders))
    return list(seconds.values())


def test_heavy_tenants_share_one_budget_beside_a_light_one(clock):
    assert work_done(clock, "a", "q") == pytest.approx([5], abs=0.2)
    assert work_done(clock, "abcde", "q") == pytest.approx([1] * 5, abs=0.2)


def test_many_new_heavy_tenants_get_no_more_free_time_than_one(clock):
    assert sum(work_done(clock, "abcdefghijklmnopqrst", "z")) < 5.5


def test_the_delay_is_how_long_the_debt_takes_to_pay(clock):
    budget = host_time.HostTime(cores=0.1)
    for tenant in "abq":
        budget.note_call(tenant)
        budget.charge(tenant, 0 if tenant == "q" else 0.25)
    assert budget.delay("a") == pytest.approx(4)
    clock.now += 3.9
    assert budget.delay("a") == pytest.approx(0.1)


def test_no_one_waits_where_no_light_tenant_would_gain(clock):
    assert work_done(clock, "a", "") == pytest.approx([20])
    assert work_done(clock, "ab", "") == pytest.approx([20, 20])


def test_a_wait_ends_when_the_light_tenant_has_left(clock):
    budget = host_time.HostTime(cores=0.01)
    budget.note_call("q")
    budget.charge("a", 100)
    assert budget.delay("a")
    clock.now += 5.1
    assert not budget.delay("a")


def test_only_the_first_of_a_tenants_waiting_calls_polls(clock):
    budget = host_time.HostTime(cores=1)
    budget.note_call("q")
    budget.charge("a", 1)
    budget.delay = Mock(wraps=budget.delay)

    async def run():
        calls = [asyncio.create_task(budget.wait("a")) for _ in range(100)]
        done, _ = await asyncio.wait(calls, timeout=0.3)
        assert (done, budget.delay.call_count < 120) == (set(), True)
        clock.now += 0.3
        await asyncio.gather(*calls)

    asyncio.run(run())
