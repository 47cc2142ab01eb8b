"""Counters that the engine thread writes, and that metrics, health checks and quotas read."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class EngineLoad(NamedTuple):
    """The engine's requests and KV memory at one moment. Bytes are by tier."""

    num_running: int
    num_waiting: int
    kv_used_bytes: Mapping[str, int]
    kv_budget_bytes: Mapping[str, int]
    num_evictions: Mapping[str, int]  # caches that each tier has evicted
    num_dropped_caches: int  # sessions' caches that left a tier, and that no lower one took


@dataclass
class EngineStats:
    """What the engine has done since it started. Any thread may read it."""

    load: Callable[[], EngineLoad]
    on_run: Callable[[int, float], None] = lambda num_sequences, seconds: None  # called after each run of the model
    tokens_by_tenant: Counter[str] = field(default_factory=Counter)  # tokens that the model computed
    num_preemptions: int = 0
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
    def seconds_in_step(self) -> float:
        """How long the current step has taken, or 0 between steps."""
        since = self.busy_since
        return time.monotonic() - since if since else 0
