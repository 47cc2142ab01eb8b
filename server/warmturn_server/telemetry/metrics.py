"""The Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from operator import attrgetter

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from warmturn_server.telemetry.call import Call, ReplyStats
from warmturn_server.telemetry.engine_stats import SECONDS, EngineStats, Histogram

_Stats = Mapping[str, Callable[[], EngineStats]]  # by the model's name

# Each has its name, its meaning, and the field of `EngineStats` that holds it. A mapping there is by tier.
_COUNTERS = (
    ("engine_seconds", "In steps.", "busy_seconds"),
    ("runtime_seconds", "Of those, in ONNX Runtime.", "runtime_seconds"),
    ("preemptions", "Running requests sent back to wait.", "num_preemptions"),
    ("encoded_images", "Images that no cache had.", "num_encoded_images"),
    ("kv_dropped_caches", "Evicted and not saved.", "load.num_dropped_caches"),
    ("kv_evictions", "Caches that left a tier for room.", "load.num_evictions"),
    ("draft_tokens", "Draft tokens that were verified.", "num_draft_tokens"),
    ("accepted_draft_tokens", "Of those, right.", "num_accepted_draft_tokens"),
)
_GAUGES = (
    ("requests_running", "In the batch.", "load.num_running"),
    ("requests_waiting", "For the batch, KV memory or a shared prefix.", "load.num_waiting"),
    ("kv_used_bytes", "KV caches, idle ones included.", "load.kv_used_bytes"),
    ("kv_budget_bytes", "The most that KV caches may use.", "load.kv_budget_bytes"),
)
_HISTOGRAMS = (
    ("step_seconds", "One run of the model.", "run_seconds"),
    ("batch_size", "Sequences in one run.", "batch_sizes"),
)


class _EngineSteps(Collector):
    def __init__(self, stats: _Stats) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        by_model = {model: stats() for model, stats in self._stats.items()}
        for kind, metrics in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, meaning, field in metrics:
                family = kind(f"warmturn_{name}", meaning, labels=["model", "tier"])
                for model, stats in by_model.items():
                    value = attrgetter(field)(stats)
                    for tier, number in value.items() if isinstance(value, Mapping) else [("", value)]:
                        family.add_metric([model, tier] if tier else [model], number)
                yield family
        for name, meaning, field in _HISTOGRAMS:
            histograms = HistogramMetricFamily(f"warmturn_{name}", meaning, labels=["model"])
            for model, stats in by_model.items():
                own: Histogram = getattr(stats, field)
                bounds = [*(str(float(bound)) for bound in own.bounds), "+Inf"]
                histograms.add_metric([model], list(zip(bounds, accumulate(own.counts), strict=True)), own.sum)
            yield histograms


class Metrics:
    """The server's registry of metrics. docs/operations.md lists them."""

    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        self._calls = self._counter("calls", "Calls that have ended.", "method", "code")
        self._errors = self._counter("errors", "Calls that failed, by their ErrorReason.", "reason")
        self._replies = self._counter(
            "replies", "By where the cache came from, and why it missed.", "model", "source", "miss"
        )
        self._tokens = self._counter(
            "tokens", "Of replies: prompt, cached (of those) and generated.", "model", "tenant", "kind"
        )
        self._first_token = self._histogram("time_to_first_token_seconds", "From the start of the call.")
        self._per_token = self._histogram("time_per_token_seconds", "A reply's mean, after its first token.")
        self._queue = self._histogram("queue_seconds", "A reply's wait for a place in the batch.")

    def watch(self, stats: _Stats, engine_pid: int, store_works: Callable[[], bool]) -> None:
        """Adds the metrics of the models that have started, and of the store."""
        prometheus.ProcessCollector("engine", lambda: engine_pid, registry=self.registry)
        store_up = prometheus.Gauge("warmturn_store_up", "1 while the session store answers.", registry=self.registry)
        store_up.set_function(store_works)
        self.registry.register(_EngineSteps(stats))
        for model in stats:  # so that each series starts at 0
            for histogram in (self._first_token, self._per_token, self._queue):
                histogram.labels(model)

    def observe(self, call: Call) -> None:
        """Counts a call that has ended."""
        self._calls.labels(call.method, call.code).inc()
        if call.reason:
            self._errors.labels(call.reason).inc()
        for finish, submitted_at in call.replies:
            self._observe_reply(call, finish, submitted_at)

    def _observe_reply(self, call: Call, finish: ReplyStats, submitted_at: float) -> None:
        self._replies.labels(finish.model, finish.cache_source, finish.cache_miss or "none").inc()
        for kind in ("prompt", "cached", "generated"):
            self._tokens.labels(finish.model, call.tenant, kind).inc(getattr(finish, f"{kind}_token_count"))
        self._queue.labels(finish.model).observe(finish.queue_seconds)
        if finish.generated_token_count:
            self._first_token.labels(finish.model).observe(
                submitted_at - call.started_at + finish.queue_seconds + finish.prefill_seconds
            )
        if finish.generated_token_count > 1:
            self._per_token.labels(finish.model).observe(finish.decode_seconds / (finish.generated_token_count - 1))

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(name, meaning, labels, "warmturn", registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> prometheus.Histogram:
        return prometheus.Histogram(name, meaning, ["model"], "warmturn", registry=self.registry, buckets=SECONDS)
