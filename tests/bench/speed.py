"""warmturn beside its peers, each through its own API, taking turns."""

import math
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

import onnx

from tests.bench import contenders, gguf_file
from tests.bench.quality import Quality
from tests.bench.rows import GOALS, WORK, Workloads

OURS = "warmturn"
# A peer under this share of the fastest peer in a workload's first round sits the others out.
SHARE_TO_STAY = 0.85
# By our precision and the peers' kind of GGUF file. The large model would take hours for all the rows, and the small
# ones are too narrow for Q4_K_M.
WORKLOADS = {("int8", "Q8_0"): ["short", "medium", "long", "eight", "turns"], ("int4", "Q4_0"): ["int4"]}
LARGE_MODEL, LARGE_WORKLOADS = "1.7B", {("int8", "Q8_0"): ["short", "medium"], ("int4", "Q4_K_M"): ["int4_k"]}
# These take a second or two, in which the memory's speed on a shared machine can vary by half. All peers stay in.
BRIEF, ROUNDS_IF_BRIEF = {"short", "int4", "int4_k"}, 3
HEADER = f"| Row | warmturn | Of the limit | Fastest peer | Which | Ratio | Target | Other peers |\n{'|---' * 8}|"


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


def report(samples, checkpoint, weight_bytes, options):
    """Prints the rows, leaves their ratios in `options`, and returns whether each has reached its floor."""
    ratios = options.ratios.setdefault(options.model, {})
    for row, by_name in samples.items():
        medians = {name: statistics.median(values) for name, values in by_name.items()}
        cells = {name: f"{medians[name]:.1f} ({min(v):.1f}-{max(v):.1f})" for name, v in by_name.items()}
        best, *others = sorted((name for name in medians if name != OURS), key=medians.get, reverse=True)
        ratios[row], rest = medians[OURS] / medians[best], "; ".join(f"{name} {medians[name]:.1f}" for name in others)
        count, work = WORK[row]
        share = medians[OURS] * options.machine.least_seconds(checkpoint, weight_bytes, work) / count
        line = row, cells[OURS], f"{share:.0%}", cells[best], best, f"{ratios[row]:.2f}", str(GOALS[row][0]), rest
        print(f"| {' | '.join(line)} |", flush=True)
    return all(ratios[row] >= GOALS[row][1] for row in samples)


def add_peers(stack, weights, checkpoint, options, num_slots):
    field = {
        f"{build}, flash {mode}": stack.enter_context(
            contenders.llama_server(weights, options.threads, mode, num_slots, is_native=build == "native")
        )
        for build in options.peers
        if build != "openvino"
        for mode in ("on", "off")
    }
    if "openvino" in options.peers:
        field["OpenVINO"] = stack.enter_context(contenders.openvino(weights, checkpoint, options.threads))
    return field


def warm_up(field):
    for contender in field.values():
        contender.complete(list(range(100, 140)), 8)


def our_weight_bytes(contender, scratch):
    """What a step reads: the compiled matrices, with their scales and offsets in 16 bits."""
    graph = scratch / "models" / contender.client.get_model().fingerprint / "reference.onnx"
    tensors = onnx.load(graph, load_external_data=False).graph.initializer
    sizes = {"levels": 1, "scales": 2, "offsets": 2}
    return sum(math.prod(tensor.dims) * sizes.get(tensor.name.rpartition(".")[2], 0) for tensor in tensors)


def measure(checkpoint, scratch, options):
    is_large = options.model == LARGE_MODEL
    work, quality, notes, met = Workloads(checkpoint, 32 if is_large else 128), Quality(checkpoint), [], True
    rounds = f"{options.rounds} rounds, or {ROUNDS_IF_BRIEF} times as many"
    print(f"\nTokens or turns a second: median (range) of {rounds}\n\n{HEADER}")
    for (precision, kind), names in (LARGE_WORKLOADS if is_large else WORKLOADS).items():
        if not (workloads := [getattr(work, name) for name in names if name in (options.workloads or names)]):
            continue
        weights = gguf_file.of(checkpoint, options.model, kind)
        with ExitStack() as stack:
            server = contenders.warmturn_server(checkpoint, scratch, options.threads, "--precision", precision)
            field = {OURS: (ours := stack.enter_context(server))}
            field |= add_peers(stack, weights, checkpoint, options, 1 if is_large else 8)
            warm_up(field)
            theirs = quality.of_native_peer(weights, scratch, options.threads)
            notes.append(f"Mean KL on prose and code: {precision} {quality.of_warmturn(ours)}; {kind} {theirs}")
            if kind == "Q4_0":
                server = contenders.genai(checkpoint, scratch / f"{checkpoint.name}-genai", options.threads)
                field["genai"] = stack.enter_context(server)
                notes[-1] += f"; genai {quality.of_genai(field['genai'], scratch)}"
            size = our_weight_bytes(ours, scratch)
            notes[-1] += f". Weights: {size / 1e6:,.0f} MB against {weights.stat().st_size / 1e6:,.0f}"
            if (device := ours.client.get_model().device) != "cpu":
                notes.append(f"warmturn ran on {device}, and the peers on the CPU, whose limits these are")
            for workload in workloads:
                met &= report(race(workload, field, options.rounds), checkpoint, size, options)
    print("\n" + "\n".join(notes), flush=True)
    return met
