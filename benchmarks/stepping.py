"""Engines in this process that take turns step by step, so that the machine's drift cancels."""

import gc
import itertools
import random
import time
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from fastdeploy_mtp.chat.prompt_file import read_prompts
from fastdeploy_mtp.chat.template import ChatTemplate
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.in_process import InProcessEngine
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.text.tokenizer import Tokenizer
from fastdeploy_mtp_backends.cpu import CpuBackend

Job = tuple[list[int], Sampling]
_LONGEST_PROMPT = 90  # Prefill is not what is timed.


def short_jobs(model: str, prompt_file: Path) -> list[Job]:
    tokenizer = Tokenizer(folder := locate(model))
    template = ChatTemplate(folder, tokenizer)
    prompts = [template.encode_messages(chat).token_ids for chat in read_prompts(prompt_file)]
    random.Random(0).shuffle(prompts)
    greedy = Sampling(128, stop_token_ids=frozenset(filter(None, [template.eos_token_id])))
    return [(prompt, greedy) for prompt in prompts if len(prompt) <= _LONGEST_PROMPT]


def share_weights() -> None:
    """Where a copy of the weights lands in memory moves its engine's speed by several percent."""
    pack, packed = CpuBackend.matrix, {}

    def matrix(backend: CpuBackend, weight: Any, **options: Any) -> Any:
        is_array = isinstance(weight, np.ndarray)
        parts = [weight] if is_array else [array[rows] for array, rows in weight.pieces]
        key = weight.shape, options["bits"], *(zlib.crc32(part.tobytes()) for part in parts)
        if key not in packed:
            packed[key] = pack(backend, weight, **options)
        return packed[key]

    mock.patch.object(CpuBackend, "matrix", matrix).start()


class Engine:
    """Keeps a number of requests running. Only steps in which all of them decode are counted."""

    def __init__(self, **options: Any) -> None:
        self._engine = InProcessEngine(EngineConfig.from_options(options))
        self.runner = self._engine.runner
        gc.freeze()  # as the worker does
        self._request_ids = itertools.count()
        self._open: set[int] = set()
        self.begin([], 0)

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    def begin(self, jobs: Iterable[Job], streams: int) -> None:
        while self._open:
            self._engine.abort(self._open.pop())
        self._jobs, self._streams = itertools.cycle(jobs), streams
        self.seconds, self.tokens, self.drafts, self.rounds = 0.0, 0, 0, 0

    def step(self) -> None:
        while len(self._open) < self._streams:
            self._open.add(request_id := next(self._request_ids))
            self._engine.add(Request(request_id, *next(self._jobs)))
        started = time.perf_counter()
        deltas = self._engine.step()
        seconds, plan = time.perf_counter() - started, self.runner.last_step.plan
        self._open -= {delta.request_id for delta in deltas if delta.finish_reason}
        if len(plan.runs) == self._streams and all(run.num_tokens == 1 for run in plan.runs):
            self.seconds += seconds
            self.tokens += sum(len(delta.token_ids) for delta in deltas)
            self.drafts += sum(delta.num_drafted for delta in deltas)
            self.rounds += len(deltas)


def race(engines: Sequence[Engine], jobs: Sequence[Job], streams: int, tokens: int) -> None:
    """The engine that is furthest behind goes next, so all meet the same text at once."""
    for engine in engines:
        engine.begin(jobs, streams)
    while (last := min(engines, key=lambda engine: engine.tokens)).tokens < tokens:
        last.step()
