"""The first token of a long conversation's next turn, by where its cache is; and what a shared prompt saves."""

import os
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from tests.support.programs import eventually
from tests.support.server import Server
from warmturn import Message
from warmturn_server.startup.device_check import SAMPLE_TEXT

TARGETS = {"device": 20, "disk": 10}  # how many times sooner than cold


def text_of(client, num_tokens, start=""):
    return client.detokenize(client.tokenize(start + SAMPLE_TEXT * 50)[:num_tokens])


def first_token_seconds(session, message, source):
    start = time.perf_counter()
    turn = session.generate(message, max_tokens=1)
    next(turn)
    elapsed = time.perf_counter() - start
    if (finish := turn.result().finish).cache_source != source:
        raise RuntimeError(f"the cache was to come from {source}: {finish}")
    return elapsed


def forget_pages(folder):
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_first_token(checkpoint, scratch, threads, rounds):
    # Room for one conversation, so that the next one sends it to the disk.
    options = ["--threads", threads, "--kv-memory", "64MiB", "--kv-dir", scratch / "resuming", "--no-prefix-sharing"]
    seconds = defaultdict(list)
    with Server(checkpoint, scratch, *options) as server:
        client = server.client
        message = text_of(client, 20)
        for number in range(rounds):
            history = [Message("user", text_of(client, 1950, f"{number}.")), Message("assistant", text_of(client, 20))]
            session = client.create_session(messages=history)
            twin = client.import_session(session.export(), session_id=f"twin{number}")
            seconds["device"].append(first_token_seconds(session, message, "device"))
            session.rewind(2)
            seconds["none"].append(first_token_seconds(twin, message, "none"))
            twin.delete()
            eventually(lambda: len(list((scratch / "resuming").glob("*/*.kv"))) == 1)
            forget_pages(scratch / "resuming")
            seconds["disk"].append(first_token_seconds(session, text_of(client, 20, "And "), "disk"))
            session.delete()
    cold = statistics.median(seconds["none"])
    print("\nFirst token, in ms: median (range)\n")
    print("| Cache | Time | Times sooner than cold | Target |\n|---|---|---|---|")
    for source in ("none", *TARGETS):
        row, mid = seconds[source], statistics.median(seconds[source])
        cell = f"{mid * 1e3:.0f} ({min(row) * 1e3:.0f}-{max(row) * 1e3:.0f})"
        print(f"| {source} | {cell} | {cold / mid:.1f} | {TARGETS.get(source, '')} |")
    return all(cold / statistics.median(seconds[source]) >= target for source, target in TARGETS.items())


def measure_sharing(checkpoint, scratch, threads):
    """With nothing to fall back on, all sessions stay warm only if the budget holds them all."""
    token_bytes, num_sessions = 2 * 30 * 3 * 64 * 2, 100
    options = ["--threads", threads, "--kv-memory", 10_000 * token_bytes, "--kv-disk", 0]
    with Server(checkpoint, scratch, *options) as server, ThreadPoolExecutor(8) as pool:
        client, system = server.client, text_of(server.client, 1000)
        sessions = list(pool.map(lambda _: client.create_session(system_prompt=system), range(num_sessions)))

        def turn(session):
            return session.generate(f"I am {session.id[:4]}.", max_tokens=8).result().finish

        list(pool.map(turn, sessions))
        finishes, capacity = list(pool.map(turn, sessions)), client.get_model().kv_capacity_tokens
    resident = sum(finish.cache_source == "device" and not finish.cache_miss for finish in finishes)
    separate = sum(finish.usage.prompt_token_count for finish in finishes)
    print(f"\n{resident} of {num_sessions} sessions stayed in {capacity} tokens of KV; apart they have {separate}")
    return resident == num_sessions and capacity < separate / 5


def measure(checkpoint, scratch, options):
    threads, rounds = options.threads, max(5, options.rounds)
    return measure_first_token(checkpoint, scratch, threads, rounds) & measure_sharing(checkpoint, scratch, threads)
