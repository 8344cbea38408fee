"""The forward pass of the target: the model that is being served, as opposed to a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from fastdeploy_mtp.backend import Backend
from fastdeploy_mtp.ipc.messages import Moves, Run
from fastdeploy_mtp.models.decoder import Decoder
from fastdeploy_mtp.models.kv_mover import KVMover
from fastdeploy_mtp.models.rows import Limits, Visibility, make_rows
from fastdeploy_mtp.worker.batch import Batch


class Target(ABC):
    """The buffers on both sides of the pass. A subclass says where the layers run."""

    def __init__(self, backend: Backend, model: Decoder, limits: Limits) -> None:
        self.model = model
        self.rows = make_rows(backend, limits)
        self.runs: Sequence[Run] = []
        self.next_images: dict[int, np.ndarray] = {}  # those of the batch that finished last
        self.num_sampled = backend.buffer((1,), "int32")
        self.sampled_rows = backend.buffer((limits.sampled_tokens,), "int32")
        self._visibility = Visibility(backend, self.rows, limits)
        self._logits = backend.record(self._issue_logits)

    @abstractmethod
    def forward(self, batch: Batch) -> None:
        """Fills the model's hidden states, and the logits of the batch's sampled rows."""

    @abstractmethod
    def move_kv(self, moves: Moves) -> None:
        """In every layer."""

    def set_block_tables(self, runs: Sequence[Run]) -> None:
        """For the next batch, and for the drafter's passes before it."""
        self.runs = runs
        for table, run in enumerate(runs):
            self.rows.block_tables.write_row(table, run.block_ids)
            if self.rows.windowed:
                self.rows.windowed.block_tables.write_row(table, run.window_block_ids)

    def compute_logits(self, rows: Sequence[int]) -> None:
        """Replaces the logits with those of other rows of the last pass."""
        self._select(rows)
        self._logits()

    def _write_inputs(self, batch: Batch) -> None:
        batch.write_to(self.rows)
        self._visibility.update(batch.spans)
        self.model.write_images(batch.images)

    def _select(self, rows: Sequence[int]) -> None:
        self.num_sampled.write([len(rows)])
        self.sampled_rows.write(rows)

    def _issue_logits(self) -> None:
        self.model.compute_logits(self.num_sampled, self.sampled_rows)


class LocalTarget(Target):
    """All layers are in this process, so the whole pass is recorded once and replayed."""

    def __init__(self, backend: Backend, model: Decoder, limits: Limits) -> None:
        super().__init__(backend, model, limits)

        def forward() -> None:
            model.embed(self.rows)
            model.stack.forward(self.rows)
            model.normalize(self.rows.count)
            self._issue_logits()

        self._forward = backend.record(forward)
        self._move_kv = KVMover(backend, model.stack, limits)

    def forward(self, batch: Batch, fill_in: Callable[[], None] = lambda: None) -> None:
        """`fill_in` may complete the rows on the device."""
        self._select(batch.sampled_rows)
        self._write_inputs(batch)
        fill_in()
        self._forward()

    def move_kv(self, moves: Moves) -> None:
        self._move_kv(moves)
