"""Caches across replicas, on a real S3 server: how soon, how often, how large, and what writing them costs a stream."""

import random
import statistics
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

from tests.bench.resuming import first_token_seconds, text_of
from tests.support.programs import eventually
from tests.support.s3 import S3
from tests.support.server import Server
from warmturn import Message
from warmturn_server.kv_cache.tiers.manifest import Manifest

TIMES_SOONER, WARM_SHARE, DISK_SHARE, RATE_SHARE = 8, 0.9, 0.2, 0.95
GREEDY = {"temperature": 0, "ignore_eos": True}


def history(client, number):
    return [Message("user", text_of(client, 1950, f"{number}.")), Message("assistant", text_of(client, 20))]


def wait_for_writes(objects):
    time.sleep(0.2)
    eventually(lambda: not any(item["path"].endswith(".new") for item in objects.list("sessions").collect()), 60)


def first_token(clients, objects, rounds):
    seconds, message = defaultdict(list), text_of(clients[0], 20)
    for number in range(rounds):
        session = clients[0].create_session(messages=history(clients[0], number))
        twin = clients[0].import_session(session.export(), session_id=f"twin{number}")
        for source, name, client in (("remote", session.id, clients[1]), ("none", twin.id, clients[2])):
            wait_for_writes(objects)
            seconds[source].append(first_token_seconds(client.session(name), message, source))
        for own in (session, twin):
            own.delete()
        eventually(lambda: not objects.list().collect(), 60)
        time.sleep(1.5)  # the other replicas drop their caches
    cold, remote = (statistics.median(seconds[source]) for source in ("none", "remote"))
    spread = f"{min(seconds['remote']) * 1e3:.0f}-{max(seconds['remote']) * 1e3:.0f}"
    print(f"\nFirst token: {cold * 1e3:.0f} ms cold, {remote * 1e3:.0f} ms ({spread}) on another replica")
    print(f"That is {cold / remote:.1f} times sooner (at least {TIMES_SOONER})", flush=True)
    return cold / remote >= TIMES_SOONER


def no_affinity(clients):
    """Each turn goes to a random replica, the moment that the last has ended."""
    dice, shares = random.Random(0), []
    for number in range(4):
        name = clients[0].create_session(messages=history(clients[0], f"Chat {number}"), max_tokens=16, **GREEDY).id
        turns = (dice.choice(clients).session(name).generate(text_of(clients[0], 20, f"{turn}.")) for turn in range(11))
        usages = [turn.result().finish.usage for turn in turns]
        shares += [later.cached_token_count / earlier.prompt_token_count for earlier, later in pairwise(usages)]
    warm = sum(share >= 0.8 for share in shares) / len(shares)
    print(f"No affinity: {warm:.0%} of {len(shares)} later turns reuse 80% or more (at least {WARM_SHARE:.0%})")
    print(f"The least that one reuses is {min(shares):.0%}", flush=True)
    return warm >= WARM_SHARE


def stream_beside_turns(client, name):
    """Returns the rate of a stream while four sessions take a turn each. Their work is the same in every round."""
    sessions = [client.session(f"{name}{number}") for number in range(4)]
    others = threading.Thread(
        target=lambda: [own.generate("Go on, please.", max_tokens=16).result() for own in sessions]
    )
    turn = client.complete("Once upon a time", max_tokens=192, **GREEDY)
    next(turn)
    start = time.perf_counter()
    others.start()
    count = len(turn.result().ids) - 1
    seconds = time.perf_counter() - start
    others.join()
    return count / seconds


def cost_of_writes(sharing, plain, objects, rounds):
    clients = {"sharing": sharing, "plain": plain}
    for name, client in clients.items():
        for number in range(4):
            client.create_session(session_id=f"{name}{number}", messages=history(client, "Busy"), **GREEDY)
    shares = []
    for number in range(rounds):
        rates = {}
        for name in sorted(clients, reverse=bool(number % 2)):
            wait_for_writes(objects)
            rates[name] = stream_beside_turns(clients[name], name)
        shares.append(rates["sharing"] / rates["plain"])
    share = statistics.median(shares)
    print(
        f"A stream keeps {share:.3f} ({min(shares):.2f}-{max(shares):.2f}) of its rate (at least {RATE_SHARE})",
        flush=True,
    )
    return share >= RATE_SHARE


def disk_of_one_prompt(checkpoint, scratch, threads):
    """A whole copy for each session is what the manifests add up to."""
    with Server(checkpoint, scratch, "--threads", threads, "--kv-dir", scratch / "one-prompt") as server:
        system = text_of(server.client, 1000)

        def talk(number):
            server.client.create_session(system_prompt=system).generate(f"I am {number}.", max_tokens=8).result()

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(talk, range(100)))
    whole = [Manifest.decode(path.read_bytes()).size for path in scratch.glob("one-prompt/0/*.kv")]
    size = sum(path.stat().st_size for path in scratch.glob("one-prompt/0/*"))
    print(f"{len(whole)} sessions on one prompt take {size / 1e6:.0f} MB of disk, and apart {sum(whole) / 1e6:.0f} MB")
    return len(whole) == 100 and size / sum(whole) < DISK_SHARE


def measure(checkpoint, scratch, options):
    common = "--threads", options.threads, "--store", f"sqlite:{scratch}/replicas.db", "--kv-memory", "1GiB"
    with S3(scratch / "s3") as s3, ExitStack() as stack:
        shared, objects = ("--kv-shared", "s3://caches/bench"), s3.store("bench")
        *clients, plain = (
            stack.enter_context(Server(checkpoint, scratch, *common, *more, env=s3.env)).client
            for more in [shared] * 3 + [()]
        )
        met = [first_token(clients, objects, max(5, options.rounds)), no_affinity(clients)]
        met.append(cost_of_writes(clients[0], plain, objects, 4 * options.rounds))
    return all([*met, disk_of_one_prompt(checkpoint, scratch, options.threads)])
