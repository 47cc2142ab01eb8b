"""A quiet tenant beside heavy callers, one after another and then together; and a turn's cost by transcript length."""

import itertools
import json
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psutil

import warmturn
from tests.bench.heavy_callers import CALLERS
from tests.support.heavy import connect, long_export, write_keys
from tests.support.models import letters_only, write_tiny_model
from tests.support.server import Server

SECONDS = 20
LEAST_RATE, MOST_DELAY, MOST_GROWTH_MB, MOST_TURN_COST = 0.4, 5, 300, 1.5
MEMORY_CAP_MB = 2000


class Sample(NamedTuple):
    tokens_per_second: float
    latencies: list[float]
    num_failed: int
    peak_mb: float


def resident_mb(process):
    """With that of its children, which compile grammars."""
    total = process.memory_info().rss
    for child in process.children():
        with suppress(psutil.Error):
            if child.cmdline() != process.cmdline():  # until it execs, it shows its parent's memory
                total += child.memory_info().rss
    return total / 1e6


def watch_quiet_tenant(server, client, seconds):
    """One thread chats, and another makes a small call every 10 ms. The server is killed if it passes the cap."""
    over, failures, process = threading.Event(), [], psutil.Process(server.process.pid)
    session, small = client.create_session(), client.create_session()

    def chat():
        count = 0
        while not over.is_set():
            try:
                turn = session.generate("Hi", max_tokens=64, ignore_eos=True)
                count += sum(len(token.ids) for token in turn if not over.is_set())
                session.clear()
            except warmturn.WarmturnError as error:
                failures.append(error)
        return count

    def call():
        latencies, calls = [], itertools.cycle([client.get_model, small.info, lambda: client.tokenize("Hello there")])
        while not over.wait(0.01):
            started_at = time.perf_counter()
            try:
                next(calls)()
            except warmturn.WarmturnError as error:
                failures.append(error)
            latencies.append(time.perf_counter() - started_at)
        return latencies

    with ThreadPoolExecutor(2) as pool:
        count, latencies, started_at, peak = pool.submit(chat), pool.submit(call), time.monotonic(), 0
        try:
            while (elapsed := time.monotonic() - started_at) < seconds:
                if (peak := max(peak, resident_mb(process))) > MEMORY_CAP_MB:
                    server.kill()
                    raise RuntimeError(f"the server passed the cap of {MEMORY_CAP_MB} MB")
                time.sleep(0.1)
        finally:
            over.set()
    return Sample(count.result() / elapsed, latencies.result(), len(failures), peak)


def beside(server, client, names, seconds):
    """Returns the quiet tenant's sample, and how the heavy calls ended."""
    command = [sys.executable, "-m", "tests.bench.heavy_callers", server.address, str(seconds), *names]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as heavy:
        heavy.stdout.readline()
        return watch_quiet_tenant(server, client, seconds), json.loads(heavy.stdout.read())


def quiet_tenant(checkpoint, scratch, options, names=tuple(CALLERS), seconds=SECONDS):
    quotas = {"quiet": {}} | {name: quotas for name, (_, quotas, _) in CALLERS.items()}
    budgets = ["--kv-memory", "64MiB", "--kv-host-memory", 0, "--kv-disk", 0]
    keys, met = write_keys(scratch / "keys.toml", quotas), True
    with (
        Server(checkpoint, scratch, "--api-keys", keys, *budgets, *options) as server,
        connect(server, "quiet") as client,
    ):
        # The KV pool has its own budget, so filling it is no growth.
        client.complete([1] * (client.get_model().kv_capacity_tokens - 1), max_tokens=1).result()
        watch_quiet_tenant(server, client, seconds / 5)
        alone = watch_quiet_tenant(server, client, seconds)
        lone_delay = np.percentile(alone.latencies, 99)
        figures = f"{alone.tokens_per_second:.0f} tokens a second, {1e3 * lone_delay:.1f} ms, {alone.peak_mb:.0f} MB"
        print(f"\nAlone: {figures}")
        for name, data in ("forks", long_export(300_000)), ("unread_exports", long_export(10_000, "x" * 4000)):
            with connect(server, name) as owner:
                owner.import_session(data)
        columns = "Token rate | Small calls, p99 | Longest, ms | Failed | Growth, MB | Heavy calls"
        print(f"\n| Another tenant | {columns} |\n{'|---' * 7}|")
        for title, group in [*((CALLERS[name][0], [name]) for name in names), ("All at once", names)]:
            sample, outcomes = beside(server, client, group, seconds)
            rate, growth = sample.tokens_per_second / alone.tokens_per_second, sample.peak_mb - alone.peak_mb
            delay, longest = np.percentile(sample.latencies, 99) / lone_delay, 1e3 * max(sample.latencies)
            figures = f"{rate:.0%} | {delay:.1f} | {longest:.0f} | {sample.num_failed} | {growth:.0f}"
            print(f"| {title} | {figures} | {outcomes} |", flush=True)
            met &= rate >= LEAST_RATE and delay < MOST_DELAY and not sample.num_failed and growth < MOST_GROWTH_MB
            time.sleep(seconds / 10)
    if "Traceback" in server.log:
        raise RuntimeError(server.log)
    return met


def turn_cost(scratch, *options):
    """Returns the server's CPU time for a turn at 300,000 messages, over that at 600."""
    model = scratch / "short-context"
    if not model.exists():  # the less that the model costs, the more the transcript shows
        write_tiny_model(model, max_position_embeddings=2048)
    with Server(model, scratch, "--threads", 1, *options) as server:
        process, costs = psutil.Process(server.process.pid), {600: [], 300_000: []}
        sessions = {n: server.client.import_session(long_export(n), session_id=f"turns-{n}") for n in costs}
        for count in [*costs] * 5:
            before = sum(process.cpu_times()[:2])
            for _ in range(100):
                sessions[count].generate("Hi", **letters_only(2)).result()
            costs[count].append(10 * (sum(process.cpu_times()[:2]) - before))
    short, long = map(statistics.median, costs.values())
    print(f"\nCPU for a turn: {short:.1f} ms at 600 messages, {long:.1f} ms at 300,000: {long / short:.2f} times")
    return long / short


def measure(checkpoint, scratch, options):
    store = ["--store", options.store] if options.store else []
    # The clients and the event loop need a core too.
    threads = ["--threads", max(1, options.threads - 1)]
    met = quiet_tenant(checkpoint, scratch, [*threads, *store], options.callers or tuple(CALLERS))
    return turn_cost(scratch, *store) < MOST_TURN_COST and met
