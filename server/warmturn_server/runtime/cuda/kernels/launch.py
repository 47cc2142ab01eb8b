"""Compiles Triton kernels for this GPU, and adds the graph nodes that launch them (launch_operator.c).

Triton gets the architecture by name and the driver loads its output, so neither torch nor a C compiler is needed.
"""

import ctypes
import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warmturn_server.models.compiled_model import Device
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.runtime.cuda import streams

_MAX_TENSORS = 24  # as in launch_operator.c
_WARP_THREADS = 32
_TRITON_TYPES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4nv",
    "int8": "i8",
    "int32": "i32",
    "int64": "i64",
}
_plans: list[NDArray[np.int64]] = []  # which sessions refer to by address


class Pointer(NamedTuple):
    """The address of a graph's value, and the type that a kernel reads there."""

    name: str
    dtype: DTypeLike


class Size(NamedTuple):
    """A value's size along an axis, divided and rounded up."""

    name: str
    axis: int = 0
    divisor: int = 1


class Result(NamedTuple):
    """A matrix that a node allocates for its kernels to fill."""

    pointer: Pointer
    rows: Size | int
    columns: int


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel, which is named `module.function`. An argument that is None does not exist for it."""

    kernel: str
    grid: tuple[Size | int, Size | int, Size | int]
    arguments: Mapping[str, Pointer | Size | None]  # in the kernel's order
    constants: Mapping[str, float]
    warps: int = 4
    most_stages: int = 3  # of its pipeline. It gets as many as the GPU's shared memory holds
    rows: range = range(sys.maxsize)  # of the node's first input, for which it is made

    @property
    def variant(self) -> "Variant":
        """What the compiler has to know of it."""
        types = {name: _triton_type(value) for name, value in self.arguments.items() if value}
        absent = {name: None for name, value in self.arguments.items() if not value}
        constants = tuple({**absent, **self.constants}.items())
        return Variant(self.kernel, tuple(types.items()), constants, self.warps, self.most_stages)


class Variant(NamedTuple):
    """A kernel with its argument types and constants."""

    kernel: str
    types: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, float | None], ...]
    warps: int
    most_stages: int


class Binary(NamedTuple):
    """A compiled kernel."""

    cubin: bytes
    name: str
    shared_bytes: int


def add_node(graph: Graph, results: Sequence[Result], launches: Sequence[Launch]) -> str:
    """Adds a node that makes these launches in order, and returns its first result. The others are scratch memory."""
    outputs = [result.pointer.name for result in results]
    values = [value for launch in launches for value in (*launch.arguments.values(), *launch.grid)]
    names = dict.fromkeys(value.name for value in values if isinstance(value, Pointer | Size))
    inputs = [name for name in names if name not in outputs]
    tensors = [*inputs, *outputs]
    assert len(tensors) <= _MAX_TENSORS

    def encode(*items: Pointer | Size | int) -> list[int]:
        fields: list[int] = []
        for item in items:
            if isinstance(item, int):
                fields += -1, -1, item
            else:
                fields += tensors.index(item.name), *(item[1:] if isinstance(item, Size) else (-1, 1))
        return fields

    records, variants = [], list(dict.fromkeys(launch.variant for launch in launches))
    with ThreadPoolExecutor() as compilers:
        loaded = dict(zip(variants, compilers.map(_load, variants), strict=True))
    for launch in launches:
        function, shared_bytes = loaded[launch.variant]
        arguments = [value for value in launch.arguments.values() if value]
        header = function, launch.warps * _WARP_THREADS, shared_bytes, launch.rows.start, launch.rows.stop - 1
        unused = [0] * (_MAX_TENSORS - len(arguments))
        records += [*header, *encode(*launch.grid), len(arguments), *encode(*arguments, *unused)]
    shapes = [field for result in results for field in encode(result.rows, result.columns)]
    launch_kernel = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernel, ctypes.c_void_p).value or 0
    counts = len(inputs), len(outputs), len(launches)
    plan = _keep(launch_kernel, streams.compute_stream(Device.CUDA).handle, *counts, _keep(*shapes), _keep(*records))
    for result in results:
        graph.declare(result.pointer.name, result.pointer.dtype, [None, result.columns])
    return graph.node("warmturn::Launch", inputs, outputs, plan=plan)


def kernel_function(kernel: str) -> Any:
    """Returns Triton's function for a name such as `attention.attend`."""
    module, _, name = kernel.partition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def compile_kernel(variant: Variant, capability: int, most_shared_bytes: int) -> Binary:
    """Compiles a kernel for a compute capability such as 90, or finds it in the folder `TRITON_CACHE_DIR`."""
    function = kernel_function(variant.kernel)
    import triton  # only the `gpu` extra installs it

    types, constants = dict(variant.types), dict(variant.constants)
    assert [name for name in function.arg_names if name in types] == list(types), "the arguments are out of order"
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if kind.startswith("*")}
    source = triton.compiler.ASTSource(function, signature, constants, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", capability, _WARP_THREADS)
    for stages in range(variant.most_stages, 0, -1):
        built = triton.compile(
            source, target, {"num_warps": variant.warps, "num_stages": stages, "enable_fp_fusion": True}
        )
        assert not built.metadata.global_scratch_size
        if built.metadata.shared <= most_shared_bytes:
            return Binary(built.asm["cubin"], built.metadata.name, built.metadata.shared)
    raise ValueError(f"{variant.kernel} needs {built.metadata.shared} bytes of shared memory, which this GPU lacks")


@functools.cache
def _load(variant: Variant) -> tuple[int, int]:
    """Returns a kernel's handle in the driver, and its shared memory."""
    major, minor = streams.compute_capability()
    binary = compile_kernel(variant, 10 * major + minor, streams.device_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
    return streams.load_function(*binary), binary.shared_bytes


def _triton_type(value: Pointer | Size) -> str:
    return f"*{_TRITON_TYPES[np.dtype(value.dtype).name]}" if isinstance(value, Pointer) else "i32"


def _keep(*fields: int) -> int:
    _plans.append(np.array(fields, np.int64))
    return int(_plans[-1].ctypes.data)
