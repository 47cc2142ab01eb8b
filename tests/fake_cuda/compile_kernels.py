"""Compiles every kernel for a GPU, with no GPU: python -m ... CAPABILITY few|all. Prints a line of JSON for each."""

import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import triton

from warmturn_server.models.cache_specs import Heads
from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.compiler import nodes
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.runtime.cuda import operators
from warmturn_server.runtime.cuda.kernels.launch import compile_kernel

SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 120: 101_376}
BF16, FP16, FP8 = FloatType.BF16, FloatType.FP16, FloatType.FP8
NORMS = nodes.HeadNorms("q", "k", 1e-6)


def attend(heads, floats=BF16, kv_type=BF16, window=None, half_rotary=None, **more):
    node = nodes.Attention("out", "qkv", Heads(*heads), 0, 0, window, bool(window), "cos", "sin", **more)
    operators.attention(Graph(), node, floats, kv_type, 256, half_rotary or heads[2] // 2)


def multiply(width, columns, group, bias=""):
    operators.fp8_matmul(Graph(), "x", nodes.Matrix(width, columns, "w", bias, 8, "s", fp8_group=group), BF16)


def expand(has_fp8, takes_all):
    """Between them, the few take every branch of every kernel. The rest are other real models' sizes."""
    attend((32, 8, 128), kv_type=FP8, window=128, half_rotary=32, sinks="sinks", norms=NORMS)
    attend((16, 1, 512))
    operators.convolution(Graph(), nodes.Convolution("out", "x", tuple("abcd"), 0, 8192, True), BF16)
    operators.scan(Graph(), nodes.DeltaNet(*"oqdbgatn", 1e-6, 0, (32, 128, 128), 16), BF16)
    operators.scan(Graph(), nodes.Mamba(*"oqdat", 0, (64, 64, 128), 8), BF16)
    if has_fp8:
        multiply(14_336, 4096, 128)
        multiply(2880, 5120, 2880, "bias")
    if takes_all:
        for heads in ((32, 8, 128), (24, 4, 256), (64, 8, 64), (32, 32, 96), (9, 3, 64), (16, 1, 512), (4, 2, 16)):
            for floats, kv_type in [(BF16, BF16), (FP16, FP16), (BF16, FP8), (FP16, FP8)]:
                attend(heads, floats, kv_type)
        operators.convolution(Graph(), nodes.Convolution("out", "x", tuple("abc"), 0, 2048, False), FP16)
    if takes_all and has_fp8:
        multiply(4096, 28_672, 4096)
        multiply(64, 80, 32)


def describe(variant):
    binary = compile_kernel(variant, capability, SHARED_BYTES[capability])
    (name,) = set(re.findall(rb"\.text\.(\w+)", binary.cubin))
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.cubin)
        file.flush()
        listing = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-elf", "-res-usage", file.name], text=True
        )
    return {
        "kernel": variant.kernel,
        "is_named": name.decode() == binary.name,
        "num_extra_parameters": listing.count("EIATTR_KPARAM_INFO") - len(variant.types),
        "shared_bytes": binary.shared_bytes,
        "usage": re.search(r"REG:\d+ STACK:\d+", listing)[0],
    }


if __name__ == "__main__":
    capability, variants = int(sys.argv[1]), {}
    with mock.patch.object(
        operators, "add_node", lambda _, __, launches: variants.update({own.variant: None for own in launches})
    ):
        expand(capability >= 89, sys.argv[2] == "all")
    with ThreadPoolExecutor(2) as pool:
        for line in pool.map(describe, variants):
            print(json.dumps(line))
