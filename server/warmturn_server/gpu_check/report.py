"""The report file, which gets each result as it comes so that a crash loses none."""

import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path

_DETAIL_CHARACTERS = 3000


class CheckFailedError(Exception):
    """A check ran, and its result is wrong. The message has the figures."""


class Report:
    """Writes Markdown to a file and to the terminal. Any thread may call it."""

    def __init__(self, path: Path, seconds: float) -> None:
        """No step starts after `seconds`."""
        self.counts = Counter[str]()
        self._path = path
        self._started_at = time.monotonic()
        self._deadline = self._started_at + seconds
        self._lock = threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    @property
    def elapsed(self) -> float:
        """The seconds since it began."""
        return time.monotonic() - self._started_at

    @property
    def has_passed(self) -> bool:
        """Whether every step ran, and none failed."""
        return self.counts.total() == self.counts["ok"]

    def write(self, text: str) -> None:
        """Adds a line."""
        with self._lock, self._path.open("a", encoding="utf-8") as file:
            print(text, file=file)
            print(text, flush=True)

    def step(self, name: str, work: Callable[..., object], *arguments: object) -> None:
        """Records what `work` returns or raises."""
        started_at, outcome, detail = time.monotonic(), "skipped", "out of time; see --minutes"
        try:
            if started_at <= self._deadline:
                outcome, detail = "ok", str(work(*arguments) or "")
        except CheckFailedError as error:
            outcome, detail = "FAILED", str(error)
        except Exception:
            outcome, detail = "FAILED", traceback.format_exc()
        lines = detail.strip()[-_DETAIL_CHARACTERS:].splitlines()
        body = "".join(f"\n      {line}" for line in lines) if len(lines) > 1 else "".join(f": {x}" for x in lines)
        self.write(f"- {outcome}: {name} ({time.monotonic() - started_at:.0f} s){body}")
        with self._lock:
            self.counts[outcome] += 1
