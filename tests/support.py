"""Helpers that several test files share."""

import contextlib
import json
import subprocess
import sys
import time
from collections import defaultdict, deque

import numpy as np
import psutil
import pytest

from fastdeploy_mtp import SamplingParams
from fastdeploy_mtp.calibration.fitting import Recipe
from fastdeploy_mtp.calibration.run import calibrate
from fastdeploy_mtp.config import INT8, EngineConfig
from fastdeploy_mtp.conformance import CHECKS, reason_to_skip
from fastdeploy_mtp.distributed.worker_group import WorkerGroup
from fastdeploy_mtp.engine.scheduler import Scheduler
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.trained_head import HeadConfig, write_head
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.speculative.cost import PassCost, StepCosts, token_counts
from fastdeploy_mtp.training.head import TrainableHead
from fastdeploy_mtp.worker.scoring import score
from fastdeploy_mtp.worker.worker import load_runner

CYCLE = "one two three four five six " * 3 + "one two"
COMMAND = [sys.executable, "-m", "fastdeploy_mtp"]


def command(*arguments, **options):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, **options)


def edit_json(path, **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value != "drop"}))


def run_check(backend, check):
    if reason := reason_to_skip(backend, check):
        pytest.skip(reason)
    check.run(backend)


every_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)


def fixed_drafts(count, head=None):
    return {"method": "mtp", "model": head, "num_speculative_tokens": count, "adaptive": False}


def run(llm, prompt, **params):
    """One request, greedy unless told otherwise."""
    params = SamplingParams(**{"temperature": 0, **params})
    [result] = llm.generate(prompt, params, use_tqdm=False)
    return result


def all_logits(runner, token_ids, attention_mask_offset=None):
    return np.concatenate(list(score(runner, token_ids, attention_mask_offset)))


def stats(llm):
    return llm._engine.connection.inspect()


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def write_random_head(folder, model_folder, tapped_layers=(0,)):
    model = read_model_config(model_folder)
    head = TrainableHead(model, np.ones(model.layer.hidden_size), 512, tapped_layers)
    rng = np.random.default_rng(1)
    # Large enough that attention, and so the head's cache, decides the drafts.
    for name in ("copying_qkv", "free_qkv", "output", "taps"):
        parameter = head.parameters[name]
        parameter.set_value(rng.normal(0, 0.2, parameter.shape).astype(np.float32))
    head.tap_gain.set_value(rng.normal(0.5, 0.1, head.tap_gain.shape).astype(np.float32))
    token_ids = np.delete(np.arange(model.vocab_size), slice(40, 60))
    config = HeadConfig(
        "tiny",
        Checkpoint.open(model_folder).fingerprint(),
        model.vocab_size,
        len(token_ids),
        head.shape,
        head.rope_theta,
        {},
        head.tapped_layers,
    )
    write_head(folder, config, head.export(), token_ids)
    return head, token_ids


def write_scales(path, model, kv_type=INT8, per_channel=True, zero_points=None, **options):
    recipe = Recipe(kv_type, per_channel, kv_type == INT8 if zero_points is None else zero_points)
    config = EngineConfig.from_options({"model": model, **options})
    return calibrate(config, recipe, path, None, max_loss=np.inf)


def set_costs(engine, free_rows, head_share=0.03):
    """Stands in for the clock: rows are nearly free up to a number, and cost in full after it."""
    rows = engine.runner.limits.sampled_tokens
    seconds = {count: max(1 + count / 100, count / free_rows) for count in token_counts(rows + 1)}
    head = PassCost({count: head_share * each for count, each in seconds.items()}, 1e-9, rows)
    costs = StepCosts(PassCost(seconds, 1e-9, rows), head)
    costs.observe_target = costs.note_unused = lambda *_: None
    engine.runner.drafter.costs = costs
    return costs


class InProcess:
    """The real scheduler and step runner without their sockets, so that a test can look inside."""

    def __init__(self, model, **options):
        config = EngineConfig.from_options({"model": model, **options})
        self.team = WorkerGroup(config) if config.num_workers > 1 else None
        self._stages, self.steps = config.pipeline_parallel_size, deque()
        try:
            self.runner, ready = load_runner(config, team=self.team)
        except BaseException:
            self.close()
            raise
        self.ready = ready
        self.scheduler = Scheduler(config, ready.num_blocks, ready.max_drafts)
        self.deltas = defaultdict(list)
        self.branched = 0  # how many trees did
        self.drafts = defaultdict(dict)  # request id -> position of the first draft -> tokens

    def close(self):
        if self.team:
            self.team.close()

    def step(self):
        self.steps.append(begun := self.runner.begin(self.scheduler.schedule()))
        for run, drafts in zip(begun.runs, begun.batch.drafts, strict=True):
            if drafts:
                self.branched += len({node.parent for node in drafts}) < len(drafts)
                self.drafts[run.request_id][run.start + 1] = [node.path[-1] for node in drafts]
        if len(self.steps) == self._stages:
            oldest = self.steps.popleft()
            for delta in self.scheduler.commit(oldest.plan, self.runner.finish(oldest)):
                self.deltas[delta.request_id].append(delta)
        return begun.plan

    def finish(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        while self.scheduler.has_work:
            self.step()

    def tokens(self, request_id):
        return [token for delta in self.deltas[request_id] for token in delta.token_ids]

    def logprobs(self, request_id):
        return [entry for delta in self.deltas[request_id] for entry in delta.logprobs]

    def accepted(self, request_id):
        return sum(len(delta.accepted) for delta in self.deltas[request_id])
