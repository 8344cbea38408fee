"""Keeps a card busy: a step is launched whole, and read only once the next one is behind it.

That suits a step for which the host needs none of the newest tokens. Any other step goes to the
ModelRunner, after the one before it has been read.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastdeploy_mtp.backend import AsyncOps, Readback
from fastdeploy_mtp.ipc.messages import Run, RunResult, StepPlan, StepResult
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.speculative.chain_drafter import ChainDrafter
from fastdeploy_mtp.speculative.device_chains import Chain, DeviceChains
from fastdeploy_mtp.worker.batch import Batch, Sampled
from fastdeploy_mtp.worker.model_runner import ModelRunner, Step, load_of
from fastdeploy_mtp.worker.sampler import SamplerOutput
from fastdeploy_mtp.worker.target import LocalTarget


class _Launched(NamedTuple):
    step: Step
    sampled: dict[int, Sampled]  # by request id, for those that will get tokens
    wait: Callable[[], Readback]


class AsyncRunner:
    def __init__(
        self, runner: ModelRunner, target: LocalTarget, ops: AsyncOps, plan: LoadPlan
    ) -> None:
        speculative, limits = plan.config.speculative_config, plan.limits
        self._runner, self._target, self._ops = runner, target, ops
        self._has_next_plan = plan.options.async_scheduling
        self._drafter = runner.drafter and ChainDrafter(runner.drafter, speculative)
        self._on_device = DeviceChains(runner.backend, ops, limits, speculative.max_drafts)
        # Only the host moves a window, turns M-RoPE, or takes a state through accepted drafts.
        self._can_shift = not (limits.window or limits.mrope or limits.has_states)
        self._unread: _Launched | None = None
        self._read_at = 0.0

    def submit(self, plan: StepPlan) -> Iterator[StepResult]:
        self._runner.update(plan)
        length = self._chain_length(plan)
        if self._unread and (length is None or not self._can_follow(self._unread, plan, length)):
            yield self._read(self._unread)
            self._unread = None
        if length is None:
            yield self._runner.run(plan)
            return
        unread, self._unread = self._unread, self._launch(plan, length, self._unread)
        if not self._has_next_plan:
            unread, self._unread = self._unread, None
        if unread:
            yield self._read(unread)

    def _chain_length(self, plan: StepPlan) -> int | None:
        """None if the host must see the step's tokens."""
        pairs = [(self._runner.sequences[run.request_id], run.start) for run in plan.runs]
        if not pairs or any(sequence.needs_host(start) for sequence, start in pairs):
            return None
        left_out = sum(sequence.reads_outputs for sequence, _ in pairs)
        return self._drafter.choose_length(load_of(plan.runs), left_out) if self._drafter else 0

    def _can_follow(self, unread: _Launched, plan: StepPlan, length: int) -> bool:
        for request_id, sampled in unread.sampled.items():
            sequence = self._runner.sequences[request_id]
            if sequence.reads_outputs:
                return False
            if sampled.size > 1 and (
                not self._can_shift or sequence.reaches_min_tokens(sampled.size + length)
            ):
                return False
        return True

    def _launch(self, plan: StepPlan, length: int, unread: _Launched | None) -> _Launched:
        runner, on_device, awaited = self._runner, self._on_device, unread.sampled if unread else {}
        runs, skipped = runner.settle(plan.runs, awaited)
        batch, last_rows = Batch(runner.limits), runner.take_last_rows() if runs else None
        step = Step(plan, runs, skipped, {}, load_of(runs), None, batch, time.perf_counter())
        if not runs:
            return _Launched(step, {}, self._ops.read_later([]))
        self._target.set_block_tables(runs)
        if unread and unread.step.runs:
            last_rows = {request_id: each.first_row for request_id, each in awaited.items()}
        chains = self._lay_out_chains(runs, length, last_rows or {}, awaited)
        on_device.begin(list(chains.values()), len(runs), runner.sampler.next_tokens)
        if self._drafter and last_rows is not None:
            self._drafter.draft([each for each in chains.values() if each.length], on_device)
        self._target.next_images.clear()

        nodes = self._drafter.nodes if self._drafter else []
        for table, run in enumerate(runs):
            drafts = nodes[: chains[table].length] if table in chains else []
            batch.add(run, runner.sequences[run.request_id], drafts)
        links = [(each, depth) for each in chains.values() for depth in range(1 + each.length)]
        rows = zip(batch.sampled_rows, links, strict=True)
        unknown = [(row, link) for row, link in rows if link[1] or link[0].unread_rows]

        def fill_in() -> None:
            on_device.write_tokens(unknown, self._target.rows.token_ids)
            on_device.shift(self._target.rows, len(batch.token_ids))

        self._target.forward(batch, fill_in)
        wait = runner.sampler.sample_later(self._ops, batch, on_device.noise_keys(links))
        sampled = {runs[table].request_id: batch.sampled[table] for table in chains}
        return _Launched(step, sampled, wait)

    def _lay_out_chains(
        self, runs: list[Run], length: int, last_rows: dict[int, int], awaited: dict[int, Sampled]
    ) -> dict[int, Chain]:
        """By index in `runs`, for those that end in a sampled token."""
        chains = {}
        for table, run in enumerate(runs):
            sequence, end = self._runner.sequences[run.request_id], run.start + run.num_tokens
            if end >= len(sequence.token_ids):
                can_draft = run.request_id in last_rows and not sequence.reads_outputs
                drafts = min(length, run.max_drafts) * can_draft
                row, before = last_rows.get(run.request_id, 0), awaited.get(run.request_id)
                shape = end - 1, drafts, row, before.size if before else 0
                chains[table] = Chain(sequence, table, run.block_ids, *shape)
        return chains

    def _read(self, launched: _Launched) -> StepResult:
        step, (arrays, clipping) = launched.step, launched.wait()
        began, self._read_at = max(step.started, self._read_at), time.perf_counter()
        results: list[RunResult] = []
        if step.runs:
            results = self._runner.accept(step, SamplerOutput(arrays[0].tolist(), *arrays[1:]))
            for result, drafts in zip(results, step.batch.drafts, strict=True):
                result.num_drafted = len(drafts)
            if self._drafter:
                outcomes = [(each.num_drafted, len(each.accepted)) for each in results]
                self._drafter.learn(outcomes, step.load, self._read_at - began)
        return self._runner.result_of(step, results, clipping)
