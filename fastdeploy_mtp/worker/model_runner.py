"""Runs one step: draft, forward, sample, accept."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from fastdeploy_mtp.backend import REJECTED, Backend
from fastdeploy_mtp.ipc.messages import (
    Clipping,
    Moves,
    Pools,
    Run,
    RunResult,
    StepPlan,
    StepResult,
    TokenLogprobs,
)
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.sampling.grammar import GrammarState, Matchers, wait_for_grammars
from fastdeploy_mtp.sampling.sequence import SequenceState
from fastdeploy_mtp.speculative.budget import StepLoad
from fastdeploy_mtp.speculative.cost import Work
from fastdeploy_mtp.speculative.drafter import DraftCost, Drafter
from fastdeploy_mtp.speculative.tree import Tree
from fastdeploy_mtp.worker.batch import Batch, Sampled
from fastdeploy_mtp.worker.encoder_runner import EncoderRunner
from fastdeploy_mtp.worker.sampler import Sampler, SamplerOutput
from fastdeploy_mtp.worker.target import Target


@dataclass
class Step:
    """A plan with its drafts chosen and its batch laid out."""

    plan: StepPlan
    runs: list[Run]  # the plan's, less those in `skipped`
    skipped: dict[int, RunResult]  # by request id
    trees: dict[int, Tree]  # by index in `runs`
    load: StepLoad
    draft_cost: DraftCost | None
    batch: Batch
    started: float  # when drafting ended and the target's part began
    seconds_queued: float = 0.0  # behind other steps, which is not this one's cost


class ModelRunner:
    last_step: Step
    """The step that finished last, for training and benchmarks, which read its batch."""

    def __init__(
        self,
        backend: Backend,
        target: Target,
        sampler: Sampler,
        drafter: Drafter | None,
        matchers: Matchers,
        limits: Limits,
        pools: Pools,
        encoder: EncoderRunner | None = None,
    ) -> None:
        self.encoder = encoder
        self.backend, self.target, self.sampler = backend, target, sampler
        self.drafter, self.limits, self.pools = drafter, limits, pools
        self._num_batches = 0
        self._matchers = matchers
        self.sequences: dict[int, SequenceState] = {}
        # For each request that got a token from the last pass, the row that it was sampled from.
        # The whole dict is None once the drafter has seen that pass.
        self._last_rows: dict[int, int] | None = None

    def execute(self, plan: StepPlan) -> StepResult:
        self.update(plan)
        return self.run(plan)

    def run(self, plan: StepPlan) -> StepResult:
        """The parts are separate so that a caller can have several steps under way."""
        step = self.prepare(plan)  # draft
        if step.runs:
            self.target.forward(step.batch)
        return self.finish(step)  # sample and accept

    def prepare(self, plan: StepPlan) -> Step:
        """After update(): drafts, and lays out the batch."""
        runs, skipped = self.settle(plan.runs, {})
        self.target.set_block_tables(runs)
        load = load_of(runs)
        trees, draft_cost = self._draft(runs, load)

        self._num_batches += bool(runs)
        started, batch = time.perf_counter(), Batch(self.limits, self._num_batches)
        for index, run in enumerate(runs):
            drafts = trees[index].chosen if index in trees else []
            batch.add(run, sequence := self.sequences[run.request_id], drafts)
            if self.encoder and (images := sequence.request.images):
                end = run.start + run.num_tokens + 1
                batch.add_images(run, self.encoder.embeddings(images, run.start, end))
        return Step(plan, runs, skipped, trees, load, draft_cost, batch, started)

    def finish(self, step: Step) -> StepResult:
        """After the forward pass: samples, keeps the accepted drafts, and tells the drafter."""
        results = []
        if step.runs:
            results = self.accept(step, self.sampler.sample(step.batch))
            self.target.next_images.clear()
            self.target.next_images.update(step.batch.next_images)
            self._learn(step, results)
        return self.result_of(step, results, self.backend.clipping())

    def result_of(self, step: Step, results: list[RunResult], clipping: Clipping) -> StepResult:
        self.last_step, computed = step, iter(results)
        in_order = [step.skipped.get(run.request_id) or next(computed) for run in step.plan.runs]
        encoded = self.encoder.num_ended if self.encoder else 0
        return StepResult(in_order, clipping, encoded_images=encoded)

    def update(self, plan: StepPlan) -> None:
        """Releases and admits requests, and goes on with any image."""
        for request_id in plan.released:
            sequence = self.sequences.pop(request_id)
            if self._last_rows:
                self._last_rows.pop(request_id, None)
            if self.drafter:
                self.drafter.release(sequence, is_finished=request_id not in plan.preempted)
            if sequence.grammar:
                sequence.grammar.pending.cancel()
        if plan.reset_caches and self.drafter:
            self.drafter.reset_caches()
        for admission in plan.admitted:
            request, outputs = admission.request, admission.output_token_ids
            grammar = request.sampling.grammar
            state = GrammarState(self._matchers, grammar, outputs) if grammar else None
            self.sequences[request.request_id] = SequenceState(admission, state)
        if self.encoder:
            self.encoder.execute(plan)

    def settle(
        self, planned: Sequence[Run], unread: Mapping[int, Sampled]
    ) -> tuple[list[Run], dict[int, RunResult]]:
        """The runs as they can be computed now, and the results of those that cannot.

        `unread` has the requests whose last tokens are still on the device.
        """
        runs, skipped = [], {}
        for run in planned:
            sequence, before = self.sequences[run.request_id], unread.get(run.request_id)
            start = len(sequence.token_ids) - (not before)
            if not run.is_ahead:
                runs.append(run)
            elif sequence.has_ended or start < run.start:  # Its last run may have been skipped.
                skipped[run.request_id] = RunResult([], postponed=True)
            else:
                tokens_left = sequence.tokens_left - (before.size if before else 0)
                drafts = max(0, min(run.max_drafts, tokens_left - 1))
                runs.append(replace(run, start=start, max_drafts=drafts))
        skipped |= self._skip_late_grammars(runs)
        return [run for run in runs if run.request_id not in skipped], skipped

    def take_last_rows(self) -> dict[int, int] | None:
        """The drafter sees each pass of the target once, before the next overwrites its outputs."""
        last_rows, self._last_rows = self._last_rows, None
        return last_rows

    def _skip_late_grammars(self, runs: Sequence[Run]) -> dict[int, RunResult]:
        """The results of the requests whose grammar is not ready, or has failed."""
        grammars = {
            run.request_id: sequence.grammar
            for run in runs
            if (sequence := self.sequences[run.request_id]).grammar
            and run.start + run.num_tokens == len(sequence.token_ids)
        }
        if grammars:
            wait_for_grammars(grammars.values(), has_other_work=len(grammars) < len(runs))
        return {
            request_id: RunResult([], postponed=not error, error=error)
            for request_id, grammar in grammars.items()
            if (error := grammar.error) or grammar.is_late
        }

    def _draft(
        self, runs: Sequence[Run], load: StepLoad
    ) -> tuple[dict[int, Tree], DraftCost | None]:
        last_rows = self.take_last_rows()
        if not self.drafter or last_rows is None:
            return {}, None
        trees = {}
        for index, run in enumerate(() if self.drafter.is_resting else runs):
            sequence, row = self.sequences[run.request_id], last_rows.get(run.request_id)
            is_slow = sequence.grammar and not sequence.grammar.is_quick
            if run.max_drafts and row is not None and not is_slow:
                trees[index] = self.drafter.new_tree(sequence, run, row, index)
        return trees, self.drafter.draft(list(trees.values()), load)

    def accept(self, step: Step, output: SamplerOutput) -> list[RunResult]:
        """Commits each request's accepted drafts and the token that follows them."""
        batch, next_tokens, results, moves = step.batch, output.next_tokens, [], Moves()
        self._last_rows = {}
        to_score = self._prompt_tokens_to_score(step.runs)
        for run, sampled, drafts in zip(step.runs, batch.sampled, batch.drafts, strict=True):
            root, sequence = sampled.first_row, self.sequences[run.request_id]
            # Offsets from the root: 0, and then the accepted drafts. Empty in mid-prompt.
            path = [at for at in range(sampled.size) if next_tokens[root + at] != REJECTED]
            token_ids = [next_tokens[root + at] for at in path]
            error = sequence.grammar_error(token_ids) if path else None
            results.append(result := RunResult([] if error else token_ids, error=error))
            if not result.token_ids or (run.is_ahead and sequence.has_ended):
                continue
            sequence.commit(token_ids)
            self._last_rows[run.request_id] = root + path[-1]
            batch.accept(run, [root + at for at in path[1:]], moves)
            if self.drafter:
                result.accepted = [self.drafter.source_of(drafts[at - 1]) for at in path[1:]]
            if (num_top := sequence.sampling.num_logprobs) is not None:
                samples = [sampled.first_sample + at for at in path]
                result.logprobs = output.logprobs(samples, num_top)
        if moves:
            self.target.move_kv(moves)
        if moves.slots:  # A drafter reads these to fill its own cache.
            self.target.rows.slots.write(batch.slots)
        for index, token_ids in to_score.items():
            results[index].prompt_logprobs = self._score_prompt(step, index, token_ids)
        return results

    def _prompt_tokens_to_score(self, runs: Sequence[Run]) -> dict[int, list[int]]:
        """By index in `runs`, for the requests that want prompt logprobs."""
        found = {}
        for index, run in enumerate(runs):
            sequence = self.sequences[run.request_id]
            if token_ids := sequence.prompt_tokens_to_score(run.start, run.start + run.num_tokens):
                found[index] = token_ids
        return found

    def _score_prompt(self, step: Step, index: int, token_ids: list[int]) -> list[TokenLogprobs]:
        run = step.runs[index]
        num_top = self.sequences[run.request_id].sampling.num_prompt_logprobs or 0
        first_row = step.batch.sampled[index].first_row + 1 - run.num_tokens
        return self.sampler.prompt_logprobs(first_row, token_ids, num_top)

    def _learn(self, step: Step, results: Sequence[RunResult]) -> None:
        outcomes = []
        for index, tree in step.trees.items():
            results[index].num_drafted = len(tree.chosen)
            if not results[index].error:
                outcomes.append((tree, results[index].token_ids))
        if self.drafter:
            seconds = time.perf_counter() - step.started - step.seconds_queued
            self.drafter.learn(outcomes, step.load, step.draft_cost, seconds)


def load_of(runs: Sequence[Run]) -> StepLoad:
    contexts = [run.start for run in runs if run.num_tokens == 1]
    prompt_tokens = sum(run.num_tokens for run in runs) - len(contexts)
    return StepLoad(Work(len(contexts), sum(contexts), sum(contexts)), prompt_tokens)
