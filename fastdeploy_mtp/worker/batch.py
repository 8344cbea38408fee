"""Lays out one step's rows, flat and with no padding."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT, REJECTED, Rows, SampleSpec
from fastdeploy_mtp.ipc.messages import Run
from fastdeploy_mtp.models.rows import Span, slot_of
from fastdeploy_mtp.speculative.tree import Node
from fastdeploy_mtp.worker.sequence import SequenceState


class Sampled(NamedTuple):
    """Where a run's sampled rows are: its last committed token and its drafts, or none."""

    first_row: int
    first_sample: int
    size: int


class Batch:
    def __init__(self, block_size: int, least_chance: float = 0.0) -> None:
        self.least_chance = least_chance  # A draft that falls below it may be pruned on the way.
        self.seconds = 0.0  # that its rows have cost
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
        self.drafts: list[Sequence[Node]] = []
        self.block_ids: list[list[int]] = []

    def add(self, run: Run, sequence: SequenceState, drafts: Sequence[Node]) -> None:
        """Drafts take the slots after the run's, in their order, whatever their positions."""
        end, num_rows = run.start + run.num_tokens, run.num_tokens + len(drafts)
        root_row = len(self.token_ids) + run.num_tokens - 1
        num_samples = 1 + len(drafts) if end == len(sequence.token_ids) else 0
        places = range(run.start, run.start + num_rows)

        self.token_ids += sequence.token_ids[run.start : end]
        self.positions += range(run.start, end)
        self.slots += [slot_of(run.block_ids, self._block_size, place) for place in places]
        self.parents += [NO_PARENT] * run.num_tokens
        self.table_of_row += [len(self.spans)] * num_rows
        self.next_tokens += sequence.token_ids[run.start + 1 : end + 1] + [REJECTED] * num_samples
        self.sampled.append(Sampled(root_row, len(self.sampled_rows), num_samples))
        self.sampled_rows += range(root_row, root_row + num_samples)
        if num_samples:
            self.sample_specs.append(sequence.sample_spec(()))

        row_of: dict[Node | None, int] = {}
        for row, node in enumerate(drafts, root_row + 1):
            row_of[node] = row
            self.token_ids.append(node.path[-1])
            self.positions.append(end - 1 + len(node.path))
            self.parents.append(row_of.get(node.parent, root_row))
            self.sample_specs.append(sequence.sample_spec(node.path))

        last_visible = None
        if run.num_tokens > 1:
            last_visible = sequence.last_visible(run.start, end)
        elif self.positions[-1] != places[-1]:  # The drafts branch.
            last_visible = self.positions[root_row:]
        self.spans.append(Span(run.start, num_rows, last_visible))
        self.drafts.append(drafts)
        self.block_ids.append(run.block_ids)

    def describe(self, rows: Rows) -> None:
        rows.count.write([len(self.token_ids)])
        rows.token_ids.write(self.token_ids)
        rows.positions.write(self.positions)
        rows.slots.write(self.slots)
        rows.parents.write(self.parents)
        rows.table_of_row.write(self.table_of_row)

    def priors(self) -> np.ndarray:
        """Each row's chance of standing if its parent does."""
        priors = np.ones(len(self.token_ids), np.float32)
        for (root, _, size), drafts in zip(self.sampled, self.drafts, strict=True):
            priors[root + 1 : root + size] = [node.conditional for node in drafts]
        return priors

    def keep(self, rows: list[int]) -> None:
        """Drops the other rows, all drafts, once the layers are done. None changes its slot."""
        new_row = {NO_PARENT: NO_PARENT} | {row: index for index, row in enumerate(rows)}
        self.token_ids, self.positions, self.slots, self.table_of_row, self.next_tokens = (
            [values[row] for row in rows]
            for values in (
                self.token_ids,
                self.positions,
                self.slots,
                self.table_of_row,
                self.next_tokens,
            )
        )
        self.parents = [new_row[self.parents[row]] for row in rows]
        pairs = zip(self.sampled_rows, self.sample_specs, strict=True)
        self.sample_specs = [spec for row, spec in pairs if row in new_row]
        self.sampled_rows = [new_row[row] for row in self.sampled_rows if row in new_row]
        for index, (root, _, size) in enumerate(self.sampled):
            drafts = [n for row, n in enumerate(self.drafts[index], root + 1) if row in new_row]
            first_sample = bisect_left(self.sampled_rows, new_row[root])
            self.sampled[index] = Sampled(new_row[root], first_sample, size and 1 + len(drafts))
            self.drafts[index] = drafts
