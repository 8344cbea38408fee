"""Lays out one step's tokens, one in each row, with no padding between requests."""

from collections.abc import Sequence
from typing import NamedTuple

from fastdeploy_mtp.backend import NO_PARENT, REJECTED, Rows, SampleSpec
from fastdeploy_mtp.ipc.messages import Run
from fastdeploy_mtp.models.rows import Span, slot_of
from fastdeploy_mtp.sampling.sequence import SequenceState
from fastdeploy_mtp.speculative.tree import Node


class Sampled(NamedTuple):
    """The rows of a run that need logits: its last token and its drafts, or none in mid-prompt."""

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
        self.drafts: list[Sequence[Node]] = []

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

    def write_to(self, rows: Rows) -> None:
        rows.count.write([len(self.token_ids)])
        rows.token_ids.write(self.token_ids)
        rows.positions.write(self.positions)
        rows.slots.write(self.slots)
        rows.parents.write(self.parents)
        rows.table_of_row.write(self.table_of_row)
