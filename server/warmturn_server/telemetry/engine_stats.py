"""What the engine has done, for other threads to read."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Meters:
    on_run: Callable[[int, float], None] = lambda num_sequences, seconds: None
    tokens_by_tenant: Counter[str] = field(default_factory=Counter)  # that the model computed
    busy_since: float | None = None  # the start of the present step
    busy_seconds: float = 0
    runtime_seconds: float = 0  # of those, inside ONNX Runtime

    def add_step(self, seconds: float, in_runtime: float) -> None:
        self.busy_since = None
        self.busy_seconds += seconds
        self.runtime_seconds += in_runtime

    @property
    def seconds_in_step(self) -> float:
        since = self.busy_since
        return time.monotonic() - since if since else 0
