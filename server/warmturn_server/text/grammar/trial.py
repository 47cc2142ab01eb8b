"""A script that compiles a grammar, or checks values against schemas, within limits on time and memory.

A chain of `$ref`s can overflow the stack, and a short schema or pattern can take hours and gigabytes. Neither could be
stopped in a thread of the server. The script's argument names the job, which reads standard input and prints JSON.
"""

import json
import resource
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

CPU_SECONDS = 5
_MEMORY_BYTES = 512 << 20
TOO_COMPLEX = (
    f"it is too complex: its references go too deep, or it needs over {CPU_SECONDS} seconds "
    f"or {_MEMORY_BYTES >> 20} MiB"
)
_STACK_BYTES = 1 << 20  # well under that of the server's threads


def _resident_bytes() -> int:
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * resource.getpagesize() if statm.exists() else 0


def compile_grammar() -> None:
    """Reads a grammar, and prints its error and the time and memory that it took to compile."""
    import llguidance

    before, quiet = _resident_bytes(), llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(
        llguidance.LLTokenizer("byte", slices=[]), sys.stdin.buffer.read().decode(), log_level=0, limits=quiet
    )
    matcher.compute_bitmask()
    error = matcher.get_error()  # it may quote the whole grammar before it gives the cause
    brief = error if len(error) < 4000 else error[:2000] + error[-2000:]
    json.dump({"error": brief, "seconds": time.thread_time(), "num_bytes": _resident_bytes() - before}, sys.stdout)


def convert_gbnf() -> None:
    """Reads a grammar in GBNF, and prints it in Lark, or else its error."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        json.dump({"lark": gbnf_to_lark(sys.stdin.buffer.read().decode())}, sys.stdout)
    except Exception as error:  # the library raises nothing narrower
        json.dump({"error": f"{error!s:.300}"}, sys.stdout)


def check_texts() -> None:
    """Reads pairs of a Lark grammar and a text, and prints whether each text matches."""
    import llguidance

    def matches(source: str, text: str) -> bool:
        matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte", slices=[]), source, log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    json.dump([matches(*pair) for pair in json.load(sys.stdin.buffer)], sys.stdout)


def check_values() -> None:
    """Reads pairs of a schema and a value, and prints the result of `_broken_keyword` for each."""
    json.dump([_broken_keyword(*pair) for pair in json.load(sys.stdin.buffer)], sys.stdout)


def _broken_keyword(schema: Any, value: Any) -> list[str | int] | None:
    """Returns the path of a keyword that the value breaks, [] if it fits, or None if the schema is not a valid one."""
    import jsonschema_rs as rs

    # Few schemas name their draft, and older drafts spell tuples and exclusive bounds differently.
    for build in (rs.validator_for, rs.Draft7Validator, rs.Draft4Validator):
        with suppress(ValueError, rs.ReferencingError):
            # Another document is never fetched: it allows anything.
            validator = build(schema, validate_formats=False, retriever=lambda uri: {})
            return next((error.schema_path or [""] for error in validator.iter_errors(value)), [])
    return None


if __name__ == "__main__":
    for kind, most in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_AS, _MEMORY_BYTES),
    ):
        ceiling = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if ceiling == resource.RLIM_INFINITY else min(most, ceiling), ceiling))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=globals()[sys.argv[1]]).start()
