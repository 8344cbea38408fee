"""The target's part of a step: one pass over all rows, sampling, and keeping what was accepted."""

from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.backend import REJECTED, Backend, Rows, Samples, SampleSpec
from fastdeploy_mtp.ipc.messages import TokenLogprobs
from fastdeploy_mtp.models.decoder import Decoder
from fastdeploy_mtp.models.rows import Limits, Visibility
from fastdeploy_mtp.sampling_params import MAX_LOGPROBS
from fastdeploy_mtp.worker.batch import Batch
from fastdeploy_mtp.worker.layers import Layers
from fastdeploy_mtp.worker.logit_edits import only


class Target:
    def __init__(
        self,
        backend: Backend,
        model: Decoder,
        rows: Rows,
        layers: Layers,
        limits: Limits,
        reject_drafts: bool = False,
    ) -> None:
        self.model, self.rows, self.layers = model, rows, layers
        self.block_ids: list[list[int]] = []
        self.next_tokens = backend.buffer((limits.rows,), "int32")
        self._backend = backend
        self._reject_drafts = reject_drafts
        self._max_sampled = limits.sampled_rows
        self._visibility = Visibility(backend, rows, limits)
        self._num_sampled = backend.buffer((1,), "int32")
        self._sampled_rows = backend.buffer((limits.sampled_rows,), "int32")
        shape = (limits.sampled_rows, 1 + MAX_LOGPROBS)
        self._samples = Samples(backend.buffer(shape, "int32"), backend.buffer(shape, "float32"))

        def logits() -> None:
            model.compute_logits(self._num_sampled, self._sampled_rows)

        def conclude() -> None:
            layers.issue_rest()
            model.normalize(rows.count)
            logits()

        self._logits, self._conclude = map(backend.record, (logits, conclude))

    def set_block_tables(self, block_ids: list[list[int]]) -> None:
        """For the next batch, and for the head's passes before it."""
        self.block_ids = block_ids
        for table, blocks in enumerate(block_ids):
            self.rows.block_tables.write_row(table, blocks)

    def begin(self, batch: Batch) -> None:
        batch.describe(self.rows)
        self._visibility.update(batch.spans)
        self.layers.begin(batch)

    def finish(self, batch: Batch) -> list[int]:
        """Returns each row's next token, or REJECTED. The batch may have lost drafts."""
        rows = self.rows
        self.layers.finish(batch)
        self.next_tokens.write(batch.next_tokens)
        self._num_sampled.write([len(batch.sampled_rows)])
        self._sampled_rows.write(batch.sampled_rows)
        self._conclude()
        if batch.sampled_rows:
            self._backend.sample(self.model.logits, batch.sample_specs, self._samples)
            self._backend.verify_drafts(
                self._num_sampled, self._sampled_rows, self._samples, rows, self.next_tokens
            )
        next_tokens = self.next_tokens.read(len(batch.token_ids)).tolist()
        if self._reject_drafts:
            pairs = zip(next_tokens, batch.parents, strict=True)
            next_tokens = [token if parent < 0 else REJECTED for token, parent in pairs]
            self.next_tokens.write(next_tokens)
        return next_tokens

    def sampled_tokens(self, count: int) -> np.ndarray:
        """Those after rejected drafts too."""
        return self._samples.token_ids.read(count)[:, 0]

    def compact(self, batch: Batch, moves: Sequence[tuple[int, int]]) -> None:
        """Gives each row the slot that is paired with it, and moves its KV there."""
        slots = list(batch.slots)
        for row, slot in moves:
            slots[row] = slot
        self.layers.move_kv([(batch.slots[row], slot) for row, slot in moves])
        self.rows.slots.write(slots)  # The head catches up into these.

    def score(self, first_row: int, token_ids: Sequence[int], num_top: int) -> list[TokenLogprobs]:
        """The logprobs of given tokens after consecutive rows. It overwrites the step's samples."""
        scored = []
        for start in range(0, len(token_ids), self._max_sampled):
            part = token_ids[start : start + self._max_sampled]
            self._num_sampled.write([len(part)])
            self._sampled_rows.write(range(first_row + start, first_row + start + len(part)))
            self._logits()
            specs = [SampleSpec(num_logprobs=num_top, edits=only(token)) for token in part]
            self._backend.sample(self.model.logits, specs, self._samples)
            scored += self.logprobs(range(len(part)), num_top)
        return scored

    def logprobs(self, samples: Sequence[int], num_top: int) -> list[TokenLogprobs]:
        width = 1 + min(num_top, self.model.config.vocab_size)
        token_ids, logprobs = (
            buffer.read(samples[-1] + 1)[list(samples), :width].tolist()
            for buffer in (self._samples.token_ids, self._samples.logprobs)
        )
        return [
            TokenLogprobs(ids[0], values[0], list(zip(ids[1:], values[1:], strict=True)))
            for ids, values in zip(token_ids, logprobs, strict=True)
        ]
