"""One replica's Prometheus metrics, and the page that joins those of all replicas."""

from collections.abc import Iterable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

_PREFIX = "raytrainer"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class ServerMetrics:
    """One replica's Prometheus counters, gauges and histograms."""

    def __init__(self, replica: str) -> None:
        self._replica = replica
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, _PREFIX, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, (), _PREFIX, registry=registry)

        def seconds(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(name, text, labels, _PREFIX, registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Requests, by route and status.", "route", "status")
        self.sequences = counter("sequences", "Sequences, by how they ended.", "finish")
        self.prompt_tokens = counter("prompt_tokens", "Tokens read.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were found in the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens written.")
        self.running = gauge("running_sequences", "Sequences that hold a slot.")
        self.waiting = gauge("waiting_sequences", "Sequences that wait for a slot.")
        self.model_step = gauge("model_step", "The training step of the checkpoint being served.")
        self.request_seconds = seconds("request_seconds", "From arrival to the last byte.", "route")
        self.first_token_seconds = seconds("first_token_seconds", "From arrival to the first token.")

    def collect(self) -> list[Metric]:
        families = list(self._registry.collect())
        for family in families:
            family.samples = [
                sample._replace(labels={**sample.labels, "replica": self._replica})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
        return families


class _Joined(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._by_name: dict[str, Metric] = {}
        for family in families:
            if (first := self._by_name.setdefault(family.name, family)) is not family:
                first.samples += family.samples

    def collect(self) -> Iterator[Metric]:
        return iter(self._by_name.values())


def metrics_page(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Joined(families))
