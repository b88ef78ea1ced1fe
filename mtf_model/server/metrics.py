"""What `/metrics` reports to Prometheus."""

import time
from collections.abc import Callable, Collection
from typing import Any

import prometheus_client as prometheus
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mtf_model.generate.engine import OnlineEngine

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, engine: OnlineEngine) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)

        def make(kind: Callable[..., Any], name: str, meaning: str, **more: Any) -> Any:
            return kind(name, meaning, namespace="mtf_model", registry=self._registry, **more)

        counter, histogram = prometheus.Counter, prometheus.Histogram
        self.requests = make(counter, "requests", "Responses", labelnames=("path", "status"))
        self.abandoned = make(counter, "abandoned_requests", "Requests whose client left early")
        self.prompt_tokens = make(counter, "prompt_tokens", "Tokens read")
        self.new_tokens = make(counter, "generated_tokens", "Tokens sent to clients")
        self.seconds = make(
            histogram,
            "request_seconds",
            "From a request to the end of its response",
            labelnames=("path",),
            buckets=_SECONDS,
        )
        self.first_token_seconds = make(
            histogram, "first_token_seconds", "From a request to its first chunk", buckets=_SECONDS
        )
        running = make(prometheus.Gauge, "running_sequences", "Sequences that have a slot")
        running.set_function(lambda: engine.running)
        waiting = make(prometheus.Gauge, "waiting_sequences", "Sequences that wait for a slot")
        waiting.set_function(lambda: engine.waiting)
        size = make(prometheus.Gauge, "prefix_cache_bytes", "The size of the prefix cache")
        size.set_function(lambda: engine.prefix_cache.bytes)
        hits = make(prometheus.Gauge, "prefix_cache_hit_tokens", "Tokens not read again, in all")
        hits.set_function(lambda: engine.prefix_cache.hit_tokens)

    def page(self) -> tuple[bytes, str]:
        """Returns the text, and its media type."""
        return prometheus.generate_latest(self._registry), prometheus.CONTENT_TYPE_LATEST


class Counting:
    """Middleware that counts and times responses. Paths that are not `paths` share one label."""

    def __init__(self, app: ASGIApp, metrics: Metrics, paths: Collection[str]) -> None:
        self._app, self._metrics, self._paths = app, metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500

        async def noting_the_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting_the_status)
        finally:
            path = scope["path"] if scope.get("path") in self._paths else "other"
            self._metrics.requests.labels(path, status).inc()
            self._metrics.seconds.labels(path).observe(time.perf_counter() - start)
