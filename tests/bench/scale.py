"""What a store of 100,000 sessions costs beside one of 1,000."""

import asyncio
import random
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

import warmturn
from tests.support.processes import resident_mb
from tests.support.server import Server
from tests.support.valkey import Valkey

SMALL, LARGE = 1_000, 100_000
MOST_MB, MOST_SLOWDOWN = 100, 2
SYSTEM = "You answer questions about a garden, briefly and kindly."


async def fill(address, count):
    async with warmturn.AsyncClient(address) as client:

        async def create(numbers):
            """Each user has 10 sessions, which lie spread over the store."""
            labels = ({"user": str(number % (count // 10)), "app": "garden"} for number in numbers)
            return [(await client.create_session(system_prompt=SYSTEM, labels=own)).id for own in labels]

        shares = await asyncio.gather(*(create(range(first, count, 20)) for first in range(20)))
        return [name for names in shares for name in names]


def timed(call, *arguments, **keywords):
    start = time.perf_counter()
    result = call(*arguments, **keywords)
    return time.perf_counter() - start, result


def measure_store(checkpoint, scratch, threads, kind):
    with ExitStack() as stack:
        servers, ids, added_mb = {}, {}, {}
        for size in (SMALL, LARGE):
            url = stack.enter_context(Valkey(scratch / f"valkey{size}")).url if kind == "valkey" else "sqlite:s.db"
            servers[size] = server = stack.enter_context(
                Server(checkpoint, scratch, "--threads", threads, "--store", url)
            )
            before = resident_mb(server)
            ids[size] = asyncio.run(fill(server.address, size))
            added_mb[size] = resident_mb(server) - before
        seconds = defaultdict(lambda: defaultdict(list))
        for _ in range(300):
            for size, server in servers.items():
                elapsed, session = timed(server.client.create_session, system_prompt=SYSTEM)
                seconds["create"][size].append(elapsed)
                session.delete()
                seconds["get"][size].append(timed(server.client.session(random.choice(ids[size])).info)[0])
                seconds["list a page"][size].append(timed(next, server.client.list_sessions())[0])
                labels = {"app": "garden", "user": str(random.randrange(size // 10))}
                elapsed, own = timed(list, server.client.list_sessions(labels=labels, newest_first=True))
                assert len(own) == 10
                seconds["list a user's 10"][size].append(elapsed)
    print(f"\n{kind}: {LARGE} sessions add {added_mb[LARGE]:.0f} MB to the server (limit {MOST_MB})\n")
    print(f"| Median ms | At {SMALL} | At {LARGE} | Ratio (limit {MOST_SLOWDOWN}) |\n|---|---|---|---|")
    met = added_mb[LARGE] < MOST_MB
    for name, by_size in seconds.items():
        small, large = (statistics.median(by_size[size]) * 1e3 for size in (SMALL, LARGE))
        print(f"| {name} | {small:.2f} | {large:.2f} | {large / small:.2f} |")
        met &= large / small <= MOST_SLOWDOWN
    return met


def measure(checkpoint, scratch, options):
    return all([measure_store(checkpoint, scratch, options.threads, kind) for kind in ("sqlite", "valkey")])  # noqa: C419
