"""`make bench`. Run it on an idle machine. Exits 1 if a target is missed."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.bench import memory, resuming, scale, soak, speed
from tests.support.models import REAL_MODEL
from warmturn_server.compiler import hub
from warmturn_server.runtime.devices import default_threads

PARTS = {"speed": speed, "memory": memory, "resuming": resuming, "scale": scale, "soak": soak}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(PARTS)}. Default: all.")
    options = parser.parse_args()
    checkpoint = hub.locate(REAL_MODEL).folder
    print(f"{REAL_MODEL} on the CPU, int8 against Q8_0, {options.threads} threads")
    with tempfile.TemporaryDirectory() as scratch:
        parts = [PARTS[name] for name in options.parts or PARTS]
        met = [part.measure(checkpoint, Path(scratch), options.threads, options.rounds) for part in parts]
    sys.exit(0 if all(met) else 1)
