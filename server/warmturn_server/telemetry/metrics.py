"""The Prometheus metrics."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from warmturn_server.telemetry.call import Call, ReplyStats
from warmturn_server.telemetry.engine_stats import SECONDS, EngineStats, Histogram


def _histogram_family(name: str, meaning: str, histogram: Histogram) -> HistogramMetricFamily:
    labels = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    buckets = list(zip(labels, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"warmturn_{name}", meaning, buckets, histogram.sum)


class _EngineSteps(Collector):
    def __init__(self, stats: Callable[[], EngineStats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        yield CounterMetricFamily("warmturn_engine_seconds", "In steps.", stats.busy_seconds)
        yield CounterMetricFamily("warmturn_runtime_seconds", "Of those, in ONNX Runtime.", stats.runtime_seconds)
        load = stats.load
        yield CounterMetricFamily("warmturn_preemptions", "Running requests sent back to wait.", stats.num_preemptions)
        yield CounterMetricFamily("warmturn_kv_dropped_caches", "Evicted and not saved.", load.num_dropped_caches)
        evictions = CounterMetricFamily("warmturn_kv_evictions", "Caches that left a tier for room.", labels=["tier"])
        for tier, count in load.num_evictions.items():
            evictions.add_metric([tier], count)
        yield evictions
        yield CounterMetricFamily("warmturn_draft_tokens", "Draft tokens that were verified.", stats.num_draft_tokens)
        yield CounterMetricFamily("warmturn_accepted_draft_tokens", "Of those, right.", stats.num_accepted_draft_tokens)
        yield _histogram_family("step_seconds", "One run of the model.", stats.run_seconds)
        yield _histogram_family("batch_size", "Sequences in one run.", stats.batch_sizes)


class Metrics:
    """The server's registry of metrics. docs/operations.md lists them."""

    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        self._calls = self._counter("calls", "Calls that have ended.", "method", "code")
        self._errors = self._counter("errors", "Calls that failed, by their ErrorReason.", "reason")
        self._replies = self._counter("replies", "By where the cache came from, and why it missed.", "source", "miss")
        self._tokens = self._counter("tokens", "Of replies: prompt, cached (of those) and generated.", "tenant", "kind")
        self._first_token = self._histogram("time_to_first_token_seconds", "From the start of the call.")
        self._per_token = self._histogram("time_per_token_seconds", "A reply's mean, after its first token.")
        self._queue = self._histogram("queue_seconds", "A reply's wait for a place in the batch.")

    def watch(self, stats: Callable[[], EngineStats], engine_pid: int, store_works: Callable[[], bool]) -> None:
        """Adds the metrics of an engine that has started, and of the store."""
        prometheus.ProcessCollector("engine", lambda: engine_pid, registry=self.registry)
        self._gauge("requests_running", "In the batch.").set_function(lambda: stats().load.num_running)
        waiting = self._gauge("requests_waiting", "For the batch, KV memory or a shared prefix.")
        waiting.set_function(lambda: stats().load.num_waiting)
        self._gauge("store_up", "1 while the session store answers.").set_function(store_works)
        self.registry.register(_EngineSteps(stats))
        used = self._gauge("kv_used_bytes", "KV caches, idle ones included.", "tier")
        budget = self._gauge("kv_budget_bytes", "The most that KV caches may use.", "tier")
        for tier, size in stats().load.kv_budget_bytes.items():
            used.labels(tier).set_function(partial(lambda name: stats().load.kv_used_bytes[name], tier))
            budget.labels(tier).set(size)

    def observe(self, call: Call) -> None:
        """Counts a call that has ended."""
        self._calls.labels(call.method, call.code).inc()
        if call.reason:
            self._errors.labels(call.reason).inc()
        for finish, submitted_at in call.replies:
            self._observe_reply(call, finish, submitted_at)

    def _observe_reply(self, call: Call, finish: ReplyStats, submitted_at: float) -> None:
        self._replies.labels(finish.cache_source, finish.cache_miss or "none").inc()
        for kind in ("prompt", "cached", "generated"):
            self._tokens.labels(call.tenant, kind).inc(getattr(finish, f"{kind}_token_count"))
        self._queue.observe(finish.queue_seconds)
        if finish.generated_token_count:
            self._first_token.observe(submitted_at - call.started_at + finish.queue_seconds + finish.prefill_seconds)
        if finish.generated_token_count > 1:
            self._per_token.observe(finish.decode_seconds / (finish.generated_token_count - 1))

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(name, meaning, labels, "warmturn", registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> prometheus.Gauge:
        return prometheus.Gauge(name, meaning, labels, "warmturn", registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> prometheus.Histogram:
        return prometheus.Histogram(name, meaning, (), "warmturn", registry=self.registry, buckets=SECONDS)
