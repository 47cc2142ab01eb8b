"""Checks and measures a GPU on random-weight models, with no network. Run it with `python -m tests.gpu_check`."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# The check runs this checkout's code, installed or not.
IMPORT_PATHS = [str(ROOT / "server"), str(ROOT / "client"), str(ROOT)]
sys.path[:0] = [path for path in IMPORT_PATHS if path not in sys.path]
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
