"""The thread pools and semaphores that tenants share."""

import asyncio
import threading
from concurrent.futures import wait
from contextlib import closing

import pytest

from warmturn_server.util.fair_pool import FairPool, checkpoint, current_tenant
from warmturn_server.util.tenant_semaphore import TenantSemaphore


def test_one_tenants_jobs_leave_threads_for_another():
    release = threading.Event()
    with closing(FairPool(4, "test")) as pool:
        stuck = [pool.submit("a", release.wait) for _ in range(20)]
        try:
            assert pool.submit("b", lambda: 42).result(30) == 42
            assert not any(job.done() for job in stuck)
        finally:
            release.set()
        assert not wait(stuck, 30).not_done


def test_the_tenant_that_has_used_the_least_goes_next():
    release, order = threading.Event(), []
    with closing(FairPool(1, "test")) as pool:
        pool.submit("a", release.wait)
        jobs = [pool.submit(name[0], lambda name=name: order.append(name)) for name in ("a1", "a2", "b1")]
        release.set()
        wait(jobs, 30)
    assert order == ["b1", "a1", "a2"]


def test_a_cancelled_call_lasts_until_its_work_has_stopped():
    started, release, done = threading.Event(), threading.Event(), []

    def work():
        started.set()
        release.wait()
        checkpoint()
        done.append("past the checkpoint")

    async def cancel():
        running = asyncio.create_task(pool.run(work))
        queued = asyncio.create_task(pool.run(lambda: done.append("queued")))
        needed = asyncio.create_task(pool.run(lambda: done.append("needed"), always=True))
        await asyncio.to_thread(started.wait)
        for task in (running, queued, needed):
            task.cancel()
        await asyncio.wait([queued])
        were_open = not running.done(), not needed.done()
        release.set()
        await asyncio.wait([running, needed])
        assert were_open == (True, True)
        assert [task.cancelled() for task in (running, queued, needed)] == [True] * 3

    with closing(FairPool(1, "test")) as pool:
        asyncio.run(cancel())
    assert done == ["needed"]


def test_a_jobs_error_reaches_its_caller_and_frees_the_thread():
    with closing(FairPool(1, "test")) as pool:
        with pytest.raises(ZeroDivisionError):
            asyncio.run(pool.run(lambda: 1 / 0))
        assert asyncio.run(pool.run(lambda: 1)) == 1


def test_a_semaphore_holds_back_only_its_own_tenant_and_keeps_the_order():
    semaphore, entered = TenantSemaphore(10), []

    async def hold(name, amount, until):
        current_tenant.set(name[0])
        async with semaphore.hold(amount):
            entered.append(name)
            await until.wait()

    async def main():
        release, amounts = asyncio.Event(), {"a1": 6, "a2": 99, "a3": 1, "b1": 10}
        tasks = [asyncio.create_task(hold(*item, release)) for item in amounts.items()]
        await asyncio.sleep(0)
        assert entered == ["a1", "b1"]
        release.set()
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert entered[2:] == ["a2", "a3"]
