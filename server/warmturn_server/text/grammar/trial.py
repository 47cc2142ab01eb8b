"""A script that compiles the grammar on its standard input, and prints JSON with the error, time and memory.

A chain of `$ref`s can overflow llguidance's stack, and a short schema can take it hours and gigabytes. Neither could
be stopped in a thread of the server, so each new grammar is tried in this process first.
"""

import json
import resource
import sys
import threading
import time
from pathlib import Path

import llguidance

CPU_SECONDS = 5
_MEMORY_BYTES = 512 << 20
TOO_COMPLEX = (
    f"it is too complex: its references go too deep, or it needs over {CPU_SECONDS} seconds "
    f"or {_MEMORY_BYTES >> 20} MiB to compile"
)
_STACK_BYTES = 1 << 20  # well under that of the server's threads
QUIET = llguidance.LLParserLimits(verbose_errors=False)


def _resident_bytes() -> int:
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * resource.getpagesize() if statm.exists() else 0


def _compile() -> None:
    before = _resident_bytes()
    matcher = llguidance.LLMatcher(
        llguidance.LLTokenizer("byte", slices=[]), sys.stdin.buffer.read().decode(), log_level=0, limits=QUIET
    )
    matcher.compute_bitmask()
    error = matcher.get_error()  # it may quote the whole grammar before it gives the cause
    brief = error if len(error) < 4000 else error[:2000] + error[-2000:]
    json.dump({"error": brief, "seconds": time.thread_time(), "num_bytes": _resident_bytes() - before}, sys.stdout)


if __name__ == "__main__":
    for kind, most in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_AS, _MEMORY_BYTES),
    ):
        ceiling = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if ceiling == resource.RLIM_INFINITY else min(most, ceiling), ceiling))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile).start()
