"""warmturn against itself: speculation, the server's share of a step, and a stream beside a long prompt."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.bench.rows import Workloads
from tests.support.metrics import metric
from tests.support.programs import ROOT, free_port
from tests.support.server import Server
from warmturn import Message

PASSAGE = " ".join((ROOT / "tests/support/prose.txt").read_text().split()[:120])
TASKS = {
    "Rewriting a passage": (f"Rewrite this passage, correcting any spelling mistakes:\n\n{PASSAGE}", 0, 1.7),
    "Free text": ("Write a long story about a lighthouse keeper.", 0.8, 0.97),
}


def spread(values, digits=2):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def speed_up(plain, speculating, question, temperature, seed):
    replies = {}
    for client in (plain, speculating)[:: 1 if seed % 2 else -1]:
        time.sleep(0.3)
        settings = {"temperature": temperature, "seed": seed, "max_tokens": 128, "ignore_eos": True}
        replies[client] = client.chat([Message("user", question)], **settings).result()
    if replies[plain].ids != replies[speculating].ids and plain.get_model().device == "cpu":
        raise RuntimeError("speculation changed a reply")
    return replies[speculating].finish.tokens_per_second / replies[plain].finish.tokens_per_second


def share_outside(client, address, number):
    def stream(index):
        settings = {"temperature": 0.8, "top_p": 0.95, "max_tokens": 96, "ignore_eos": True}
        return client.chat([Message("user", f"Write essay {number}.{index} about the sea.")], **settings).result()

    before = [metric(address, f"{name}_seconds_total") for name in ("engine", "runtime")]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(stream, range(8)))
    busy, inside = (
        metric(address, f"{name}_seconds_total") - then
        for name, then in zip(("engine", "runtime"), before, strict=True)
    )
    return 100 * (1 - inside / busy)


def beside_a_long_prompt(client, work, number):
    """The longest gap in ordinary steps, and the prompt's first token over its time alone."""

    def first_token(*seed):
        start = time.perf_counter()
        client.complete(work.prompt(4000, number, *seed), max_tokens=1).result()
        return time.perf_counter() - start

    alone = first_token("alone")
    with (
        client.complete(work.prompt(16, number), max_tokens=4000, ignore_eos=True) as turn,
        ThreadPoolExecutor(1) as pool,
    ):
        before = [time.perf_counter() for _ in itertools.islice(turn, 50)]
        beside = pool.submit(first_token, "beside")
        during = before[-1:] + [time.perf_counter() for _ in itertools.takewhile(lambda _: not beside.done(), turn)]
        during.append(time.perf_counter())
    step = statistics.median(b - a for a, b in itertools.pairwise(before))
    return max(b - a for a, b in itertools.pairwise(during)) / step, beside.result() / alone


def measure(checkpoint, scratch, options):
    address, work, rounds, met = f"127.0.0.1:{free_port()}", Workloads(checkpoint), range(options.rounds), True
    print("\n| Measure | Median (range) | Target |\n|---|---|---|")
    with Server(checkpoint, scratch, "--threads", options.threads, "--metrics-listen", address) as server:
        with Server(checkpoint, scratch, "--threads", options.threads, "--speculate", 11) as speculating:
            for name, (question, temperature, least) in TASKS.items():
                ratios = [
                    speed_up(server.client, speculating.client, question, temperature, seed)
                    for seed in range(options.rounds * (7 if least < 1 else 2) + 1)  # 3% is less than one pair's noise
                ]
                print(
                    f"| {name}: speed with speculation over without | {spread(ratios)} | at least {least} |", flush=True
                )
                met &= statistics.median(ratios) >= least
        shares = [share_outside(server.client, address, number) for number in range(options.rounds * 3)]
        gaps, delays = zip(*(beside_a_long_prompt(server.client, work, number) for number in rounds), strict=True)
    for name, values, most in [
        ("Percent of a step outside ONNX Runtime", shares, 8),
        ("Longest gap beside a 4,000-token prompt, in steps", gaps, 10),
        ("That prompt's first token, over its time alone", delays, 2),
    ]:
        print(f"| {name} | {spread(values)} | under {most} |")
        met &= statistics.median(values) < most
    return met
