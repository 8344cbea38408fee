"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fastdeploy_mtp.client.engine import EngineClient


class EngineMetrics(Collector):
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        cache = self._engine.kv_cache_stats()
        yield GaugeMetricFamily(
            "fastdeploy:kv_cache_capacity_tokens", "Tokens that the KV pool holds", cache.num_tokens
        )
        yield CounterMetricFamily(
            "fastdeploy:kv_cache_values", "Values written to an 8-bit cache", cache.values_written
        )
        yield CounterMetricFamily(
            "fastdeploy:kv_cache_clipped_values",
            "Values that lay outside the calibrated range",
            cache.values_clipped,
        )
        yield GaugeMetricFamily(
            "fastdeploy:kv_cache_clip_rate", "The share clipped since the start", cache.clip_rate
        )
