"""Counters that the engine thread writes and reports, and that metrics, health checks and quotas read."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

SECONDS = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10, 20, 40, 80)  # of histograms
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Histogram:
    """Counts the values up to each bound, and those beyond the last."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        """Adds a value."""
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class EngineLoad(NamedTuple):
    """The engine's requests and KV memory at one moment. Bytes are by tier."""

    num_running: int = 0
    num_waiting: int = 0
    kv_used_bytes: Mapping[str, int] = {}
    kv_budget_bytes: Mapping[str, int] = {}
    num_evictions: Mapping[str, int] = {}  # caches that each tier has evicted
    num_dropped_caches: int = 0  # sessions' caches that left a tier, and that no lower one took


@dataclass
class EngineStats:
    """What the engine has done since it started. Only a report has `load` and `reported_at`."""

    load: EngineLoad = field(default_factory=EngineLoad)
    reported_at: float = 0
    run_seconds: Histogram = field(default_factory=lambda: Histogram(SECONDS))  # of each run of the model
    batch_sizes: Histogram = field(default_factory=lambda: Histogram(_BATCH_SIZES))
    tokens_by_tenant: Counter[str] = field(default_factory=Counter)  # tokens that the model computed
    num_preemptions: int = 0
    num_encoded_images: int = 0
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    is_device_lost: bool = False  # runs keep failing, and so does a trivial one
    busy_since: float | None = None  # the start of the current step
    busy_seconds: float = 0
    runtime_seconds: float = 0  # the part of `busy_seconds` that was spent inside ONNX Runtime

    def add_step(self, seconds: float, in_runtime: float) -> None:
        """Records a step that has ended."""
        self.busy_since = None
        self.busy_seconds += seconds
        self.runtime_seconds += in_runtime

    @property
    def stalled_seconds(self) -> float:
        """How long the engine has been in its latest reported step, or else has not reported."""
        return time.monotonic() - (self.busy_since or self.reported_at)
