"""Runs one step: draft, one target pass over all rows, sample, accept."""

import time
from collections.abc import Sequence

from fastdeploy_mtp.backend import REJECTED, Backend
from fastdeploy_mtp.ipc.messages import Run, RunResult, StepPlan, StepResult
from fastdeploy_mtp.models.layers import Limits
from fastdeploy_mtp.speculative.budget import Load
from fastdeploy_mtp.speculative.cost import Work
from fastdeploy_mtp.speculative.drafter import Drafter
from fastdeploy_mtp.speculative.tree import Node, Tree
from fastdeploy_mtp.worker.batch import Batch, Sampled
from fastdeploy_mtp.worker.sequence import SequenceState
from fastdeploy_mtp.worker.target import Target


class StepRunner:
    def __init__(
        self, backend: Backend, target: Target, drafter: Drafter | None, limits: Limits
    ) -> None:
        self.backend = backend
        self.target = target
        self.drafter = drafter
        self.limits = limits
        self._sequences: dict[int, SequenceState] = {}
        # For each request that the last pass gave a token, the row that gave it.
        self._last_rows: dict[int, int] = {}
        self._follows_a_pass = False

    def step(self, plan: StepPlan) -> StepResult:
        self._update_sequences(plan)
        load, trees = _load(plan.runs), self._plant_trees(plan.runs)
        if self.drafter and self._follows_a_pass:
            self.drafter.draft(list(trees.values()), load)
        self._last_rows = {}
        self._follows_a_pass = bool(plan.runs)
        if not plan.runs:
            return StepResult([], self.backend.clipping())

        started = time.perf_counter()
        drafts = [trees[table].chosen if table in trees else [] for table in range(len(plan.runs))]
        results = self._verify(plan.runs, drafts)
        if self.drafter:
            outcomes = [(tree, results[table].token_ids) for table, tree in trees.items()]
            self.drafter.learn(outcomes, load, time.perf_counter() - started)
        return StepResult(results, self.backend.clipping())

    def _update_sequences(self, plan: StepPlan) -> None:
        for request_id in plan.released:
            sequence = self._sequences.pop(request_id)
            self._last_rows.pop(request_id, None)
            if self.drafter:
                self.drafter.release(sequence.subject)
            del sequence.subject  # They hold each other, and a long prompt should go at once.
        if plan.reset_caches and self.drafter:
            self.drafter.reset_caches()
        for admission in plan.admitted:
            self._sequences[admission.request.request_id] = SequenceState(admission)
        for table, run in enumerate(plan.runs):
            self.target.rows.block_tables.write_row(table, run.block_ids)

    def _plant_trees(self, runs: Sequence[Run]) -> dict[int, Tree]:
        return {
            table: Tree(
                self._sequences[run.request_id].subject,
                run.max_drafts,
                self._last_rows[run.request_id],
                table,
                run.block_ids,
            )
            for table, run in enumerate(runs)
            if run.max_drafts and run.request_id in self._last_rows
        }

    def _verify(self, runs: Sequence[Run], drafts: Sequence[Sequence[Node]]) -> list[RunResult]:
        batch = Batch(self.limits.block_size)
        for run, nodes in zip(runs, drafts, strict=True):
            batch.add(run, self._sequences[run.request_id], nodes)
        next_tokens = self.target.run(batch)
        moves: list[tuple[int, int]] = []
        results = [
            self._accept(run, sampled, nodes, next_tokens, moves)
            for run, sampled, nodes in zip(runs, batch.sampled, drafts, strict=True)
        ]
        if moves:
            self.target.compact(batch, moves)
        return results

    def _accept(
        self,
        run: Run,
        sampled: Sampled,
        drafts: Sequence[Node],
        next_tokens: list[int],
        moves: list[tuple[int, int]],
    ) -> RunResult:
        """Adds to `moves` the accepted rows that are not where a chain would have had them."""
        if not sampled.size:
            return RunResult([])
        root = sampled.first_row
        path = [at for at in range(sampled.size) if next_tokens[root + at] != REJECTED]
        token_ids = [next_tokens[root + at] for at in path]
        if path[-1] >= len(path):
            moves += [(root + at, root + depth) for depth, at in enumerate(path) if at != depth]
        sequence = self._sequences[run.request_id]
        sequence.commit(token_ids)
        self._last_rows[run.request_id] = root + path[-1]
        logprobs = None
        if (num_top := sequence.sampling.num_logprobs) is not None:
            logprobs = self.target.logprobs([sampled.first_sample + at for at in path], num_top)
        return RunResult(
            token_ids, logprobs, len(drafts), [drafts[at - 1].source for at in path[1:]]
        )


def _load(runs: Sequence[Run]) -> Load:
    contexts = [run.start for run in runs if run.num_tokens == 1]
    prompt_rows = sum(run.num_tokens for run in runs) - len(contexts)
    return Load(Work(len(contexts), sum(contexts), sum(contexts)), prompt_rows)
