"""The log line of each request, and Prometheus metrics. Neither holds any text of a request."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pronk.server.catalog import Catalog
from pronk.server.dialects.exchange import Exchange
from pronk.server.service import Queue
from pronk.server.wire import log

_GAUGES = {
    "queued": "Sequences that wait for their turn",
    "running": "Sequences being computed",
    "pages_in_use": "KV pages that sequences hold",
    "pages_cached": "Free KV pages that hold a prefix",
    "pages_total": "KV pages in all",
}
_COUNTERS = {
    "steps": "Engine steps",
    "prompt_tokens": "Prompt tokens, cached or not",
    "cached_tokens": "Prompt tokens that the prefix cache supplied",
    "generated_tokens": "Tokens generated",
    "drafted_tokens": "Tokens guessed ahead",
    "accepted_tokens": "Guessed tokens that proved right",
    "preemptions": "Sequences set aside for lack of KV pages",
}
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_GONE = 499  # as nginx logs a client that left


class Metrics:
    def __init__(self, catalog: Catalog, queue: Queue) -> None:
        self._catalog, self.registry = catalog, (registry := CollectorRegistry())

        def histogram(name: str, meaning: str, label: str) -> Histogram:
            return Histogram(f"pronk_{name}_seconds", meaning, [label], registry=registry, buckets=_SECONDS)

        self.requests = Counter("pronk_http_requests", "Requests answered", ["route", "status"], registry=registry)
        self.duration = histogram("http_request", "From a request's arrival to its last byte", "route")
        self.first_token = histogram("time_to_first_token", "From submitting to the first token", "model")
        self.per_token = histogram("time_per_token", "A sequence's mean time between tokens", "model")
        Gauge("pronk_queue_places", "Places taken in the queue", registry=registry).set_function(lambda: queue.n_held)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        stats = {model.name: asdict(model.stats()) for model in self._catalog.models}
        for name, meaning in (_GAUGES | _COUNTERS).items():
            kind = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
            family = kind(f"pronk_{name}", meaning, labels=["model"])
            for model, values in stats.items():
                family.add_metric([model], values[name])
            yield family


class Monitor:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, finished = time.perf_counter(), 0, False

        async def watch(message: Message) -> None:
            nonlocal status, finished
            status = message.get("status", status)
            finished = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            if scope["type"] == "http":
                status = problem.status if (problem := scope.get("problem")) else status  # a stream began with 200
                self._record(scope, status if finished else _GONE, time.perf_counter() - started)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        metrics, route = self._metrics, getattr(scope.get("route"), "path", "other")
        metrics.requests.labels(route, status).inc()
        metrics.duration.labels(route).observe(seconds)
        line = f"{scope['method']} {quote(scope['path'])[:100]} {status} {1000 * seconds:.0f} ms"
        if problem := scope.get("problem"):  # for clients that show no errors. The message could quote the request
            causes = {"field": problem.field, "code": problem.code}
            line += "".join(
                f" {name}={quote(value, '[]', errors='replace')[:100]}" for name, value in causes.items() if value
            )
        exchange: Exchange | None = scope.pop("exchange", None)
        if exchange and exchange.results:
            usage, model = exchange.usage(exchange.results), exchange.target.model.name
            line += f" model={exchange.target.name} prompt={usage.prompt} cached={usage.cached} new={usage.generated}"
            for out in exchange.results:
                metrics.first_token.labels(model).observe(out.timings.queue_seconds + out.timings.prompt_seconds)
                if len(out.tokens) > 1:
                    metrics.per_token.labels(model).observe(out.timings.generate_seconds / (len(out.tokens) - 1))
        log.info(line)
