"""Drafts with an MTP head.

The head needs a row for every committed token. Those rows wait in the target's own buffers and
join the next step's first draft pass, so k drafts cost k passes and rejected rows cost nothing.
That pass takes all waiting rows, also of requests that have ended or been preempted, and precedes
every other use of the cache. So a block is whole before a prefix hit can read it.
"""

import math
from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.backend import (
    Backend,
    Buffer,
    KVCache,
    LogitEdits,
    Rows,
    Samples,
    SampleSpec,
    filled_buffer,
)
from fastdeploy_mtp.models.layers import Limits
from fastdeploy_mtp.models.mtp_head import MtpHead
from fastdeploy_mtp.models.rows import Span, Visibility, make_rows, slot_of
from fastdeploy_mtp.speculative.budget import DraftBudget
from fastdeploy_mtp.speculative.proposer import Draft


class MtpProposer:
    def __init__(
        self,
        backend: Backend,
        head: MtpHead,
        limits: Limits,
        cache: KVCache,
        target_rows: Rows,
        target_hidden: Buffer,
        next_tokens: Buffer,
    ) -> None:
        self._backend = backend
        self._head = head
        self._block_size = limits.block_size
        self._rows = rows = make_rows(backend, limits, target_rows.block_tables)
        self._visibility = Visibility(backend, rows, limits)
        self._num_drafting = backend.buffer((1,), "int32")
        self._drafting_rows = backend.buffer((limits.sequences,), "int32")
        self._hidden_rows = backend.buffer((limits.rows,), "int32")
        self._samples = Samples(
            backend.buffer((limits.sequences, 1), "int32"),
            backend.buffer((limits.sequences, 1), "float32"),
        )
        self._token_of_column = filled_buffer(backend, head.token_ids)
        self._column_of_token = np.full(head.config.vocab_size, -1, np.int32)
        self._column_of_token[head.token_ids] = np.arange(len(head.token_ids))

        def first_pass() -> None:
            backend.build_mtp_rows(
                target_rows,
                next_tokens,
                self._num_drafting,
                self._drafting_rows,
                rows,
                self._hidden_rows,
            )
            head.forward(rows, self._num_drafting, target_hidden, self._hidden_rows, cache)

        self._first_pass = backend.record(first_pass)
        self._later_pass = backend.record(
            lambda: head.forward(rows, self._num_drafting, head.hidden, self._hidden_rows, cache)
        )

    def propose(self, drafts: Sequence[Draft], budget: DraftBudget) -> None:
        active = [drafts[i] for i in budget.choose_to_extend([1.0] * len(drafts))]
        active.sort(key=lambda draft: draft.last_row)
        self._drafting_rows.write([draft.last_row for draft in active])
        self._describe_drafting_rows(active)
        self._first_pass()
        while active:
            growing = self._sample(active, budget)
            survivals = [active[row].survival for row in growing]
            hidden_rows = [growing[i] for i in budget.choose_to_extend(survivals)]
            active = [active[row] for row in hidden_rows]
            if active:
                self._extend(active, hidden_rows)

    def _describe_drafting_rows(self, active: Sequence[Draft]) -> None:
        self._num_drafting.write([len(active)])
        if active:
            self._rows.table_of_row.write([draft.table for draft in active])
            self._visibility.update([Span(_newest_position(draft), 1) for draft in active])

    def _extend(self, active: Sequence[Draft], hidden_rows: list[int]) -> None:
        rows, size = self._rows, self._block_size
        rows.count.write([len(active)])
        rows.token_ids.write([draft.token_ids[-1] for draft in active])
        rows.positions.write([_newest_position(draft) for draft in active])
        rows.slots.write([slot_of(d.block_ids, size, _newest_position(d)) for d in active])
        self._hidden_rows.write(hidden_rows)
        self._describe_drafting_rows(active)
        self._later_pass()

    def _sample(self, active: Sequence[Draft], budget: DraftBudget) -> list[int]:
        """Adds a token to each draft that the budget allows. Returns the rows that may grow on."""
        specs = [self._for_head(draft.sample_spec(draft.token_ids)) for draft in active]
        self._backend.sample(self._head.logits, specs, self._samples, self._token_of_column)
        token_ids = self._samples.token_ids.read(len(active)).tolist()
        logprobs = self._samples.logprobs.read(len(active)).tolist()
        growing = []
        for row, draft in enumerate(active):
            draft.survival *= math.exp(logprobs[row][0])
            if budget.spend_row(draft.survival):
                draft.token_ids.append(token_ids[row][0])
                if len(draft.token_ids) < draft.max_tokens:
                    growing.append(row)
        return growing

    def _for_head(self, spec: SampleSpec) -> SampleSpec:
        """The target's recipe, noise included, over the head's smaller vocabulary."""
        edits = spec.edits
        if edits is not None:
            columns = self._column_of_token[edits.columns]
            kept = columns >= 0
            edits = LogitEdits(columns[kept], edits.repetition_penalties[kept], edits.biases[kept])
        return spec._replace(num_logprobs=0, edits=edits)


def _newest_position(draft: Draft) -> int:
    return draft.position + len(draft.token_ids)
