"""What the machine can read and multiply in a second, and from that the least time that a model's steps can take."""

import ctypes
import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Steps(NamedTuple):
    """Equal steps of a model, each with `rows` tokens in all for `sequences` sequences of about this `context`."""

    count: int
    rows: int
    context: float
    sequences: int = 1


class Machine:
    def __init__(self, threads, scratch):
        source, built = Path(__file__).with_name("machine_limits.c"), scratch / "machine_limits.so"
        is_held = os.environ.get("WARMTURN_CPU_VECTORS") == "avx2"
        flags = ["-mavx2", "-mfma"] if is_held else ["-march=native", "-mtune=skylake"]  # which fuses all it can
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", *flags, source, "-o", built], check=True)
        loops, parts = ctypes.CDLL(built), np.array_split(np.ones(1 << 30, np.uint8), threads)

        def rate(loop):
            loop.restype, start = ctypes.c_double, time.perf_counter()
            amounts = pool.map(lambda part: loop(part.ctypes, ctypes.c_size_t(part.size // 64 * 64)), parts)
            return sum(amounts) / (time.perf_counter() - start)

        # They take turns, so that a busy moment of the host spoils one round of each and not all of one.
        names = "read_memory", "multiply_fp32", "multiply_int8", "multiply_int8_otherwise"
        with ThreadPoolExecutor(threads) as pool:
            best = np.max([[rate(loops[name]) for name in names] for _ in range(25)], axis=0)
        self.bandwidth, self.fp32, self.int8 = best[0], best[1], max(best[2:])

    def __str__(self):
        return (
            f"The machine reads {self.bandwidth / 1e9:.1f} GB/s. It does {self.int8 / 1e9:.0f} G multiply-adds "
            f"a second in int8 and {self.fp32 / 1e9:.0f} G in fp32"
        )

    def least_seconds(self, checkpoint, weight_bytes, work):
        """A step reads the weights and the fp16 caches, or multiplies, whichever takes longer. Attention is in fp32."""
        config = json.loads((checkpoint / "config.json").read_text())
        width, layers = config["hidden_size"], config["num_hidden_layers"]
        kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
        body, head = (
            layers * width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"]),
            width * config["vocab_size"],
        )

        def seconds(steps):
            reading = (weight_bytes + steps.sequences * steps.context * layers * kv_width * 4) / self.bandwidth
            attending = steps.rows * steps.context * layers * width * 2 / self.fp32
            return steps.count * max(reading, (steps.rows * body + steps.sequences * head) / self.int8 + attending)

        return sum(map(seconds, work))
