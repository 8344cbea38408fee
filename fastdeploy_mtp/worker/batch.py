"""Lays out one step's rows, flat and with no padding."""

from collections.abc import Sequence
from typing import NamedTuple

from fastdeploy_mtp.backend import NO_PARENT, REJECTED, SampleSpec
from fastdeploy_mtp.ipc.messages import Run
from fastdeploy_mtp.models.rows import Span, slot_of
from fastdeploy_mtp.worker.sequence import SequenceState


class Sampled(NamedTuple):
    """Where a run's sampled rows are: its last committed token and its drafts, or none."""

    first_row: int
    first_sample: int
    size: int


class Batch:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        # Per row
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.slots: list[int] = []
        self.parents: list[int] = []
        self.table_of_row: list[int] = []
        self.next_tokens: list[int] = []  # known for prompt rows; verification fills the others
        # Per sampled row
        self.sampled_rows: list[int] = []
        self.sample_specs: list[SampleSpec] = []
        # Per run
        self.spans: list[Span] = []
        self.sampled: list[Sampled] = []

    def add(self, run: Run, sequence: SequenceState, drafts: Sequence[int]) -> None:
        end = run.start + run.num_tokens
        positions = range(run.start, end + len(drafts))
        last_committed_row = len(self.token_ids) + run.num_tokens - 1
        num_samples = 1 + len(drafts) if end == len(sequence.token_ids) else 0

        self.token_ids += [*sequence.token_ids[run.start : end], *drafts]
        self.positions += positions
        self.slots += [slot_of(run.block_ids, self._block_size, at) for at in positions]
        self.parents += [NO_PARENT] * run.num_tokens
        self.parents += range(last_committed_row, last_committed_row + len(drafts))
        self.table_of_row += [len(self.spans)] * len(positions)
        self.next_tokens += sequence.token_ids[run.start + 1 : end + 1] + [REJECTED] * num_samples

        self.sampled.append(Sampled(last_committed_row, len(self.sampled_rows), num_samples))
        self.sampled_rows += range(last_committed_row, last_committed_row + num_samples)
        self.sample_specs += [sequence.sample_spec(drafts[:depth]) for depth in range(num_samples)]
        last_visible = sequence.last_visible(run.start, end) if run.num_tokens > 1 else None
        self.spans.append(Span(run.start, len(positions), last_visible))
