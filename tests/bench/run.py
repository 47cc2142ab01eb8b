"""`make bench`. Run it on an idle machine. Exits 1 if a target is missed."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.bench import memory, speed
from tests.support.models import REAL_MODEL
from warmturn_server.compiler import hub
from warmturn_server.runtime.devices import default_threads

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    checkpoint = hub.locate(REAL_MODEL).folder
    print(f"{REAL_MODEL} on the CPU, int8 against Q8_0, {options.threads} threads")
    with tempfile.TemporaryDirectory() as scratch:
        fast_enough = speed.measure(checkpoint, Path(scratch), options.threads, options.rounds)
        small_enough = memory.measure(checkpoint, Path(scratch), options.threads)
    sys.exit(0 if fast_enough and small_enough else 1)
