"""Runs one step: draft, one target pass over all rows, sample, accept."""

from typing import NamedTuple

from fastdeploy_mtp.backend import REJECTED, Backend, KVCache, Samples
from fastdeploy_mtp.ipc.messages import (
    Admission,
    Request,
    Run,
    RunResult,
    Sampling,
    StepPlan,
    StepResult,
    TokenLogprobs,
)
from fastdeploy_mtp.models.layers import Limits
from fastdeploy_mtp.models.llama import Llama
from fastdeploy_mtp.models.mtp_head import MtpHead
from fastdeploy_mtp.models.rows import Visibility, make_rows
from fastdeploy_mtp.sampling_params import MAX_LOGPROBS
from fastdeploy_mtp.speculative.budget import DraftBudget
from fastdeploy_mtp.speculative.mtp import MtpProposer
from fastdeploy_mtp.speculative.proposer import Draft, Proposer
from fastdeploy_mtp.worker.batch import Batch, Sampled
from fastdeploy_mtp.worker.sequence import SequenceState


class Caches(NamedTuple):
    layers: list[KVCache]
    head: KVCache | None


class StepRunner:
    def __init__(
        self,
        backend: Backend,
        model: Llama,
        head: MtpHead | None,
        limits: Limits,
        caches: Caches,
        adaptive: bool,
    ) -> None:
        self.backend = backend
        self.model = model
        self.limits = limits
        self.caches = caches
        self.rows = rows = make_rows(backend, limits)
        self._adaptive = adaptive
        self._sequences: dict[int, SequenceState] = {}
        # For each request that the last pass gave a token, the row that gave it.
        self._last_rows: dict[int, int] = {}
        self._head_rows_wait = False

        self._visibility = Visibility(backend, rows, limits)
        self._next_tokens = backend.buffer((limits.rows,), "int32")
        self._num_sampled = backend.buffer((1,), "int32")
        self._sampled_rows = backend.buffer((limits.sampled_rows,), "int32")
        shape = (limits.sampled_rows, 1 + MAX_LOGPROBS)
        self._samples = Samples(backend.buffer(shape, "int32"), backend.buffer(shape, "float32"))

        def target_pass() -> None:
            model.forward(rows, caches.layers)
            model.compute_logits(self._num_sampled, self._sampled_rows)

        self._target_pass = backend.record(target_pass)
        self._proposer: Proposer | None = None
        if head:
            self._proposer = MtpProposer(
                backend, head, limits, caches.head, rows, model.hidden, self._next_tokens
            )

    def step(self, plan: StepPlan, *, draft_in_full: bool = False) -> StepResult:
        for request_id in plan.released:
            del self._sequences[request_id]
            self._last_rows.pop(request_id, None)
        for admission in plan.admitted:
            self._sequences[admission.request.request_id] = SequenceState(admission)
        for table, run in enumerate(plan.runs):
            self.rows.block_tables.write_row(table, run.block_ids)

        drafts = self._draft(plan.runs, adaptive=self._adaptive and not draft_in_full)
        self._last_rows = {}
        self._head_rows_wait = bool(plan.runs)
        if not plan.runs:
            return StepResult([], self.backend.clipping())

        batch = Batch(self.limits.block_size)
        for table, run in enumerate(plan.runs):
            drafted = drafts[table].token_ids if table in drafts else ()
            batch.add(run, self._sequences[run.request_id], drafted)
        next_tokens = self._run_target(batch)
        pairs = zip(plan.runs, batch.sampled, strict=True)
        results = [self._accept(run, sampled, next_tokens) for run, sampled in pairs]
        return StepResult(results, self.backend.clipping())

    def warm_up(self, max_drafts: int) -> None:
        """Takes a request through prefill, drafting and release, as a real one goes."""
        max_drafts = max(0, min(max_drafts, self.limits.rows - 1, self.limits.context - 2, 4))
        request = Request(0, [0], Sampling(max_tokens=2 + max_drafts, temperature=1.0))
        self.step(StepPlan([], [Admission(request, [])], [Run(0, 0, 1, 0, [0])]))
        self.step(StepPlan([], [], [Run(0, 1, 1, max_drafts, [0])]), draft_in_full=True)
        self.step(StepPlan([0], [], []))
        self.backend.reset_clipping()

    def _draft(self, runs: list[Run], adaptive: bool) -> dict[int, Draft]:
        if self._proposer is None or not self._head_rows_wait:
            return {}
        drafts = {
            table: Draft(
                self._last_rows[run.request_id],
                run.start - 1,
                table,
                run.block_ids,
                run.max_drafts,
                self._sequences[run.request_id].sample_spec,
            )
            for table, run in enumerate(runs)
            if run.max_drafts and run.request_id in self._last_rows
        }
        # Prompt rows are not counted: beside a chunk, a draft adds little to a stream's wait.
        spare_rows = self.backend.cheap_rows - sum(run.num_tokens == 1 for run in runs)
        self._proposer.propose(list(drafts.values()), DraftBudget(spare_rows, adaptive=adaptive))
        return drafts

    def _run_target(self, batch: Batch) -> list[int]:
        """Returns each row's next token, or REJECTED."""
        rows = self.rows
        rows.count.write([len(batch.token_ids)])
        rows.token_ids.write(batch.token_ids)
        rows.positions.write(batch.positions)
        rows.slots.write(batch.slots)
        rows.parents.write(batch.parents)
        rows.table_of_row.write(batch.table_of_row)
        self._visibility.update(batch.spans)
        self._next_tokens.write(batch.next_tokens)
        self._num_sampled.write([len(batch.sampled_rows)])
        self._sampled_rows.write(batch.sampled_rows)

        self._target_pass()
        if batch.sampled_rows:
            self.backend.sample(self.model.logits, batch.sample_specs, self._samples)
            self.backend.verify_drafts(
                self._num_sampled, self._sampled_rows, self._samples, rows, self._next_tokens
            )
        return self._next_tokens.read(len(batch.token_ids)).tolist()

    def _accept(self, run: Run, sampled: Sampled, next_tokens: list[int]) -> RunResult:
        if not sampled.size:
            return RunResult([])
        chain = next_tokens[sampled.first_row : sampled.first_row + sampled.size]
        token_ids = [token for token in chain if token != REJECTED]
        sequence = self._sequences[run.request_id]
        sequence.commit(token_ids)
        self._last_rows[run.request_id] = sampled.first_row + len(token_ids) - 1
        logprobs = None
        if (num_top := sequence.sampling.num_logprobs) is not None:
            logprobs = self._read_logprobs(sampled.first_sample, len(token_ids), num_top)
        return RunResult(token_ids, logprobs, sampled.size - 1)

    def _read_logprobs(self, first: int, count: int, num_top: int) -> list[TokenLogprobs]:
        width = 1 + min(num_top, self.model.config.vocab_size)
        token_ids = self._samples.token_ids.read(first + count)[first:, :width].tolist()
        logprobs = self._samples.logprobs.read(first + count)[first:, :width].tolist()
        return [
            TokenLogprobs(ids[0], values[0], list(zip(ids[1:], values[1:], strict=True)))
            for ids, values in zip(token_ids, logprobs, strict=True)
        ]
