"""Compiles the C library. It uses only the standard library, since it runs while the package is built."""

import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

SOURCES = Path(__file__).parent
LIBRARY_NAME = "libwarmturn_ops.so"
_FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
_GPU_OPERATOR = "../../cuda/kernels/launch_operator.c"
_COMMON = [
    "library.c",
    "paths.c",
    "attention_operator.c",
    "attention_plan.c",
    "chain.c",
    "chain_operator.c",
    "experts_operator.c",
    "delta_net_operator.c",
    _GPU_OPERATOR,
]
_AVX512, _AVX2 = ["-mavx512f", "-mfma"], ["-mavx2", "-mfma", "-mf16c"]
_ON_EVERY_PATH = "attention", "sampling", "delta_net"
# The flags for each file and vector path.
_PORTABLE_KERNELS: dict[tuple[str, str], list[str]] = {(name, "portable"): [] for name in _ON_EVERY_PATH}
_X86_KERNELS = {
    **{(name, "avx2"): _AVX2 for name in (*_ON_EVERY_PATH, "matmul")},
    **{(name, "avx512"): _AVX512 for name in _ON_EVERY_PATH},
    ("matmul", "avx512"): [*_AVX512, "-mavx512vnni"],
}


class BuildError(Exception):
    """There is no C compiler, or it failed."""


def source_hash() -> str:
    """Returns a digest of the C sources and of this file, which has the compiler's flags."""
    paths = [*sorted(SOURCES.glob("*.[ch]")), SOURCES / _GPU_OPERATOR, Path(__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def build(folder: Path, extra_flags: Sequence[str] = ()) -> Path:
    """Compiles the library into `folder`, and returns its path."""
    compiler = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, f'-DSOURCE_HASH="{source_hash()}"', *extra_flags]
    kernels = _PORTABLE_KERNELS | (_X86_KERNELS if platform.machine() == "x86_64" else {})
    with TemporaryDirectory(dir=folder) as scratch:
        objects = []
        for (name, path), flags in kernels.items():
            objects.append(f"{scratch}/{name}-{path}.o")
            _run([*compiler, *flags, f"-DVECTOR_PATH={path}", "-c", str(SOURCES / f"{name}.c"), "-o", objects[-1]])
        built = Path(scratch, LIBRARY_NAME)
        _run([*compiler, "-shared", *(str(SOURCES / name) for name in _COMMON), *objects, "-lm", "-o", str(built)])
        return built.replace(folder / LIBRARY_NAME)


def _run(command: list[str]) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"cannot run the C compiler {command[0]}: {error.strerror}") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} failed: {error.stderr}") from error
