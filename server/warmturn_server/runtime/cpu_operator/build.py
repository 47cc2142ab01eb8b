"""Compiles the operator. Uses the standard library alone, since it runs while the package is built."""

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
_X86_PATHS = {"avx512": ["-mavx512f", "-mfma"], "avx2": ["-mavx2", "-mfma", "-mf16c"]}


class BuildError(Exception):
    """There is no C compiler, or it failed."""


def build(folder: Path, extra_flags: Sequence[str] = ()) -> Path:
    """Writes the library into `folder`, with attention.c compiled once for each vector path."""
    compiler = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, *extra_flags]
    paths = {"portable": [], **(_X86_PATHS if platform.machine() == "x86_64" else {})}
    with TemporaryDirectory(dir=folder) as scratch:
        objects = {name: f"{scratch}/{name}.o" for name in paths}
        for name, flags in paths.items():
            _run([*compiler, *flags, f"-DVECTOR_PATH={name}", "-c", str(SOURCES / "attention.c"), "-o", objects[name]])
        if "avx512" in paths:
            objects["matmul"] = f"{scratch}/matmul.o"
            _run(
                [*compiler, *paths["avx512"], "-mavx512vnni", "-c", str(SOURCES / "matmul.c"), "-o", objects["matmul"]]
            )
            compiler.append("-DHAS_MATMUL")
        built = Path(scratch, LIBRARY_NAME)
        sources = [str(SOURCES / name) for name in ("library.c", "attention_operator.c", "matmul_operator.c")]
        _run([*compiler, "-shared", *sources, *objects.values(), "-lm", "-o", str(built)])
        return built.replace(folder / LIBRARY_NAME)


def _run(command: list[str]) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"cannot run the C compiler {command[0]}: {error.strerror}") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} failed: {error.stderr}") from error
