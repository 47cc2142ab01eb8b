"""Eight streams on eight rank-16 adapters of every linear, beside eight on a server with none; and their memory."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.bench.speed import race
from tests.support.adapters import write_random_adapter
from tests.support.processes import resident_mb
from tests.support.server import Server

LEAST_RATE, MOST_MEMORY = 0.8, 3
NUM_TOKENS = 96
NAMES = [f"adapter-{number}" for number in range(8)]


def stream(server, names, number):
    return len(
        server.client.complete(f"{number}. Once", model=names[number], max_tokens=NUM_TOKENS, ignore_eos=True)
        .result()
        .ids
    )


def eight(one, _):
    with ThreadPoolExecutor(8) as pool:
        start = time.perf_counter()
        return {"rate": sum(pool.map(one, range(8))) / (time.perf_counter() - start)}


def measure(checkpoint, scratch, options):
    """Prints the figures, and returns whether the targets are met."""
    config, folder = json.loads((checkpoint / "config.json").read_text()), scratch / "adapters"
    for seed, name in enumerate(NAMES):
        write_random_adapter(folder / name, seed, rank=16, targets=["_proj"], config=config)
    file_mb, threads = (
        (folder / NAMES[0] / "adapter_model.safetensors").stat().st_size / 1e6,
        ["--threads", options.threads],
    )
    with (
        Server(checkpoint, scratch, *threads) as plain,
        Server(checkpoint, scratch, *threads, "--adapter-dir", folder) as tuned,
    ):
        field = {
            "No adapters": partial(stream, plain, [""] * 8),
            "The base, beside adapters": partial(stream, tuned, [""] * 8),
        }
        race(eight, field, 2, drops_slow=False)
        before = resident_mb(tuned)
        for name in NAMES:
            tuned.client.complete("Once", model=name, max_tokens=1).result()
        memory = (resident_mb(tuned) - before) / len(NAMES)
        field["Eight adapters"] = partial(stream, tuned, NAMES)
        samples = race(eight, field, 2 * options.rounds, drops_slow=False)["rate"]
    print("\n| Eight streams | Tokens a second | Share, round by round |\n|---|---|---|")
    for name, rates in samples.items():
        shares = [own / other for own, other in zip(rates, samples["No adapters"], strict=True)]
        share = f"{statistics.median(shares):.2f} ({min(shares):.2f}-{max(shares):.2f})"
        print(f"| {name} | {statistics.median(rates):.0f} | {share} |")
    print(f"\nAn adapter of {file_mb:.1f} MB in fp32 takes {memory:.1f} MB")
    return statistics.median(shares) >= LEAST_RATE and memory < MOST_MEMORY * file_mb
