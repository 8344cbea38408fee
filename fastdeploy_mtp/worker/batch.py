"""Lays out one step's tokens, one in each row, with no padding between requests."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT, REJECTED, Rows, SampleSpec
from fastdeploy_mtp.ipc.messages import Moves, Run
from fastdeploy_mtp.models.rows import Limits, Span, slot_of
from fastdeploy_mtp.sampling.sequence import SequenceState
from fastdeploy_mtp.speculative.tree import Node


class Sampled(NamedTuple):
    """The rows of a run that need logits: its last token and its drafts, or none in mid-prompt."""

    first_row: int
    first_sample: int
    size: int


class Batch:
    def __init__(self, limits: Limits, number: int = 0) -> None:
        """Batches that are under way together must have consecutive numbers."""
        self._limits, self._block_size = limits, limits.block_size
        self._first_draft_slot = number % limits.passes_under_way * limits.sampled_tokens
        # Per row
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.slots: list[int] = []
        self.parents: list[int] = []
        self.table_of_row: list[int] = []
        self.next_tokens: list[int] = []  # known for prompt rows; verification fills the others
        # Per row, if some layers have a window
        self.window_slots: list[int] = []
        self.last_visible: list[int] = []
        # Per row, if some layers are recurrent
        self.source_states: list[int] = []
        self.states: list[int] = []
        self.draft_slots: list[int] = []
        # Per row, with M-RoPE
        self.rope_positions: list[list[int]] = []
        # By row: the embeddings of image tokens, and of the image tokens that follow a row
        self.images: dict[int, np.ndarray] = {}
        self.next_images: dict[int, np.ndarray] = {}
        # Per sampled row
        self.sampled_rows: list[int] = []
        self.sample_specs: list[SampleSpec] = []
        # Per run
        self.spans: list[Span] = []
        self.sampled: list[Sampled] = []
        self.drafts: list[Sequence[Node]] = []

    def add(self, run: Run, sequence: SequenceState, drafts: Sequence[Node]) -> None:
        """Drafts take the slots after the run's, in their order, whatever their positions.

        The run may end in a token that the sequence still lacks, which is left for the device.
        """
        end, num_rows = run.start + run.num_tokens, run.num_tokens + len(drafts)
        root_row = len(self.token_ids) + run.num_tokens - 1
        num_samples = 1 + len(drafts) if end >= len(sequence.token_ids) else 0
        unread = (0,) * (end - len(sequence.token_ids))
        places = range(run.start, run.start + num_rows)

        self.token_ids += unread or sequence.token_ids[run.start : end]
        self.positions += range(run.start, end)
        self.slots += [slot_of(run.block_ids, self._block_size, place) for place in places]
        self.parents += [NO_PARENT] * run.num_tokens
        self.table_of_row += [len(self.spans)] * num_rows
        self.next_tokens += sequence.token_ids[run.start + 1 : end + 1] + [REJECTED] * num_samples
        self.sampled.append(Sampled(root_row, len(self.sampled_rows), num_samples))
        self.sampled_rows += range(root_row, root_row + num_samples)
        if num_samples:
            self.sample_specs.append(sequence.sample_spec(unread))

        row_of: dict[Node | None, int] = {}
        for row, node in enumerate(drafts, root_row + 1):
            row_of[node] = row
            self.token_ids.append(node.path[-1])
            self.positions.append(end - 1 + len(node.path))
            self.parents.append(row_of.get(node.parent, root_row))
            self.sample_specs.append(sequence.sample_spec(unread + node.path))

        last_visible = None
        if run.num_tokens > 1:
            last_visible = sequence.last_visible(run.start, end)
        elif self.positions[-1] != places[-1]:  # The drafts branch.
            last_visible = self.positions[root_row:]
        images, image_tokens = sequence.request.images, self._limits.images
        is_causal = images and image_tokens and image_tokens.full_attention_is_causal
        in_full = self.positions[-num_rows:] if is_causal and last_visible else last_visible
        self.spans.append(Span(run.start, num_rows, in_full))
        self.drafts.append(drafts)

        if self._limits.mrope:
            self.rope_positions += self._limits.mrope.positions(images, self.positions[-num_rows:])
        if self._limits.window:
            size = self._block_size
            self.window_slots += [slot_of(run.window_block_ids, size, place) for place in places]
            self.last_visible += last_visible or self.positions[-num_rows:]
        if self._limits.has_states:
            self.source_states += [run.source_state] * num_rows
            self.states += [run.state] * num_rows
            first = self._first_draft_slot + len(self.sampled_rows) - len(drafts)
            self.draft_slots += [-1] * run.num_tokens + [*range(first, first + len(drafts))]

    def add_images(self, run: Run, embeddings: Mapping[int, np.ndarray]) -> None:
        """For the run that was added last, by position. The token after it may be among them."""
        assert self._limits.images
        first_row = self.sampled[-1].first_row + 1 - run.num_tokens
        for position, embedding in embeddings.items():
            row = first_row + position - run.start
            if position < run.start + run.num_tokens:
                self.images[row], self.token_ids[row] = embedding, self._limits.images.token_id
            if position > run.start:
                self.next_images[row - 1] = embedding

    def accept(self, run: Run, rows: Sequence[int], moves: Moves) -> None:
        """Gives the run's accepted drafts their places as real tokens, and adds what that takes."""
        for position, row in enumerate(rows, run.start + run.num_tokens):
            # A draft from a side branch of the tree left its KV in a later slot.
            if (slot := slot_of(run.block_ids, self._block_size, position)) != self.slots[row]:
                moves.slots.append((self.slots[row], slot))
                self.slots[row] = slot
                if self.window_slots:
                    slot = slot_of(run.window_block_ids, self._block_size, position)
                    moves.window_slots.append((self.window_slots[row], slot))
            if self.states:
                moves.drafts.append((self.draft_slots[row], run.state))

    def write_to(self, rows: Rows) -> None:
        rows.count.write([len(self.token_ids)])
        rows.token_ids.write(self.token_ids)
        rows.positions.write(self.positions)
        rows.slots.write(self.slots)
        rows.parents.write(self.parents)
        rows.table_of_row.write(self.table_of_row)
        if self._limits.mrope and rows.rotations is not None:
            rows.rotations.write(self._limits.mrope.rotations(self.rope_positions))
        if rows.windowed and (window := self._limits.window):
            rows.windowed.slots.write(self.window_slots)
            starts = np.maximum(np.array(self.positions) - window, -1)
            rows.windowed.key_ranges.write(np.stack([starts, self.last_visible], 1).ravel() + 1)
        if rows.recurrent and rows.draft_slots is not None:
            rows.recurrent.sources.write(self.source_states)
            rows.recurrent.states.write(self.states)
            rows.draft_slots.write(self.draft_slots)
