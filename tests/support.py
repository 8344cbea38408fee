"""Helpers that several test files share."""

import contextlib
import json
import multiprocessing
import subprocess
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from fastdeploy_mtp import SamplingParams
from fastdeploy_mtp.calibration.fitting import Recipe
from fastdeploy_mtp.calibration.run import calibrate
from fastdeploy_mtp.config import INT8, EngineConfig
from fastdeploy_mtp.conformance import CHECKS, reason_to_skip
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.trained_head import HeadConfig, write_head
from fastdeploy_mtp.in_process import InProcessEngine
from fastdeploy_mtp.ipc.messages import Admission, Request, Sampling
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.sampling.sequence import SequenceState
from fastdeploy_mtp.speculative.cost import PassCost, StepCosts, token_counts
from fastdeploy_mtp.speculative.history import DraftHistory
from fastdeploy_mtp.speculative.tree import Tree
from fastdeploy_mtp.training.head import TrainableHead
from fastdeploy_mtp.worker.scoring import score

ROOT = Path(__file__).parent.parent
CYCLE = "one two three four five six " * 3 + "one two"
NO_SUFFIX = {"min_ngram_size": 999, "max_ngram_size": 999}
COMMAND = [sys.executable, "-m", "fastdeploy_mtp"]


def command(*arguments, **options):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, **options)


def in_a_fresh_process(function, *args):
    """A process can join only one group of ranks."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def edit_json(path, **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value != "drop"}))


def run_check(backend, check):
    if reason := reason_to_skip(backend, check):
        pytest.skip(reason)
    check.run(backend)


every_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)


def quick_only(values, every):
    """Parameters for a costly test. `make test` takes some, and `make test-all` the rest too."""
    slow = [pytest.mark.slow]
    return [pytest.param(v, marks=slow if at % every else []) for at, v in enumerate(values)]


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


def write_random_head(folder, model_folder, aux_layers=(0,)):
    model = read_model_config(model_folder)
    head = TrainableHead(model, np.ones(model.hidden_size), 512, aux_layers)
    rng = np.random.default_rng(1)
    # Large enough that attention, and so the head's cache, decides the drafts.
    for name in ("copying_qkv", "free_qkv", "output", "taps"):
        parameter = head.parameters[name]
        parameter.set_value(rng.normal(0, 0.2, parameter.shape).astype(np.float32))
    head.aux_gain.set_value(rng.normal(0.5, 0.1, head.aux_gain.shape).astype(np.float32))
    token_ids = np.delete(np.arange(model.vocab_size), slice(40, 60))
    config = HeadConfig(
        "tiny",
        Checkpoint.open(model_folder).fingerprint(),
        model.vocab_size,
        len(token_ids),
        head.shape,
        head.rope_theta,
        {},
        head.aux_layers,
    )
    write_head(folder, config, head.export(), token_ids)
    return head, token_ids


def write_scales(path, model, kv_type=INT8, per_channel=True, zero_points=None, **options):
    recipe = Recipe(kv_type, per_channel, kv_type == INT8 if zero_points is None else zero_points)
    config = EngineConfig.from_options({"model": model, **options})
    return calibrate(config, recipe, path, None, max_loss=np.inf)


def write_rough_scales(path, model, **options):
    """From less text, for a test that any scales will do for."""
    with mock.patch("fastdeploy_mtp.calibration.texts._TOKENS", 1200):
        write_scales(path, model, **options)


def set_costs(engine, free_tokens, head_share=0.03):
    """Stands in for the clock: tokens are nearly free up to a number, and cost in full after it."""
    most, drafter = engine.runner.limits.sampled_tokens, engine.runner.drafter
    seconds = {count: max(1 + count / 100, count / free_tokens) for count in token_counts(most + 1)}
    head = PassCost({count: head_share * each for count, each in seconds.items()}, 1e-9, most)
    heads = {source: head for source, each in enumerate(drafter.proposers) if each.num_layers}
    drafter.costs = StepCosts(PassCost(seconds, 1e-9, most), heads, learns=False)


class InProcess(InProcessEngine):
    """The real engine without its sockets. It keeps every step's drafts and tokens."""

    def __init__(self, model, **options):
        super().__init__(EngineConfig.from_options({"model": model, **options}))
        self.deltas = defaultdict(list)
        self.branched = 0  # how many trees did
        self.drafts = defaultdict(dict)  # request id -> position of the first draft -> tokens

    def step(self):
        """Returns the plan that it submitted."""
        for delta in super().step(while_waiting=self._note_plan):
            self.deltas[delta.request_id].append(delta)
        step = self.runner.last_step
        for index, tree in step.trees.items():
            self._note_drafts(step.runs[index], tree.chosen)
        return self._plan

    def _note_plan(self):
        self._plan = self._plans[-1]

    def _note_drafts(self, run, drafts):
        if drafts:
            self.branched += len({node.parent for node in drafts}) < len(drafts)
            self.drafts[run.request_id][run.start + 1] = [node.path[-1] for node in drafts]

    def finish(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        while self.scheduler.has_work:
            self.step()

    def clipping(self):
        """Of all workers. An empty step fetches the count."""
        self.step()
        return self.scheduler.stats().clipping

    def tokens(self, request_id):
        return [token for delta in self.deltas[request_id] for token in delta.token_ids]

    def logprobs(self, request_id):
        return [entry for delta in self.deltas[request_id] for entry in delta.logprobs]

    def sources(self):
        """How many accepted drafts each drafter gave."""
        return Counter(s for deltas in self.deltas.values() for d in deltas for s in d.accepted)

    def accepted(self, request_id):
        return sum(len(delta.accepted) for delta in self.deltas[request_id])


def spy_on_draft_logits(engine):
    """A list that gains the logits of each pass of a drafter."""
    found, rank_drafts = [], engine.runner.backend.rank_drafts

    def keep(logits, specs, *others):
        found.append(logits.read(len(specs)).copy())
        rank_drafts(logits, specs, *others)

    engine.runner.backend.rank_drafts = keep
    return found


def spy_on_moves(engine):
    """A list that gains each KV move of an accepted draft from a side branch."""
    moves, move_kv = [], engine.runner.target.move_kv
    engine.runner.target.move_kv = lambda each: (moves.extend(each.slots), move_kv(each))
    return moves


def new_tree(token_ids, max_nodes=16, history=None):
    sequence = SequenceState(Admission(Request(0, token_ids, Sampling(9)), []))
    return Tree(sequence, history or DraftHistory(), max_nodes, 0, 0, [0])
