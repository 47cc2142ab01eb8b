"""Our C library for CPUs: paged attention, quantized matmuls and experts, a gated delta net, and a sampler."""

import ctypes
from collections.abc import Callable
from pathlib import Path

from warmturn_server.runtime.cpu.kernels.build import LIBRARY_NAME, SOURCES, source_hash

LIBRARY = SOURCES / LIBRARY_NAME

# The logits' address and count, 1 / temperature, top-p, min-p and a random number give an index.
NativeSampler = Callable[[int, int, float, float, float, float], int]


def why_unavailable() -> str | None:
    """Returns why the library cannot be used, or None if it can."""
    if not LIBRARY.exists():
        return "the CPU paged-attention operator was not built (reinstall warmturn with a C compiler on the PATH)"
    try:
        library = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        return f"the CPU paged-attention operator does not load: {error}"
    if _built_from(library) != source_hash():
        return "the CPU paged-attention operator was built from older sources (reinstall warmturn)"
    return None


def _built_from(library: ctypes.CDLL) -> str | None:
    try:
        return ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(library, "warmturn_source_hash"))).decode()
    except ValueError:  # it has no such symbol
        return None


def vector_paths() -> list[str]:
    """Returns the instruction sets that the library has kernels for and this processor has, fastest first."""
    path_name = ctypes.CDLL(str(LIBRARY)).warmturn_vector_path
    path_name.restype = ctypes.c_char_p
    names: list[str] = []
    while name := path_name(len(names)):
        names.append(name.decode())
    return names


def has_matmul() -> bool:
    """Returns whether this processor can run our quantized matmul."""
    return bool(ctypes.CDLL(str(LIBRARY)).warmturn_has_matmul())


def sampler(library: Path | None = None) -> NativeSampler | None:
    """Returns the C sampler, if it was built. A call keeps the GIL, as it is shorter than the wait to regain it."""
    if why_unavailable():
        return None
    find = ctypes.CDLL(str(library or LIBRARY)).warmturn_sampler
    find.restype = ctypes.c_void_p
    arguments = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_float, ctypes.c_double, ctypes.c_float, ctypes.c_double
    return ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *arguments)(address) if (address := find()) else None
