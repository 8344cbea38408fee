"""The server's Prometheus metrics, under FastDeploy's names where it has them."""

import collections
import contextlib
from collections.abc import AsyncGenerator, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fastdeploy_mtp.client.engine import EngineClient
from fastdeploy_mtp.client.outputs import RequestMetrics, RequestOutput

_SECONDS = [factor * 10.0**power for power in range(-3, 3) for factor in (1, 2.5, 5)]
_REPORTED_DEPTHS = 4


class ServerMetrics(Collector):
    """For the event loop's thread only. Each choice counts as a request."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def timer(name: str, description: str) -> Histogram:
            name = f"fastdeploy:{name}_seconds"
            return Histogram(name, description, buckets=_SECONDS, registry=registry)

        self._first_token = timer("time_to_first_token", "From arrival to the first token")
        self._per_token = timer("time_per_output_token", "A request's mean after its first token")
        self._latency = timer("e2e_request_latency", "From arrival to the last token")
        self._queue = timer("request_queue_time", "From arrival to admission")
        self._prefill = timer("request_prefill_time", "From admission to the first token")
        self._decode = timer("request_decode_time", "From the first token to the last")
        self._inference = timer("request_inference_time", "From admission to the last token")
        self._http_requests = Counter(
            "fastdeploy:http_requests",
            "HTTP requests that ended",
            ["route", "status"],
            registry=registry,
        )
        self._requests = self._successes = 0
        self._prompt_tokens = self._cached_tokens = self._output_tokens = self._drafts = 0
        # Steps that verified drafts for a request, by how many were accepted
        self._rounds: collections.Counter[int] = collections.Counter()

    def count_http(self, route: str, status: int) -> None:
        self._http_requests.labels(route, status).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    async def watch(
        self, pieces: AsyncGenerator[RequestOutput, None]
    ) -> AsyncGenerator[RequestOutput, None]:
        before: dict[str, RequestMetrics] = {}
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                self._observe(piece, before.get(piece.request_id))
                before[piece.request_id] = piece.metrics
                yield piece

    def _observe(self, piece: RequestOutput, before: RequestMetrics | None) -> None:
        now = piece.metrics
        first, last = now.first_token_time or 0.0, now.last_token_time or 0.0
        self._requests += before is None
        if piece.error_msg:
            return
        self._output_tokens += len(piece.outputs.token_ids)
        if before is None:
            self._prompt_tokens += len(piece.prompt_token_ids)
            self._cached_tokens += piece.num_cached_tokens
            self._first_token.observe(first)
            self._queue.observe(now.time_in_queue)
            self._prefill.observe(first - now.time_in_queue)
        elif drafts := now.num_draft_tokens - before.num_draft_tokens:
            self._drafts += drafts
            self._rounds[now.num_accepted_tokens - before.num_accepted_tokens] += 1
        if piece.finished:
            self._successes += 1
            self._latency.observe(last)
            self._decode.observe(last - first)
            self._inference.observe(last - now.time_in_queue)
            if now.num_output_tokens > 1:
                self._per_token.observe((last - first) / (now.num_output_tokens - 1))

    def collect(self) -> Iterator[Metric]:
        connection, cache = self._engine.connection, self._engine.kv_cache_stats()
        stats = connection.stats
        waiting = max(0, connection.num_open - stats.running)
        yield _gauge("num_requests_running", "Requests that hold KV blocks", stats.running)
        yield _gauge("num_requests_waiting", "Requests in the queue", waiting)
        yield _counter("requests_number", "Requests that began to answer", self._requests)
        yield _counter("request_success", "Requests that ran to their end", self._successes)
        yield _counter("prompt_tokens", "Prompt tokens", self._prompt_tokens)
        yield _counter("cached_prompt_tokens", "Those in the prefix cache", self._cached_tokens)
        yield _counter("generation_tokens", "Output tokens", self._output_tokens)
        yield _counter("encoded_images", "Images or tiles encoded", stats.encoded_images)
        yield _counter("num_preemptions", "Requests set aside for blocks", stats.preemptions)
        yield _counter("engine_restarts", "Restarts of engine and worker", connection.restarts)
        used = stats.used_blocks / connection.ready.num_blocks
        yield _gauge("gpu_cache_usage_perc", "The share of KV blocks in use, 0 to 1", used)
        yield _gauge("kv_cache_capacity_tokens", "Tokens that the KV pool holds", cache.num_tokens)
        yield _counter("kv_cache_values", "Values written to an 8-bit cache", cache.values_written)
        yield _counter("kv_cache_clipped_values", "Those out of range", cache.values_clipped)
        yield _gauge("kv_cache_clip_rate", "The share clipped since the start", cache.clip_rate)
        sent, pruned = stats.traffic.sent_bytes, stats.traffic.pruned_drafts
        yield _counter("pipeline_sent_bytes", "Bytes sent between stages, on all links", sent)
        yield _counter("pipeline_pruned_drafts", "Drafts dropped between stages", pruned)
        yield from self._speculation()

    def _speculation(self) -> Iterator[Metric]:
        def reached(depth: int) -> int:
            return sum(count for accepted, count in self._rounds.items() if accepted >= depth)

        drafts, rounds = self._drafts, self._rounds.total()
        accepted = sum(accepted * count for accepted, count in self._rounds.items())
        emitted = accepted + rounds
        yield _counter("spec_decode_num_draft_tokens", "Drafts verified", drafts)
        yield _counter("spec_decode_num_accepted_tokens", "Drafts accepted", accepted)
        yield _counter("spec_decode_num_emitted_tokens", "Tokens from steps with drafts", emitted)
        rate, efficiency = accepted / max(1, drafts), emitted / max(1, drafts + rounds)
        yield _gauge("spec_decode_draft_acceptance_rate", "Accepted over verified", rate)
        yield _gauge(
            "spec_decode_efficiency",
            "Tokens output over tokens computed, in steps with drafts",
            efficiency,
        )
        for depth in range(_REPORTED_DEPTHS):
            yield _gauge(
                f"spec_decode_draft_single_head_acceptance_rate_{depth}",
                f"Of the steps that accepted {depth} drafts, the share that accepted more",
                reached(depth + 1) / max(1, reached(depth)),
            )


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"fastdeploy:{name}", description, value)


def _counter(name: str, description: str, value: float) -> Metric:
    return CounterMetricFamily(f"fastdeploy:{name}", description, value)
