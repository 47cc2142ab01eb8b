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

        def rate(loop, arguments=lambda part: ()):
            loop.restype, rates = ctypes.c_double, []
            with ThreadPoolExecutor(threads) as pool:
                for _ in range(15):
                    start = time.perf_counter()
                    rates.append(
                        sum(pool.map(lambda part: loop(*arguments(part)), parts)) / (time.perf_counter() - start)
                    )
            return max(rates)

        self.bandwidth = rate(loops.read_memory, lambda part: (part.ctypes, ctypes.c_size_t(part.size // 64 * 64)))
        self.int8, self.fp32 = (
            max(rate(loops.multiply_int8), rate(loops.multiply_int8_otherwise)),
            rate(loops.multiply_fp32),
        )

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
