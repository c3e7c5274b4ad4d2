"""Prometheus metrics of the engines' activity, summed over the loaded models."""

from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from halfbyte.modules.engine.events import Activity
from halfbyte.modules.engine.process.client import EngineClient

# By the fields of Activity.
COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts, reused ones included"),
    "cached_tokens": ("prefix_hit_tokens", "Tokens of prompts whose keys and values were reused"),
    "generated_tokens": ("generated_tokens", "Tokens made"),
    "preemptions": ("preemptions", "Times that a request gave up its KV pages, to resume later"),
}
GAUGES = {
    "running": ("requests_running", "Requests in the batch"),
    "used_pages": ("kv_pages_used", "KV pages that open requests hold"),
    "pages": ("kv_pages", "The KV budget, in pages of 32 tokens"),
}
FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, engine: EngineClient) -> None:
        self._registry = CollectorRegistry()
        where: dict[str, Any] = {"namespace": "halfbyte", "registry": self._registry}
        self._counters = {field: Counter(*naming, **where) for field, naming in COUNTERS.items()}
        residency = engine.pool.residency

        def total(field: str) -> int:
            return sum(getattr(model.worker.activity, field) for model in residency.models if model.worker)

        for field, naming in GAUGES.items():
            Gauge(*naming, **where).set_function(partial(total, field))
        self._endings = Counter("requests", "Generations that have ended", ["reason"], **where)
        self._crashes = Counter("worker_crashes", "Times that a loaded model's process died", **where)
        self._first_token = Histogram(
            "time_to_first_token_seconds", "With the wait in the queue", buckets=FIRST_TOKEN_BUCKETS, **where
        )
        queue = Gauge(
            "queue_length", "Requests that wait for the batch, for KV pages or for a model", **where
        )
        queue.set_function(lambda: max(0, engine.open_requests - total("running")))
        Gauge("model_loaded", "1 while a model is in memory", **where).set_function(
            lambda: any(model.state == "ready" for model in residency.models)
        )
        self._evictions = Counter("model_evictions", "Times that a model left to make room", **where)
        self._memory = Gauge("model_memory_bytes", "What each loaded model holds", ["model", "task"], **where)
        self._residency = residency
        residency.observers.append(self._observe)
        residency.eviction_observers.append(self._evictions.inc)

    def text(self) -> bytes:
        self._memory.clear()
        for model in self._residency.models:
            if model.worker:
                self._memory.labels(model.name, model.needs.task).set(model.worker.memory_bytes())
        return generate_latest(self._registry)

    def _observe(self, activity: Activity) -> None:
        self._crashes.inc(activity.crashes)
        for field, counter in self._counters.items():
            counter.inc(getattr(activity, field))
        for reason in activity.endings:
            self._endings.labels(reason).inc()
        for seconds in activity.first_token_seconds:
            self._first_token.observe(seconds)
