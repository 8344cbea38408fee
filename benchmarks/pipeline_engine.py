"""A pipeline whose scheduler and leader run in this process, so that its trees can be counted."""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stepping import Job
from threadpoolctl import threadpool_limits

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.engine.scheduler import Scheduler
from fastdeploy_mtp.ipc.messages import Request
from fastdeploy_mtp.worker.loading import load_runner
from fastdeploy_mtp.worker.runner import Step
from fastdeploy_mtp.worker.split.team import Team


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
    padded_rows: int = 0  # had every request as many as its micro-batch's largest tree

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class Pipeline:
    def __init__(self, **options: Any) -> None:
        config = EngineConfig.from_options({"num_threads": 1, "max_model_len": 512, **options})
        threadpool_limits(1)  # as in a worker, where the probe's product wakes no other thread
        self._team = Team(config) if config.num_workers > 1 else None
        self.runner, self.ready = load_runner(config, team=self._team)
        self.counts = Counts()
        self._scheduler = Scheduler(config, self.ready.num_blocks, self.ready.max_drafts)
        self.stages = config.pipeline_parallel_size
        self._steps: deque[Step] = deque()
        self._request_ids = itertools.count()
        self._texts: dict[int, list[int]] = {}
        self._trees: list[tuple[list[int], int, set[tuple[int, ...]]]] = []

    def close(self) -> None:
        if self._team:
            self._team.close()

    def run(self, jobs: Sequence[Job], tokens: int) -> None:
        """Decodes all jobs at once, until they have this many tokens on average or one ends."""
        for prompt, sampling in jobs:
            self._texts[request_id := next(self._request_ids)] = list(prompt)
            self._scheduler.add(Request(request_id, prompt, sampling))
        lengths = [len(prompt) for prompt, _ in jobs]
        while any(
            len(text) <= n + 1 for text, n in zip(self._texts.values(), lengths, strict=True)
        ):
            self._step(Counts())
        goal, started = self.counts.tokens + tokens * len(jobs), time.perf_counter()
        self._trees = []
        while self.counts.tokens < goal and self._scheduler.stats().running == len(jobs):
            self._step(self.counts)
        self.counts.seconds += time.perf_counter() - started
        for text, start, paths in self._trees:
            ends = range(start + 1, len(text) + 1)
            self.counts.acceptable += sum(tuple(text[start:end]) in paths for end in ends)
        for request_id in self._texts:
            self._scheduler.abort(request_id)
        while self._scheduler.has_work:
            self._step(Counts())
        self._texts = {}

    def _step(self, counts: Counts) -> None:
        self._steps.append(self.runner.begin(self._scheduler.schedule()))
        if len(self._steps) < self.stages:
            return
        step, before = self._steps.popleft(), self.runner.target.layers.traffic
        result = self.runner.finish(step)
        counts.sent_bytes += result.traffic.sent_bytes - before.sent_bytes
        counts.pruned += result.traffic.pruned_drafts - before.pruned_drafts
        drafted = [each.num_drafted for each in result.results]
        counts.padded_rows += len(drafted) * (1 + max(drafted, default=0))
        for table, tree in step.trees.items():
            text = self._texts[step.runs[table].request_id]
            self._trees.append((text, len(text), {node.path for node in tree.chosen}))
        for delta in self._scheduler.commit(step.plan, result):
            self._texts[delta.request_id] += delta.token_ids
            counts.tokens += len(delta.token_ids)
            counts.rounds += 1
            counts.drafts += delta.num_drafted
            counts.accepted += len(delta.accepted)
