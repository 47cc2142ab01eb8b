"""This code beside the latest release, on the same model, taking turns."""

import statistics
from contextlib import ExitStack

from tests.bench import contenders
from tests.bench.rows import Workloads
from tests.bench.speed import race
from tests.support.releases import RELEASES, install_release

# Two servers of the same code differ by a few percent.
FLOOR = 0.95


def measure(checkpoint, scratch, options):
    """Prints a table, and returns whether no row is slower than the release."""
    release, work = RELEASES[-1], Workloads(checkpoint)
    envs, ratios = {"warmturn": None, release: install_release(release, scratch / f"{release}-{options.model}")}, []
    print(f"\n| Row | warmturn | {release} | Ratio, round by round |\n{'|---' * 4}|")
    with ExitStack() as stack:
        field = {
            name: stack.enter_context(contenders.warmturn_server(checkpoint, scratch, options.threads, env=env))
            for name, env in envs.items()
        }
        for name in options.workloads or ["short", "eight"]:
            for row, samples in race(getattr(work, name), field, options.rounds, drops_slow=False).items():
                by_round = [ours / theirs for ours, theirs in zip(*map(samples.get, envs), strict=True)]
                ratios.append(statistics.median(by_round))
                medians = " | ".join(f"{statistics.median(samples[name]):.1f}" for name in envs)
                print(f"| {row} | {medians} | {ratios[-1]:.2f} ({min(by_round):.2f}-{max(by_round):.2f}) |", flush=True)
    return min(ratios) >= FLOOR
