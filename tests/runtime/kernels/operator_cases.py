"""The CPU operator beside a plain numpy version of it.

As a program, it runs every case against a given library:
python -m tests.runtime.kernels.operator_cases LIBRARY [overrun]
"""

import itertools
import os
import sys

import numpy as np
import onnx
import onnxruntime as ort

from tests.runtime.kernels import delta_net_cases, matmul_cases, sampling_cases
from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.runtime.cpu import kernels

BLOCK = 16
# (cached, new) tokens of each sequence: on, before and after the edges of blocks, spans and tasks.
RAGGED = [(0, 1), (15, 1), (16, 1), (0, 16), (15, 2), (63, 1), (64, 1), (5, 0), (30, 35), (0, 70), (127, 3), (200, 1)]
RAGGED += [(127, 1), (128, 1), (250, 20)]
WINDOWS = [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 130, 1000]
SHAPES = [*itertools.product((64, 128, 256), range(1, 9)), (16, 2), (80, 3), (96, 4), (176, 5), (32, 50), (512, 4)]


class Case:
    """A batch with scattered blocks, in pools that are full of NaN wherever nothing was stored."""

    def __init__(
        self, head_size=64, group=3, kv_type="fp32", lengths=RAGGED, kv_heads=2, window=-1, rotary=1, sinks=False
    ):
        self.window = window
        self.random = np.random.default_rng(head_size * 100 + group)
        self.head_size, self.heads, self.kv_heads, self.lengths = head_size, group * kv_heads, kv_heads, lengths
        self.dtype = FloatType(kv_type).dtype
        totals = [past + new for past, new in lengths]
        counts = [-(-total // BLOCK) for total in totals]
        free = iter(self.random.permutation(sum(counts)))
        self.table = np.full((len(lengths), max(counts)), -1, np.int32)
        for row, count in zip(self.table, counts, strict=True):
            row[:count] = list(itertools.islice(free, count))
        angles = np.outer(np.arange(max(totals)), self.random.uniform(0, 1, int(rotary * head_size) // 2))
        self.cos, self.sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        self.qkv = [self.random.normal(size=(n, self.heads + 2 * kv_heads, head_size)).astype("f4") for n in totals]
        self.inputs = {
            "qkv": np.concatenate([qkv[past:] for qkv, (past, _) in zip(self.qkv, lengths, strict=True)]).reshape(
                -1, (self.heads + 2 * kv_heads) * head_size
            ),
            "keys": np.full((sum(counts), kv_heads, head_size, BLOCK), np.nan, self.dtype),
            "values": np.full((sum(counts), kv_heads, BLOCK, head_size), np.nan, self.dtype),
            "starts": np.cumsum([0] + [new for _, new in lengths], dtype=np.int32),
            "past": np.array([past for past, _ in lengths], np.int32),
            "table": self.table.copy(),
            "cos": self.cos,
            "sin": self.sin,
        }
        if sinks:
            self.inputs["sinks"] = self.random.normal(1, 3, self.heads).astype(np.float32)
        self.store([past for past, _ in lengths], self.inputs["keys"], self.inputs["values"])

    def split(self, sequence):
        """Rotated queries, and keys and values as the cache holds them."""
        q, k, v = np.split(self.qkv[sequence], [self.heads, self.heads + self.kv_heads], axis=1)
        cos, sin = self.cos[: len(q), None], self.sin[: len(q), None]

        def rotate(x):
            low, high, rest = np.split(x, [cos.shape[2], 2 * cos.shape[2]], axis=2)
            return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=2)

        return rotate(q), rotate(k).astype(self.dtype), v.astype(self.dtype)

    def store(self, counts, keys, values):
        for sequence, count in enumerate(counts):
            _, k, v = self.split(sequence)
            blocks, slots = self.table[sequence, np.arange(count) // BLOCK], np.arange(count) % BLOCK
            keys[blocks, :, :, slots], values[blocks, :, slots] = k[:count], v[:count]

    def expected_output(self):
        rows = []
        for sequence, (past, new) in enumerate(self.lengths):
            q, k, v = (x.astype(np.float64).swapaxes(0, 1) for x in self.split(sequence))
            k, v = (np.repeat(x, self.heads // self.kv_heads, axis=0) for x in (k, v))
            scores = q[:, past:] @ k.swapaxes(1, 2) / np.sqrt(self.head_size)
            weights = np.exp(scores) * np.tri(new, past + new, past)
            if self.window > 0:
                weights *= 1 - np.tri(new, past + new, past - self.window)
            sinks = np.exp(self.inputs["sinks"])[:, None, None] if "sinks" in self.inputs else 0
            mixed = weights / (weights.sum(axis=2, keepdims=True) + sinks) @ v
            rows.append(mixed.swapaxes(0, 1).reshape(new, self.heads * self.head_size))
        return np.concatenate(rows)

    def run(self, library=kernels.LIBRARY, claimed_shapes=None, threads=2):
        graph = Graph()
        for name, array in self.inputs.items():
            graph.input(name, array.dtype, [f"{name}{axis}" for axis in range(array.ndim)])
        output = [graph.output("output", np.float32, ["tokens", "width"])]
        attributes = {"num_heads": self.heads, "kv_num_heads": self.kv_heads, "local_window_size": self.window}
        graph.node("warmturn::PagedAttention", list(self.inputs), output, threads=threads, **attributes)
        options = ort.SessionOptions()
        options.enable_cpu_mem_arena = False  # an arena would hide overruns from AddressSanitizer
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        options.register_custom_ops_library(str(library))
        session = ort.InferenceSession(graph.serialize(), options, ["CPUExecutionProvider"])
        binding = session.io_binding()
        for name, array in self.inputs.items():
            shape = (claimed_shapes or {}).get(name, array.shape)
            binding.bind_input(
                name, "cpu", 0, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), shape, array.ctypes.data
            )
        binding.bind_output("output")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    def check(self, library=kernels.LIBRARY):
        # A fused multiply-add can move a rotated key across a rounding boundary of the cache's type.
        last_bit = {"float32": 1e-6, "float16": 2**-10, "bfloat16": 2**-7}[self.dtype.name]
        np.testing.assert_allclose(self.run(library), self.expected_output(), atol=max(2e-5, last_bit / 2))
        keys, values = (np.full_like(self.inputs[name], np.nan) for name in ("keys", "values"))
        self.store([past + new for past, new in self.lengths], keys, values)
        np.testing.assert_allclose(self.inputs["keys"].astype("f4"), keys.astype("f4"), rtol=last_bit, atol=1e-6)
        np.testing.assert_array_equal(self.inputs["values"].astype("f4"), values.astype("f4"))


def _set(name, index, value):
    return lambda inputs: inputs[name].__setitem__(index, value)


def _cut(name, *index):
    return lambda inputs: inputs.update({name: inputs[name][index].copy()})


BAD_INPUTS = {
    "unmapped block": (_set("table", (-1, 5), -1), "names a block outside"),
    "block just past the pool": (lambda x: _set("table", (0, 0), len(x["keys"]))(x), "names a block outside"),
    "huge block": (_set("table", (2, 1), 2**31 - 1), "names a block outside"),
    "narrow table": (_cut("table", slice(None), slice(12)), "too narrow"),
    "short table": (_cut("table", slice(3)), "disagree on the number of sequences"),
    "negative past": (_set("past", 1, -1), "must not be negative"),
    "huge past": (_set("past", 1, 2**31 - 1), "longer than cos_cache"),
    "falling starts": (_set("starts", 2, 0), "must not decrease"),
    "starts past the tokens": (_set("starts", -1, 9999), "from 0 to the number of tokens"),
    "short sin": (_cut("sin", slice(5)), "cos_cache and sin_cache"),
    "too few sinks": (lambda x: x.update(sinks=np.zeros(2, np.float32)), "head_sink must be"),
    "small value pool": (_cut("values", slice(2)), "value_cache must be"),
    "narrow qkv": (_cut("qkv", slice(None), slice(64)), "packed query, key and value"),
    "mixed types": (lambda x: x.update(values=x["values"].astype(np.float16)), "must both be"),
}


def refusal(name, library=kernels.LIBRARY):
    """The error for a bad input, after checking that the caches were left alone."""
    case = Case()
    BAD_INPUTS[name][0](case.inputs)
    before = case.inputs["keys"].tobytes()
    try:
        case.run(library)
    except RuntimeError as error:
        assert case.inputs["keys"].tobytes() == before
        return str(error)
    return "accepted"


if __name__ == "__main__":
    if sys.argv[2:] == ["overrun"]:  # a pool that is smaller than it claims, to prove that the sanitizer is awake
        planted = Case(lengths=[(0, 40)])
        claimed = {"keys": planted.inputs["keys"].shape}
        planted.inputs["keys"] = planted.inputs["keys"][:2].copy()
        planted.run(sys.argv[1], claimed)
        sys.exit()
    for path in kernels.vector_paths():
        os.environ["WARMTURN_CPU_VECTORS"] = path
        for (head_size, group), kv_type in zip(SHAPES, itertools.cycle(["fp32", "fp16", "bf16"])):
            Case(head_size, group, kv_type).check(sys.argv[1])
        for window in WINDOWS:
            Case(window=window).check(sys.argv[1])
        Case(window=17, rotary=0.25, sinks=True).check(sys.argv[1])
        Case(lengths=[(1500, 1), (890, 20)], kv_type="fp16", kv_heads=1).check(sys.argv[1])  # split among the threads
        for shape in delta_net_cases.SHAPES:
            delta_net_cases.Case(*shape).check(sys.argv[1])
        for case in sampling_cases.CASES:
            sampling_cases.check(kernels.sampler(sys.argv[1]), *case)
        if kernels.has_matmul():
            for case in matmul_cases.CASES:
                matmul_cases.QuantizedLinear(*case, sys.argv[1]).check()
            for case in matmul_cases.MIXTURES:
                matmul_cases.Mixture(*case, sys.argv[1]).check()
            matmul_cases.Layer(200, 8, sys.argv[1]).check()
    for name, (_, message) in BAD_INPUTS.items():
        assert message in refusal(name, sys.argv[1])
    print("all cases ran")
