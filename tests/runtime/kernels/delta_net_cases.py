"""Our gated delta net beside numpy. Also run under the sanitizers."""

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import Device, FloatType, Precision, Target
from warmturn_server.models.compiler import nodes
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.runtime.cpu import kernels
from warmturn_server.runtime.cpu.backend import CpuBackend

# Key heads and their size, then value heads and theirs.
SHAPES = [(1, 16, 1, 16), (2, 128, 4, 128), (1, 256, 3, 80)]


class Case:
    def __init__(self, key_heads, key_size, heads, value_size):
        random, self._sizes = np.random.default_rng(0), (key_heads, key_size, heads, value_size)
        shapes = {"qkv": (41, 2 * key_heads * key_size + heads * value_size), "decay": (41, heads), "beta": (41, heads)}
        shapes |= {"gate": (41, heads * value_size), "a_log": (heads,), "dt_bias": (heads,), "gain": (value_size,)}
        self._names = list(shapes)
        shapes["past_matrices.0"] = 7, heads, key_size, value_size
        self.inputs = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
        self.inputs["decay"][[5, 9]] = [[200], [-200]]
        self.inputs["state_starts"] = np.array([0, 1, 38, 41], np.int32)
        # The last sequence keeps its state after each token, as one with drafts does.
        self.inputs |= {"conv_read_slots": np.array([2, 0, 2]), "state_write_slots": np.array([6, *[1] * 37, 3, 5, 4])}

    def run(self, library=kernels.LIBRARY):
        graph, (_, key_size, heads, value_size) = Graph(), self._sizes
        names = [graph.input(name, np.float32, [None] * self.inputs[name].ndim) for name in self._names]
        mixed = nodes.add(graph, nodes.DeltaNet("mixed", *names, 0.01, 0, (heads, value_size, key_size)))
        graph.node("Identity", [mixed], [graph.output("output", np.float32, [None, None])])
        options = ort.SessionOptions()
        options.enable_cpu_mem_arena, options.intra_op_num_threads, options.log_severity_level = False, 2, 4
        options.register_custom_ops_library(str(library))
        model = CpuBackend(Target(Device.CPU, Precision.FP32), FloatType.FP32, options).expand(graph.proto(), None)
        return ort.InferenceSession(model.SerializeToString(), options).run(None, self.inputs)[0]

    def check(self, library=kernels.LIBRARY):
        (key_heads, key_size, heads, _), x = self._sizes, {n: value.astype(float) for n, value in self.inputs.items()}
        q, k, v = np.split(x["qkv"], [key_heads * key_size, 2 * key_heads * key_size], axis=1)
        q, k = (np.repeat(part.reshape(41, key_heads, -1), heads // key_heads, axis=1) for part in (q, k))
        q, k = (part / np.linalg.norm(part, axis=2, keepdims=True) for part in (q, k))
        decay, beta = (
            np.exp(-np.exp(x["a_log"]) * np.logaddexp(0, x["decay"] + x["dt_bias"])),
            1 / (1 + np.exp(-x["beta"])),
        )
        pool, rows = x["past_matrices.0"], []
        for read, tokens in [(2, range(1)), (0, range(1, 38)), (2, range(38, 41))]:
            state = pool[read].copy()
            for t in tokens:
                state *= decay[t, :, None, None]
                change = beta[t, :, None] * (v[t].reshape(heads, -1) - np.einsum("hk,hkv->hv", k[t], state))
                state += k[t, :, :, None] * change[:, None]
                pool[self.inputs["state_write_slots"][t]] = state
                mixed = np.einsum("hk,hkv->hv", q[t], state) / key_size**0.5
                rows.append((mixed / np.sqrt(np.mean(mixed**2, axis=1, keepdims=True) + 0.01) * x["gain"]).ravel())
        np.testing.assert_allclose(self.run(library), rows * x["gate"] / (1 + np.exp(-x["gate"])), atol=1e-4)
        np.testing.assert_allclose(self.inputs["past_matrices.0"], pool, atol=1e-5)
