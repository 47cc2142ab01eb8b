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

    @property
    def seconds_in_step(self) -> float:
        since = self.busy_since
        return time.monotonic() - since if since else 0
