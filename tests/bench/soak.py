"""Ten minutes of 64 clients that cancel at random. A tiny model gives the most chances to leak."""

import asyncio
import random
import statistics
import time
from collections import Counter
from contextlib import suppress

import warmturn
from tests.support.metrics import metric
from tests.support.models import letters_only, write_tiny_model
from tests.support.processes import resident_mb
from tests.support.programs import eventually, free_port
from tests.support.server import Server

NUM_CLIENTS, MOST_GROWTH_MB = 64, 10


async def one_turn(client, session, dice, counts):
    move, prompt = (
        dice.choice(["finish", "finish", "drop", "deadline", "stop", "fork", "stateless"]),
        "x" * dice.randint(1, 80),
    )
    counts[move] += 1
    if move == "fork":
        await (await session.fork()).delete()
    if move == "stateless":
        await client.complete(f"{dice.random()} {prompt}", **letters_only(5)).result()
        return
    timeout = dice.uniform(0, 0.3) if move == "deadline" else None
    with suppress(warmturn.DeadlineExceededError):
        async with session.generate(prompt, timeout=timeout, **letters_only(dice.randint(2, 60))) as turn:
            await anext(turn)
            if move == "stop":
                await session.cancel_turn(turn.request_id)
            if move != "drop":
                counts[f"cache: {(await turn.result()).finish.cache_source}"] += 1


async def converse(address, number, ends_at, counts):
    dice = random.Random(number)
    async with warmturn.AsyncClient(address, retry_seconds=0) as client:
        while time.monotonic() < ends_at:
            session = await client.create_session(system_prompt=f"Rules {number % 4}. " * 20, temperature=1)
            for _ in range(dice.randint(1, 10)):
                with suppress(warmturn.SessionBusyError):  # the last turn's cancellation is still on its way
                    await one_turn(client, session, dice, counts)
            while True:
                with suppress(warmturn.SessionBusyError):
                    await session.delete()
                    break


async def run(server, seconds):
    ends_at, counts, samples = time.monotonic() + seconds, Counter(), []
    load = asyncio.gather(*(converse(server.address, number, ends_at, counts) for number in range(NUM_CLIENTS)))
    while not (await asyncio.wait([load], timeout=seconds / 200))[0]:
        samples.append(resident_mb(server))
    await load
    return counts, samples


def soak(model, data_dir, seconds):
    """Returns the bytes of KV that stayed in use, and the growth in MB from the second fifth to the last."""
    address = f"127.0.0.1:{free_port()}"
    budgets = ["--kv-memory", "2MiB", "--kv-host-memory", "512KiB", "--kv-disk", "4MiB"]
    with Server(model, data_dir, *budgets, "--threads", 1, "--metrics-listen", address) as server:
        counts, samples = asyncio.run(run(server, seconds))
        # Calls without a session leave caches behind on purpose. Sessions that fill every tier must evict them all.
        length = server.client.get_model().kv_capacity_tokens // 8
        for session in [server.client.create_session(system_prompt=f"{n} " + "y" * length) for n in range(40)]:
            session.delete()
        with suppress(AssertionError):
            eventually(lambda: not metric(address, "kv_used_bytes"), 10)
        leaked = metric(address, "kv_used_bytes")
    if "Traceback" in server.log:
        raise RuntimeError(server.log)
    fifths = [statistics.median(samples[len(samples) * n // 5 : len(samples) * (n + 1) // 5]) for n in range(5)]
    print(f"\nSoak of {seconds} s: {dict(sorted(counts.items()))}")
    print(f"Resident MB by fifth: {', '.join(f'{mb:.1f}' for mb in fifths)}; KV bytes in use at the end: {leaked:.0f}")
    return leaked, fifths[-1] - fifths[1]


def measure(checkpoint, scratch, options):
    leaked, growth = soak(write_tiny_model(scratch / "tiny"), scratch, 600)
    return not leaked and growth < MOST_GROWTH_MB
