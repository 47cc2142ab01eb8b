"""Decoding from one Q4_K_M file, beside the peers with that same file."""

from contextlib import ExitStack

from tests.bench import contenders, gguf_file, speed
from tests.bench.rows import Workloads


def measure(checkpoint, scratch, options):
    if options.model != speed.LARGE_MODEL:
        return True
    file, work = gguf_file.of(checkpoint, options.model, "Q4_K_M"), Workloads(checkpoint)
    with ExitStack() as stack:
        field = {speed.OURS: stack.enter_context(contenders.warmturn_server(file, scratch, options.threads))}
        speed.warm_up(field := field | speed.add_peers(stack, file, checkpoint, options, num_slots=1))
        print(f"\n{file.name}, in tokens a second: median (range) of {options.rounds} rounds\n\n{speed.HEADER}")
        samples = speed.race(work.k_quant, field, options.rounds, drops_slow=False)
        return speed.report(samples, checkpoint, file.stat().st_size, options)
