"""Prometheus metrics, under TF Serving's names."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import prometheus_client

from serving.errors import RequestError


class Monitor:
    def __init__(self, config: Any) -> None:
        self.path = (config.path or "/monitoring/prometheus/metrics") if config.enable else None
        self._registry = prometheus_client.CollectorRegistry()
        # A gauge, because the library would add "_total" to a counter's name.
        self._requests = prometheus_client.Gauge(
            ":tensorflow:serving:request_count",
            "Requests so far.",
            ["model_name", "status"],
            registry=self._registry,
        )
        self._latency = prometheus_client.Histogram(
            ":tensorflow:serving:request_latency",
            "Microseconds to answer a request.",
            ["model_name", "API", "entrypoint"],
            buckets=[100 * 2**power for power in range(18)],
            registry=self._registry,
        )

    @contextlib.contextmanager
    def counting(self, model: str, api: str, entrypoint: str) -> Iterator[None]:
        """Counts and times a request. `model` must be a served name, to keep the labels few."""
        began, status = time.perf_counter(), "INTERNAL"
        try:
            yield
            status = "OK"
        except RequestError as error:
            status = error.code
            raise
        finally:
            if self.path:
                self._requests.labels(model, status).inc()
                microseconds = 1e6 * (time.perf_counter() - began)
                self._latency.labels(model, api, entrypoint).observe(microseconds)

    def page(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)
