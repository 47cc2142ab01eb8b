"""A quiet tenant beside heavy callers, one after another and then together; and a turn's cost by transcript length."""

import http.client
import itertools
import json
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

import warmturn
from tests.bench.heavy_callers import CALLERS
from tests.support.heavy import connect, credentials, long_export, with_descriptors, write_keys
from tests.support.models import letters_only, write_tiny_model
from tests.support.processes import cpu_seconds, resident_mb
from tests.support.server import HTTP, SERVER, Server

SECONDS = 20
LEAST_RATE, MOST_DELAY, MOST_GROWTH_MB, MOST_TURN_COST = 0.4, 5, 300, 1.5
MEMORY_CAP_MB, DESCRIPTORS = 2000, 1024
LONG_SESSIONS = {"forks": (300_000,), "unread_exports": (10_000, "x" * 4000)}


class Sample(NamedTuple):
    tokens_per_second: float
    latencies: list[float]
    num_failed: int
    peak_mb: float


def watch_quiet_tenant(server, client, seconds):
    """One thread chats, and another makes a small call every 10 ms, over gRPC and HTTP. Past the cap on memory, the
    server is killed.
    """
    over, failures = threading.Event(), []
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

    def list_models():
        connection.request("GET", "/v1/models", headers=dict(credentials("quiet")))
        (response := connection.getresponse()).read()
        if response.status != 200:
            failures.append(response.status)

    def call():
        latencies = []
        calls = itertools.cycle([client.get_model, small.info, lambda: client.tokenize("Hello there"), list_models])
        while not over.wait(0.01):
            started_at = time.perf_counter()
            try:
                next(calls)()
            except (warmturn.WarmturnError, OSError, http.client.HTTPException) as error:
                failures.append(error)
                connection.close()
            latencies.append(time.perf_counter() - started_at)
        return latencies

    connection = http.client.HTTPConnection(urlsplit(server.base_url).netloc, timeout=60)
    with closing(connection), ThreadPoolExecutor(2) as pool:
        count, latencies, started_at, peak = pool.submit(chat), pool.submit(call), time.monotonic(), 0
        try:
            while (elapsed := time.monotonic() - started_at) < seconds:
                if (peak := max(peak, resident_mb(server))) > MEMORY_CAP_MB:
                    server.kill()
                    raise RuntimeError(f"the server passed the cap of {MEMORY_CAP_MB} MB")
                time.sleep(0.1)
        finally:
            over.set()
    for failure in failures[:3]:
        print(f"A quiet call failed: {failure!r}", file=sys.stderr)
    return Sample(count.result() / elapsed, latencies.result(), len(failures), peak)


def beside(server, client, names, seconds):
    """Returns the quiet tenant's sample, and how the heavy calls ended."""
    command = [sys.executable, "-m", "tests.bench.heavy_callers", server.address, server.base_url, str(seconds), *names]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as heavy:
        heavy.stdout.readline()
        return watch_quiet_tenant(server, client, seconds), json.loads(heavy.stdout.read())


def rows_of(names):
    """Yields each row's title and callers: each alone, then those of each port together, and then all."""
    yield from ((CALLERS[name][0], [name]) for name in names)
    groups = {"gRPC": [name for name in names if not name.startswith("http_")]}
    groups["HTTP"] = [name for name in names if name not in groups["gRPC"]]
    yield from ((f"All {port} callers at once", group) for port, group in groups.items() if len(group) > 1)
    if all(groups.values()):
        yield "All at once", names


def quiet_tenant(checkpoint, scratch, options, names, seconds):
    quotas = {"quiet": {}} | {name: quotas for name, (_, quotas, _) in CALLERS.items()}
    budgets = ["--kv-memory", "64MiB", "--kv-host-memory", 0, "--kv-disk", 0]
    keys, met = write_keys(scratch / "keys.toml", quotas), True
    command = with_descriptors(SERVER, DESCRIPTORS, DESCRIPTORS)
    with (
        Server(checkpoint, scratch, *HTTP, "--api-keys", keys, *budgets, *options, command=command) as server,
        connect(server, "quiet") as client,
    ):
        # The KV pool has its own budget, so filling it is no growth.
        client.complete([1] * (client.get_model().kv_capacity_tokens - 1), max_tokens=1).result()
        watch_quiet_tenant(server, client, seconds / 5)
        alone = watch_quiet_tenant(server, client, seconds)
        lone_delay = np.percentile(alone.latencies, 99)
        figures = f"{alone.tokens_per_second:.0f} tokens a second, {1e3 * lone_delay:.1f} ms, {alone.peak_mb:.0f} MB"
        print(f"\nAlone: {figures}")
        for name in LONG_SESSIONS.keys() & names:
            with connect(server, name) as owner:
                owner.import_session(long_export(*LONG_SESSIONS[name]))
        limits = f"{LEAST_RATE:.0%} of the rate, {MOST_DELAY} times the delay, no failure, {MOST_GROWTH_MB} MB"
        columns = "Token rate | Small calls, p99 | Longest, ms | Failed | Growth, MB | Missed | Heavy calls"
        print(f"Limits: {limits}\n\n| Another tenant | {columns} |\n{'|---' * 8}|")
        for title, group in rows_of(names):
            sample, outcomes = beside(server, client, group, seconds)
            rate, growth = sample.tokens_per_second / alone.tokens_per_second, sample.peak_mb - alone.peak_mb
            delay, longest = np.percentile(sample.latencies, 99) / lone_delay, 1e3 * max(sample.latencies)
            figures = f"{rate:.0%} | {delay:.1f} | {longest:.0f} | {sample.num_failed} | {growth:.0f}"
            checks = {"rate": rate >= LEAST_RATE, "delay": delay < MOST_DELAY}
            checks |= {"failures": not sample.num_failed, "memory": growth < MOST_GROWTH_MB}
            missed = ", ".join(name for name, is_met in checks.items() if not is_met)
            print(f"| {title} | {figures} | {missed or 'none'} | {outcomes} |", flush=True)
            met &= not missed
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
        costs = {600: [], 300_000: []}
        sessions = {n: server.client.import_session(long_export(n), session_id=f"turns-{n}") for n in costs}
        for count in [*costs] * 5:
            before = cpu_seconds(server)
            for _ in range(100):
                sessions[count].generate("Hi", **letters_only(2)).result()
            costs[count].append(10 * (cpu_seconds(server) - before))
    short, long = map(statistics.median, costs.values())
    print(f"\nCPU for a turn: {short:.1f} ms at 600 messages, {long:.1f} ms at 300,000: {long / short:.2f} times")
    return long / short


def measure(checkpoint, scratch, options):
    store = ["--store", options.store] if options.store else []
    # The clients and the event loop need a core too.
    threads = ["--threads", max(1, options.threads - 1)]
    met = quiet_tenant(checkpoint, scratch, [*threads, *store], options.callers or tuple(CALLERS), options.seconds)
    return met if options.callers else turn_cost(scratch, *store) < MOST_TURN_COST and met
