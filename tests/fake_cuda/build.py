"""Builds stand-in CUDA libraries, so that the real onnxruntime-gpu wheel opens CUDA sessions without a GPU.

Node placement, validation on the host and copies are real. Kernels do nothing, so outputs mean nothing.
"""

import collections
import os
import subprocess
from pathlib import Path

GPU_WHEEL = Path(__file__).parents[2] / "build/gpu-wheel"
SOURCES = {"libcudart.so.13": "cudart.c", "libcuda.so.1": "driver.c"}
RETURNS_A_HANDLE = {"cublasCreate_v2", "cublasLtCreate", "cudnnCreate"}


def build(wheel, folder):
    """`wheel` is where the GPU wheel is unpacked. Returns the libraries' paths."""
    libraries = []
    for library, names in _imported_symbols(wheel).items():
        runtime = [Path(__file__).with_name(SOURCES[library])] if library in SOURCES else []
        link = ["-o", folder / library, f"-Wl,-soname,{library}", "-Wl,--default-symver"]
        source = "".join(map(_no_op, sorted(names)))
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", *runtime, *link], input=source, text=True, check=True)
        libraries.append(folder / library)
    return libraries


def with_interpreter(stand_in):
    """Returns the environment in which the stand-in computes: see interpreter.py."""
    paths = [stand_in["PYTHONPATH"], Path(__file__).with_name("site"), Path(__file__).parents[2]]
    return stand_in | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "TRITON_INTERPRET": "1"}


def with_cudnn(stand_in, folder):
    """Returns the environment with a cuDNN that gives only a handle, which an encoder's attention asks for."""
    source = "".join(map(_no_op, ["cudnnCreate", "cudnnSetStream", "cudnnDestroy", "cudnnGetVersion"]))
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcudnn.so"], input=source, text=True, check=True
    )
    return stand_in | {"LD_LIBRARY_PATH": str(folder)}


def stand_in_environment(folder):
    """Builds the libraries, and returns the environment in which a process runs the real GPU wheel over them."""
    assert GPU_WHEEL.exists(), "`make test-integration` unpacks the GPU wheel"
    paths = [GPU_WHEEL, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "LD_PRELOAD": " ".join(map(str, build(GPU_WHEEL, folder))),
        "WARMTURN_DEVICE": "auto",
    }


def _imported_symbols(wheel):
    provider = wheel / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    symbols = collections.defaultdict(set, {"libcurand.so.10": set()})
    for line in subprocess.check_output(["nm", "-Du", provider], text=True).splitlines():
        name, _, library = line.split()[-1].partition("@")
        if library.startswith("libcu"):
            symbols[library].add(name)
        elif not library and name.startswith("cu"):
            symbols["libcuda.so.1"].add(name)
    return symbols


def _no_op(name):
    body = "(long *handle) { *handle = 1; return 0; }" if name in RETURNS_A_HANDLE else "() { return 0; }"
    return f"__attribute__((weak)) long {name}{body}\n"
