"""Lets several models share one device, each for an equal time."""

import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

# Between two steps a model lets go of the device. For this long it still counts as busy, or it would lose each step's
# successor to a model whose steps are far longer.
_GAP_SECONDS = 0.003


class DeviceTurns:
    """Of the models that are busy, the one that has had the least time goes next."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._seconds: dict[Hashable, float] = {}
        self._busy_until: dict[Hashable, float] = {}
        self._is_taken = False

    @contextmanager
    def hold(self, model: Hashable) -> Iterator[None]:
        """Waits for a model's turn, and keeps the device while the block runs. Each model has one thread."""
        with self._changed:
            if model not in (busy := self._busy()):  # it saves no time up while it is idle
                self._seconds[model] = max(self._seconds.get(model, 0), min(busy.values(), default=0))
            self._busy_until[model] = float("inf")
            while self._is_taken or self._seconds[model] > min(self._busy().values()):
                self._changed.wait(None if self._is_taken else _GAP_SECONDS)
            self._is_taken = True
        started_at = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                self._seconds[model] += (now := time.monotonic()) - started_at
                self._busy_until[model], self._is_taken = now + _GAP_SECONDS, False
                if len(self._busy()) == 1:  # nor does it run up a debt while it is alone
                    self._seconds = dict.fromkeys(self._seconds, 0)
                self._changed.notify_all()

    def _busy(self) -> dict[Hashable, float]:
        """Returns the time that each busy model has had."""
        now = time.monotonic()
        return {model: self._seconds[model] for model, until in self._busy_until.items() if until > now}
