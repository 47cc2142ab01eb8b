"""Tokens per second through each server's own API, interleaved."""

import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.bench.contenders import llama_server, warmturn_server

REPLY_TOKENS = 128
TARGETS = {1: 1.0, 8: 1.2}  # streams, and the least ratio to the peer
TOPICS = ["tides", "bread", "glaciers", "chess", "bees", "sailing", "paper", "volcanoes"]


def tokens_per_second(stream_reply, prompts):
    """From the first request to the last token, so it includes the prompts."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        start = time.perf_counter()
        counts = list(pool.map(lambda prompt: stream_reply(prompt, REPLY_TOKENS), prompts))
        elapsed = time.perf_counter() - start
    if any(generated != REPLY_TOKENS for _, generated in counts):
        raise RuntimeError(f"a reply had the wrong length: {counts}")
    return len(prompts) * REPLY_TOKENS / elapsed, counts


def measure(checkpoint, scratch, threads, rounds):
    """Prints a table, and returns whether every row met its target."""
    speeds = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        contenders = {"warmturn": stack.enter_context(warmturn_server(checkpoint, scratch, threads))}
        for mode in ("on", "off"):
            peer = llama_server(checkpoint, scratch, threads, mode)
            contenders[f"llama-server, flash attention {mode}"] = stack.enter_context(peer)
        names = list(contenders)
        for round_number in range(rounds + 1):  # the first warms up
            for streams in TARGETS:
                prompts = [f"Essay {round_number}.{streams}: write at length about {t}." for t in TOPICS[:streams]]
                token_counts = []
                for name in names[round_number % 3 :] + names[: round_number % 3]:
                    time.sleep(0.5)  # the last contender's threads stop spinning
                    speed, counts = tokens_per_second(contenders[name], prompts)
                    token_counts.append(counts)
                    speeds[streams][name] += [speed] if round_number else []
                if any(counts != token_counts[0] for counts in token_counts):
                    raise RuntimeError(f"the servers saw different prompts: {token_counts}")

    print(f"\nTokens per second in total: median (range) of {rounds} rounds\n")
    print(f"| Streams | {' | '.join(names)} | Ratio to the faster peer | Target |\n{'|---' * (len(names) + 3)}|")
    met = True
    for streams, target in TARGETS.items():
        samples = [speeds[streams][name] for name in names]
        ours, *peers = medians = list(map(statistics.median, samples))
        cells = [f"{mid:.0f} ({min(row):.0f}-{max(row):.0f})" for mid, row in zip(medians, samples, strict=True)]
        print(f"| {streams} | {' | '.join(cells)} | {ours / max(peers):.2f} | {target} |")
        met &= ours / max(peers) >= target
    return met
