"""ONNX Runtime custom operators for the CPU: paged attention (attention.h) and quantized products (matmul.h)."""

import ctypes

from warmturn_server.runtime.cpu_operator.build import LIBRARY_NAME, SOURCES

LIBRARY = SOURCES / LIBRARY_NAME


def why_unavailable() -> str | None:
    if not LIBRARY.exists():
        return "the CPU paged-attention operator was not built (reinstall warmturn with a C compiler on the PATH)"
    try:
        ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        return f"the CPU paged-attention operator does not load: {error}"
    return None


def vector_paths() -> list[str]:
    """The operator's vector paths that this processor can run, fastest first."""
    path_name = ctypes.CDLL(str(LIBRARY)).warmturn_vector_path
    path_name.restype = ctypes.c_char_p
    names: list[str] = []
    while name := path_name(len(names)):
        names.append(name.decode())
    return names


def has_matmul() -> bool:
    """Whether this processor can run `PackedMatMul`."""
    return bool(ctypes.CDLL(str(LIBRARY)).warmturn_has_matmul())
