"""The target's part of a step: one pass over all rows, sampling, and keeping what was accepted."""

from collections.abc import Sequence

from fastdeploy_mtp.backend import REJECTED, Backend, KVCache, Samples, SampleSpec
from fastdeploy_mtp.ipc.messages import TokenLogprobs
from fastdeploy_mtp.models.decoder import Decoder
from fastdeploy_mtp.models.rows import Limits, Visibility, make_rows
from fastdeploy_mtp.sampling_params import MAX_LOGPROBS
from fastdeploy_mtp.worker.batch import Batch
from fastdeploy_mtp.worker.logit_edits import only


class Target:
    def __init__(
        self,
        backend: Backend,
        model: Decoder,
        limits: Limits,
        caches: Sequence[KVCache],
        reject_drafts: bool = False,
    ) -> None:
        self.model = model
        self.caches = caches
        self.rows = rows = make_rows(backend, limits)
        self.next_tokens = backend.buffer((limits.rows,), "int32")
        self._backend = backend
        self._reject_drafts = reject_drafts
        self._max_sampled = limits.sampled_rows
        self._visibility = Visibility(backend, rows, limits)
        self._num_sampled, self._num_moves = (backend.buffer((1,), "int32") for _ in range(2))
        self._sampled_rows, self._sources, self._destinations = (
            backend.buffer((limits.sampled_rows,), "int32") for _ in range(3)
        )
        shape = (limits.sampled_rows, 1 + MAX_LOGPROBS)
        self._samples = Samples(backend.buffer(shape, "int32"), backend.buffer(shape, "float32"))

        def logits() -> None:
            model.compute_logits(self._num_sampled, self._sampled_rows)

        def forward() -> None:
            model.forward(rows, caches)
            logits()

        def move() -> None:
            for cache in caches:
                backend.move_kv(self._num_moves, cache, self._sources, self._destinations)

        self._logits, self._forward, self._move = map(backend.record, (logits, forward, move))

    def run(self, batch: Batch) -> list[int]:
        """Returns each row's next token, or REJECTED."""
        rows = self.rows
        rows.count.write([len(batch.token_ids)])
        rows.token_ids.write(batch.token_ids)
        rows.positions.write(batch.positions)
        rows.slots.write(batch.slots)
        rows.parents.write(batch.parents)
        rows.table_of_row.write(batch.table_of_row)
        self._visibility.update(batch.spans)
        self.next_tokens.write(batch.next_tokens)
        self._num_sampled.write([len(batch.sampled_rows)])
        self._sampled_rows.write(batch.sampled_rows)

        self._forward()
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

    def compact(self, batch: Batch, moves: Sequence[tuple[int, int]]) -> None:
        """Gives each accepted row the slot of the row paired with it, and moves its KV there."""
        slots = list(batch.slots)
        for row, replaced in moves:
            slots[row] = batch.slots[replaced]
        self._num_moves.write([len(moves)])
        self._sources.write([batch.slots[row] for row, _ in moves])
        self._destinations.write([slots[row] for row, _ in moves])
        self._move()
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
