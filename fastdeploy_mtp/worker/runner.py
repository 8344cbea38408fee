"""Runs one step: draft, one target pass over all rows, sample, accept."""

import time
from collections.abc import Sequence
from concurrent import futures
from typing import NamedTuple

from fastdeploy_mtp.backend import REJECTED, Backend
from fastdeploy_mtp.ipc.messages import Run, RunResult, StepPlan, StepResult
from fastdeploy_mtp.models.rows import Limits, slot_of
from fastdeploy_mtp.speculative.budget import Load
from fastdeploy_mtp.speculative.cost import Work
from fastdeploy_mtp.speculative.drafter import Drafter, Spending
from fastdeploy_mtp.speculative.tree import Tree
from fastdeploy_mtp.worker.batch import Batch
from fastdeploy_mtp.worker.grammar import PATIENCE_SECONDS, GrammarState, Matchers
from fastdeploy_mtp.worker.sequence import SequenceState
from fastdeploy_mtp.worker.target import Target


class Step(NamedTuple):
    """One that has begun."""

    plan: StepPlan
    left_out: dict[int, RunResult]
    runs: list[Run]
    trees: dict[int, Tree]  # by the index of their run
    load: Load
    spending: Spending
    batch: Batch


class StepRunner:
    def __init__(
        self,
        backend: Backend,
        target: Target,
        drafter: Drafter | None,
        limits: Limits,
        matchers: Matchers,
    ) -> None:
        self.backend = backend
        self.target = target
        self.drafter = drafter
        self.limits = limits
        self._matchers = matchers
        self._sequences: dict[int, SequenceState] = {}
        # For each request that the last pass gave a token, the row that gave it.
        self._last_rows: dict[int, int] = {}
        self._follows_a_pass = False

    def step(self, plan: StepPlan) -> StepResult:
        return self.finish(self.begin(plan))

    def begin(self, plan: StepPlan) -> Step:
        """A pipeline begins one step for each stage, and then one after each that it finishes.

        So the head always catches up on a finished pass before its buffers are written again.
        """
        self._update_sequences(plan)
        left_out = self._await_grammars(plan.runs)
        runs = [run for run in plan.runs if run.request_id not in left_out]
        self.target.set_block_tables([run.block_ids for run in runs])
        load, trees, spending = _load(runs), self._plant_trees(runs), Spending()
        if self.drafter and self._follows_a_pass:
            spending = self.drafter.draft(list(trees.values()), load)
        for tree in trees.values():
            if (guide := tree.subject.guide) and not guide.prepare([n.path for n in tree.chosen]):
                tree.chosen = []
        self._last_rows, self._follows_a_pass = {}, False

        started, batch = time.perf_counter(), Batch(self.limits.block_size, spending.least_chance)
        for table, run in enumerate(runs):
            drafts = trees[table].chosen if table in trees else []
            batch.add(run, self._sequences[run.request_id], drafts)
        if runs:
            self.target.begin(batch)
        batch.seconds += time.perf_counter() - started
        return Step(plan, left_out, runs, trees, load, spending, batch)

    def finish(self, step: Step) -> StepResult:
        started, results = time.perf_counter(), []
        if step.runs:
            results = self._verify(step.runs, step.batch)
            self._follows_a_pass = True
        for table, tree in step.trees.items():
            results[table].num_drafted = len(tree.chosen)
        if self.drafter and results:
            outcomes = [
                (tree, results[table].token_ids)
                for table, tree in step.trees.items()
                if not results[table].error
            ]
            seconds = step.batch.seconds + time.perf_counter() - started
            self.drafter.learn(outcomes, step.load, step.spending, seconds)
        computed, layers = iter(results), self.target.layers
        return StepResult(
            [step.left_out.get(run.request_id) or next(computed) for run in step.plan.runs],
            layers.clipping(),
            layers.traffic,
        )

    def _update_sequences(self, plan: StepPlan) -> None:
        for request_id in plan.released:
            sequence = self._sequences.pop(request_id)
            self._last_rows.pop(request_id, None)
            if self.drafter:
                self.drafter.release(sequence.subject)
            if sequence.grammar:
                sequence.grammar.pending.cancel()
            del sequence.subject  # They hold each other, and a long prompt should go at once.
        if plan.reset_caches and self.drafter:
            self.drafter.reset_caches()
        for admission in plan.admitted:
            request, outputs = admission.request, admission.output_token_ids
            grammar = request.sampling.grammar
            state = GrammarState(self._matchers, grammar, outputs) if grammar else None
            self._sequences[request.request_id] = SequenceState(admission, state)

    def _await_grammars(self, runs: Sequence[Run]) -> dict[int, RunResult]:
        """The results of the requests whose grammar is not ready, or has failed."""
        grammars = {
            run.request_id: sequence.grammar
            for run in runs
            if (sequence := self._sequences[run.request_id]).grammar
            and run.start + run.num_tokens == len(sequence.token_ids)
        }
        if grammars:
            is_idle = sum(each.is_late for each in grammars.values()) == len(runs)
            awaited = [each.pending for each in grammars.values() if is_idle or not each.is_late]
            futures.wait(awaited, PATIENCE_SECONDS)
        left_out = {}
        for request_id, grammar in grammars.items():
            grammar.is_late, error = not grammar.pending.done(), grammar.error
            if error or grammar.is_late:
                left_out[request_id] = RunResult([], postponed=not error, error=error)
            elif not grammar.is_quick:
                self._last_rows.pop(request_id, None)  # which leaves it without drafts
        return left_out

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

    def _verify(self, runs: Sequence[Run], batch: Batch) -> list[RunResult]:
        to_score = {}
        for run in runs:
            sequence, end = self._sequences[run.request_id], run.start + run.num_tokens
            to_score[run.request_id] = sequence.prompt_tokens_to_score(run.start, end)
        next_tokens = self.target.finish(batch)
        moves: list[tuple[int, int]] = []
        results = [
            self._accept(run, batch, index, next_tokens, moves) for index, run in enumerate(runs)
        ]
        if moves:
            self.target.compact(batch, moves)
        for run, sampled, result in zip(runs, batch.sampled, results, strict=True):
            if token_ids := to_score.get(run.request_id):
                num_top = self._sequences[run.request_id].sampling.num_prompt_logprobs or 0
                first_row = sampled.first_row + 1 - run.num_tokens
                result.prompt_logprobs = self.target.score(first_row, token_ids, num_top)
        return results

    def _accept(
        self,
        run: Run,
        batch: Batch,
        index: int,
        next_tokens: list[int],
        moves: list[tuple[int, int]],
    ) -> RunResult:
        """Adds to `moves` the accepted rows that are not where a chain would have had them."""
        sampled, drafts = batch.sampled[index], batch.drafts[index]
        if not sampled.size:
            return RunResult([])
        root = sampled.first_row
        path = [at for at in range(sampled.size) if next_tokens[root + at] != REJECTED]
        token_ids = [next_tokens[root + at] for at in path]
        for position, at in enumerate(path[1:], run.start + run.num_tokens):
            slot = slot_of(run.block_ids, self.limits.block_size, position)
            if slot != batch.slots[root + at]:
                moves.append((root + at, slot))
        sequence = self._sequences[run.request_id]
        if error := sequence.grammar_error(token_ids):
            return RunResult([], error=error)
        sequence.commit(token_ids)
        self._last_rows[run.request_id] = root + path[-1]
        logprobs = None
        if (num_top := sequence.sampling.num_logprobs) is not None:
            logprobs = self.target.logprobs([sampled.first_sample + at for at in path], num_top)
        return RunResult(token_ids, logprobs, accepted=[drafts[at - 1].source for at in path[1:]])


def _load(runs: Sequence[Run]) -> Load:
    contexts = [run.start for run in runs if run.num_tokens == 1]
    prompt_rows = sum(run.num_tokens for run in runs) - len(contexts)
    return Load(Work(len(contexts), sum(contexts), sum(contexts)), prompt_rows)
