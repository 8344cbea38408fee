"""Logits at every position of a text, for measuring accuracy."""

from collections.abc import Iterator

import numpy as np

from fastdeploy_mtp.backend import filled_buffer
from fastdeploy_mtp.ipc.messages import Admission, Request, Run, Sampling, StepPlan
from fastdeploy_mtp.worker.runner import StepRunner


def all_logits(
    runner: StepRunner, token_ids: list[int], attention_mask_offset: list[int] | None = None
) -> np.ndarray:
    """The runner must be idle, with no prefix cache over it, and the text must fit one step."""
    request = Request(0, token_ids, Sampling(max_tokens=1), attention_mask_offset)
    blocks = list(range(-(-len(token_ids) // runner.limits.block_size)))
    runner.step(StepPlan([], [Admission(request, [])], [Run(0, 0, len(token_ids), 0, blocks)]))
    logits = np.concatenate(list(_logits_in_parts(runner, len(token_ids))))
    runner.step(StepPlan([0], [], []))
    return logits


def _logits_in_parts(runner: StepRunner, count: int) -> Iterator[np.ndarray]:
    for first in range(0, count, runner.limits.sampled_rows):
        rows = np.arange(first, min(count, first + runner.limits.sampled_rows), dtype=np.int32)
        size = filled_buffer(runner.backend, np.array([len(rows)], np.int32))
        runner.model.compute_logits(size, filled_buffer(runner.backend, rows))
        yield runner.model.logits.read(len(rows)).copy()
