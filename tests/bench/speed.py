"""warmturn beside its peers, each through its own API, taking turns."""

import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from tests.bench import contenders
from tests.bench.gguf_file import write_gguf
from tests.bench.quality import Quality
from tests.bench.rows import GOALS, SHORT, Workloads

OURS = "warmturn"
# A peer under this share of the fastest peer in a workload's first round sits the others out.
SHARE_TO_STAY = 0.85
WORKLOADS = {("int8", "Q8_0"): ["short", "medium", "long", "eight", "turns"], ("int4", "Q4_0"): ["int4"]}
# These take a second, in which the memory's speed on a shared machine can vary by half. All peers stay in.
BRIEF, ROUNDS_IF_BRIEF = {"short", "int4"}, 5


def bandwidth(threads):
    """Bytes a second, read by that many threads."""
    parts = np.array_split(np.ones(1 << 27, np.uint64), threads)
    with ThreadPoolExecutor(threads) as pool:
        seconds = []
        for _ in range(7):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - start)
    return (8 << 27) / min(seconds)


def race(workload, field, rounds, drops_slow=True):
    """Returns the samples by row and contender."""
    samples, names = defaultdict(lambda: defaultdict(list)), list(field)
    is_brief = workload.__name__ in BRIEF
    for number in range(rounds * ROUNDS_IF_BRIEF if is_brief else rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            time.sleep(0.3)  # the last contender's threads stop spinning
            for row, value in workload(field[name], number).items():
                samples[row][name].append(value)
        if drops_slow and not number and not is_brief:
            bars = {row: SHARE_TO_STAY * max(v[0] for n, v in by.items() if n != OURS) for row, by in samples.items()}
            names = [n for n in names if n == OURS or any(samples[row][n][0] >= bar for row, bar in bars.items())]
    return samples


def report(samples):
    ratios = {}
    for row, by_name in samples.items():
        medians = {name: statistics.median(values) for name, values in by_name.items()}
        cells = {name: f"{medians[name]:.1f} ({min(v):.1f}-{max(v):.1f})" for name, v in by_name.items()}
        best, *others = sorted((name for name in medians if name != OURS), key=medians.get, reverse=True)
        ratios[row], rest = medians[OURS] / medians[best], "; ".join(f"{name} {medians[name]:.1f}" for name in others)
        print(
            f"| {row} | {cells[OURS]} | {cells[best]} | {best} | {ratios[row]:.2f} | {GOALS[row][0]} | {rest} |",
            flush=True,
        )
    return ratios


def add_llama_servers(stack, weights, options, num_slots=8):
    return {
        f"{build}, flash {mode}": stack.enter_context(
            contenders.llama_server(weights, options.threads, mode, num_slots, is_native=build == "native")
        )
        for build in options.peers
        for mode in ("on", "off")
    }


def open_field(stack, checkpoint, scratch, options, precision, kind):
    weights = scratch / f"{checkpoint.name}-{kind}.gguf"
    write_gguf(checkpoint, weights, kind)
    field = {
        OURS: stack.enter_context(
            contenders.warmturn_server(checkpoint, scratch, options.threads, "--precision", precision)
        )
    }
    field |= add_llama_servers(stack, weights, options)
    if precision == "int4":
        field["genai"] = stack.enter_context(
            contenders.genai(checkpoint, scratch / f"{checkpoint.name}-genai", options.threads)
        )
    for contender in field.values():
        contender.complete(list(range(100, 140)), 8)
    return field, weights


def measure(checkpoint, scratch, options):
    """Prints a table, leaves its ratios in `options`, and returns whether every row reached its floor."""
    work, quality, ratios, notes = Workloads(checkpoint), Quality(checkpoint), {}, []
    print(
        f"\nTokens or turns a second: median (range) of {options.rounds} rounds, or {ROUNDS_IF_BRIEF} times as many\n"
    )
    print(f"| Row | warmturn | Fastest peer | Which | Ratio | Target | Other peers |\n{'|---' * 7}|")
    for (precision, kind), names in WORKLOADS.items():
        if not (workloads := [getattr(work, name) for name in names if name in (options.workloads or names)]):
            continue
        with ExitStack() as stack:
            field, weights = open_field(stack, checkpoint, scratch, options, precision, kind)
            notes.append(f"Mean KL: {precision} {quality.of_warmturn(field[OURS]):.4f}")
            if "native" in options.peers:
                notes[-1] += f", llama.cpp's {kind} {quality.of_native_peer(weights, scratch):.4f}"
            else:
                notes[-1] += f", {kind} weights in fp32 arithmetic {quality.of_gguf_weights(kind):.4f}"
            notes[-1] += f", genai {quality.of_genai(field['genai'], scratch):.4f}" if "genai" in field else ""
            for workload in workloads:
                ratios |= report(samples := race(workload, field, options.rounds))
                if SHORT in samples and (device := field[OURS].client.get_model().device) == "cpu":
                    read, most = (
                        statistics.median(samples[SHORT][OURS]) * weights.stat().st_size,
                        bandwidth(options.threads),
                    )
                    notes.append(
                        f"Decode reads {read / 1e9:.1f} GB/s, {read / most:.0%} of a measured {most / 1e9:.1f}"
                    )
                elif SHORT in samples:
                    notes.append(f"warmturn ran on {device}, and the peers on the CPU")
    print("\n" + "\n".join(notes))
    options.ratios[options.model] = ratios
    return all(ratio >= GOALS[row][1] for row, ratio in ratios.items())
