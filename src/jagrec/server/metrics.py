"""Prometheus metrics. With several workers, the client library adds up theirs through files."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_SECONDS = 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10
_IDS, _UNKNOWN = "jagrec_ids", "jagrec_unknown_ids"


class Metrics:
    def __init__(self) -> None:
        self._registry = own = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "jagrec_requests", "Requests.", ["route", "status"], registry=own
        )
        self._seconds = prometheus.Histogram(
            "jagrec_request_seconds",
            "From a request's headers to its reply.",
            ["route"],
            registry=own,
            buckets=_SECONDS,
        )
        self.batch_size = prometheus.Histogram(
            "jagrec_batch_rows",
            "Rows or lists in a call of the model.",
            registry=own,
            buckets=[2**i for i in range(13)],
        )
        self.updates = prometheus.Counter(
            "jagrec_updates", "Models and deltas from --watch.", ["outcome"], registry=own
        )
        self._ids = prometheus.Counter(_IDS, "Ids that were asked for.", ["column"], registry=own)
        self._unknown = prometheus.Counter(
            _UNKNOWN, "Those that the model lacks.", ["column"], registry=own
        )
        self._by_route: dict[tuple[str, int], tuple[Any, Any]] = {}
        self._by_column: dict[str, tuple[Any, Any]] = {}
        for outcome in "applied", "failed":
            self.updates.labels(outcome)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        if (found := self._by_route.get((route, status))) is None:
            found = self._requests.labels(route, str(status)), self._seconds.labels(route)
            self._by_route[route, status] = found
        found[0].inc()
        found[1].observe(seconds)

    def count_ids(self, column: str, ids: int, unknown: int) -> None:
        if (found := self._by_column.get(column)) is None:
            found = self._by_column[column] = self._ids.labels(column), self._unknown.labels(column)
        found[0].inc(ids)
        if unknown:
            found[1].inc(unknown)

    def text(self, versions: Mapping[str, str]) -> bytes:
        source: Any = (
            MultiProcessCollector(None) if FOLDER_VARIABLE in os.environ else self._registry
        )
        scraped: Any = _Scraped(lambda: _with_derived(list(source.collect()), versions))
        return prometheus.generate_latest(scraped)


class _Scraped:
    def __init__(self, collect: Callable[[], Iterator[Any]]) -> None:
        self.collect = collect


def _with_derived(families: list[Any], versions: Mapping[str, str]) -> Iterator[Any]:
    totals = {
        (sample.name, sample.labels.get("column")): sample.value
        for family in families
        for sample in family.samples
    }
    shares = GaugeMetricFamily("jagrec_unknown_id_share", "Since the start.", labels=["column"])
    for (name, column), count in totals.items():
        if name == f"{_IDS}_total" and count:
            shares.add_metric([column], totals.get((f"{_UNKNOWN}_total", column), 0) / count)
    info = GaugeMetricFamily("jagrec_model_info", "What is served.", labels=["task", "version"])
    for pair in versions.items():
        info.add_metric(pair, 1)
    yield from (*families, shares, info)
