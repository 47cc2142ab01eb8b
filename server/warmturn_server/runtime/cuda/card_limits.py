"""Measures the most that a GPU can copy and multiply."""

from typing import NamedTuple

import numpy as np

from warmturn_server.models.compiled_model import Device, FloatType
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.runtime.cuda.streams import compute_stream
from warmturn_server.runtime.memory import CacheMemory
from warmturn_server.runtime.providers import launch_options, open_small_session


class CardLimits(NamedTuple):
    """The bytes a second of a copy, counting reads and writes, and the operations a second of a matmul in fp16."""

    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, size: int) -> "CardLimits":
        """Times both, on square matrices of this size."""
        memory, stream, graph = CacheMemory(Device.CUDA), compute_stream(Device.CUDA), Graph()
        x, y = (memory.zeros([size, size], FloatType.FP16) for _ in range(2))
        # Zeros would draw less power, and so run at a higher clock.
        memory.write(
            x, 0, np.random.default_rng(0).standard_normal(size * size, np.float32).astype(np.float16).view(np.uint8)
        )
        square = graph.input("x", np.float16, [size, size])
        graph.node("Gemm", [square, square], [graph.output("y", np.float16, [size, size])], transB=1)
        session = open_small_session(graph.serialize(), Device.CUDA, stream)
        memory.bind(binding := session.io_binding(), x, "x")
        memory.bind(binding, y, as_output="y")
        num_bytes = x.tensor_size_in_bytes()
        copy_seconds = stream.time(lambda: stream.copy(y.data_ptr(), x.data_ptr(), num_bytes))
        matmul_seconds = stream.time(lambda: session.run_with_iobinding(binding, launch_options()))
        return cls(2 * num_bytes / copy_seconds, 2 * size**3 / matmul_seconds)
