"""Takes made-up requests through the real step: first to warm it up, then to time its passes."""

import random
import time

from fastdeploy_mtp.ipc.messages import Admission, Request, Run, Sampling, StepPlan
from fastdeploy_mtp.speculative.cost import PassCost, StepCosts, row_counts
from fastdeploy_mtp.speculative.mtp import MtpProposer
from fastdeploy_mtp.speculative.tree import Node
from fastdeploy_mtp.worker.batch import Batch
from fastdeploy_mtp.worker.runner import StepRunner
from fastdeploy_mtp.worker.scoring import prefill
from fastdeploy_mtp.worker.sequence import SequenceState

# Serving corrects the costs, so a rough start will do, and users wait for it.
_SECONDS = 0.4
_FIRST_ROW_COUNTS = (1, 4, 8, 16)
_CONTEXT = 384


def warm_up(runner: StepRunner, max_drafts: int) -> None:
    """Prefill, drafting and release. The drafter must not have costs yet, or it might not draft."""
    drafts = min(3, max_drafts, runner.limits.sampled_rows - 1, runner.limits.context - 2)
    request = Request(0, [0], Sampling(max_tokens=2 + drafts, temperature=1.0))
    runner.step(StepPlan([], [Admission(request, [])], [Run(0, 0, 1, 0, [0])]))
    runner.step(StepPlan([], [], [Run(0, 1, 1, drafts, [0])]))
    runner.step(StepPlan([0], [], [], reset_caches=True))


def run_every_size(runner: StepRunner, pool_tokens: int) -> None:
    """So that neither a request nor a timing meets a slow first run."""
    limits, vocab_size = runner.limits, runner.target.model.config.vocab_size
    most = min(limits.rows, limits.context - 1, pool_tokens)
    for rows in {min(most, 1 << shift) for shift in range(most.bit_length() + 1)}:
        prefill(runner, [index % vocab_size for index in range(rows)])


def measure_costs(runner: StepRunner, mtp: MtpProposer | None) -> StepCosts:
    """Everything is written to block 0, so the pool stays untouched."""
    limits, deadline = runner.limits, time.perf_counter() + _SECONDS
    most = min(limits.sampled_rows, limits.context)
    seconds: dict[int, float] = {}

    def measure(rows: int) -> None:
        seconds[rows] = min(seconds.get(rows, 1e9), time_target(runner, rows, 0))

    counts = sorted({min(rows, most) for rows in _FIRST_ROW_COUNTS})
    for rows in counts:
        measure(rows)
    # Where the rows no longer hide behind the weights, attention adds its whole time.
    context = min(_CONTEXT, limits.context - counts[-1])
    extra = time_target(runner, counts[-1], context) - seconds[counts[-1]]
    # One timing can be far off, and serving corrects this term only slowly.
    extra = min(max(extra, seconds[counts[-1]] / 20), seconds[counts[-1]] / 5)
    per_row_key = extra / (counts[-1] * max(1, context))
    for rows in 2 * counts + [each for each in row_counts(most) if each not in counts]:
        if time.perf_counter() < deadline:
            measure(rows)
    has_experts = bool(runner.target.model.config.experts)
    target = PassCost(seconds, per_row_key, limits.sampled_rows, is_convex=not has_experts)
    return StepCosts(target, _measure_head(runner, mtp, target) if mtp else None)


def _measure_head(runner: StepRunner, mtp: MtpProposer, target: PassCost) -> PassCost:
    limits, timings = runner.limits, []
    mtp.on_pass = lambda _, seconds: timings.append(seconds)
    warm_up(runner, max_drafts=3)
    # The head is one layer, and its rows cost as the target's do, in proportion.
    one_row = min(timings, default=target.of_rows(1))
    share = one_row / target.of_rows(1)
    counts = row_counts(limits.sampled_rows)
    seconds = {rows: share * target.of_rows(rows) for rows in counts}
    layers = runner.target.model.config.num_hidden_layers
    return PassCost(seconds, target.per_row_key / layers, limits.sampled_rows)


def time_target(runner: StepRunner, rows: int, context: int) -> float:
    sequence = SequenceState(Admission(Request(0, [0] * (context + 1), Sampling(rows)), []))
    blocks = [0] * -(-(context + rows) // runner.limits.block_size)
    runner.target.set_block_tables([blocks])
    chain = [Node(None, ())]
    # Different tokens wake different experts, which is most of what a row costs in such a model.
    vocab_size = runner.target.model.config.vocab_size
    for token in random.Random(rows).choices(range(vocab_size), k=rows - 1):
        chain.append(Node(chain[-1], (*chain[-1].path, token)))
    started = time.perf_counter()
    batch = Batch(runner.limits.block_size)
    batch.add(Run(0, context, 1, rows - 1, blocks), sequence, chain[1:])
    runner.target.begin(batch)
    runner.target.finish(batch)
    return time.perf_counter() - started + batch.seconds
