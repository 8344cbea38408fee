"""A pipeline whose scheduler and driver run in this process, so that its trees can be counted."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from threadpoolctl import threadpool_limits

from benchmarks.stepping import Job
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.in_process import InProcessEngine
from fastdeploy_mtp.ipc.messages import Request


@dataclass
class Counts:
    """Of the time in which every stream decodes."""

    seconds: float = 0.0
    tokens: int = 0
    rounds: int = 0
    drafts: int = 0
    pruned: int = 0
    accepted: int = 0
    acceptable: int = 0  # had none been pruned
    sent_bytes: int = 0
    padded_tokens: int = 0  # had every request as many as its micro-batch's largest tree

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class Pipeline:
    def __init__(self, **options: Any) -> None:
        config = EngineConfig.from_options({"num_threads": 1, "max_model_len": 512, **options})
        threadpool_limits(1)  # as in a worker, where the probe's product wakes no other thread
        self._engine = InProcessEngine(config)
        self.ready, self.stages = self._engine.ready, config.pipeline_parallel_size
        self.counts = Counts()
        self._request_ids = itertools.count()
        self._texts: dict[int, list[int]] = {}
        self._trees: list[tuple[list[int], int, set[tuple[int, ...]]]] = []

    def close(self) -> None:
        self._engine.close()

    def run(self, jobs: Sequence[Job], tokens: int) -> None:
        """Decodes all jobs at once, until they have this many tokens on average or one ends."""
        for prompt, sampling in jobs:
            self._texts[request_id := next(self._request_ids)] = list(prompt)
            self._engine.add(Request(request_id, prompt, sampling))
        lengths = [len(prompt) for prompt, _ in jobs]
        while any(
            len(text) <= n + 1 for text, n in zip(self._texts.values(), lengths, strict=True)
        ):
            self._step(Counts())
        goal, started = self.counts.tokens + tokens * len(jobs), time.perf_counter()
        self._trees = []
        while self.counts.tokens < goal and self._engine.scheduler.stats().running == len(jobs):
            self._step(self.counts)
        self.counts.seconds += time.perf_counter() - started
        for text, start, paths in self._trees:
            ends = range(start + 1, len(text) + 1)
            self.counts.acceptable += sum(tuple(text[start:end]) in paths for end in ends)
        for request_id in self._texts:
            self._engine.abort(request_id)
        while self._engine.has_work:
            self._step(Counts())
        self._texts = {}

    def _step(self, counts: Counts) -> None:
        before, runner = self._engine.scheduler.stats().traffic, self._engine.runner
        deltas = self._engine.step()
        traffic = self._engine.scheduler.stats().traffic
        counts.sent_bytes += traffic.sent_bytes - before.sent_bytes
        counts.pruned += traffic.pruned_drafts - before.pruned_drafts
        drafted = [delta.num_drafted for delta in deltas]
        counts.padded_tokens += len(drafted) * (1 + max(drafted, default=0))
        for index, tree in runner.last_step.trees.items() if deltas else ():
            text = self._texts[runner.last_step.runs[index].request_id]
            self._trees.append((text, len(text), {node.path for node in tree.chosen}))
        for delta in deltas:
            self._texts[delta.request_id] += delta.token_ids
            counts.tokens += len(delta.token_ids)
            counts.rounds += 1
            counts.drafts += delta.num_drafted
            counts.accepted += len(delta.accepted)
