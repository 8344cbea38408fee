"""Makes the buffers that describe a pass, and works out which keys each row sees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT, Backend, Buffer, MaskInputs, Rows, StateRows
from fastdeploy_mtp.models.image_tokens import ImageTokens, MRope


@dataclass(frozen=True)
class Limits:
    """The sizes that buffers are made for."""

    tokens: int  # in one step, drafts included
    sampled_tokens: int  # those of them that need logits
    sequences: int
    context: int  # the longest sequence
    block_size: int
    max_model_len: int = 0  # as it was asked for; a small pool shortens `context`
    window: int | None = None  # of the layers that have one, if a sequence can outgrow it
    has_states: bool = False
    passes_under_way: int = 1
    images: ImageTokens | None = None  # if the engine takes any

    @property
    def mrope(self) -> MRope | None:
        return self.images.mrope if self.images else None

    @property
    def draft_slots(self) -> int:
        """A recurrent layer keeps each draft's inputs until its pass has been verified."""
        return self.passes_under_way * self.sampled_tokens

    @property
    def drafting_tokens(self) -> int:
        """Those that need logits in one pass of a drafter. More would cost memory and not pay."""
        return min(self.sampled_tokens, max(64, self.sequences))


def make_rows(backend: Backend, limits: Limits, tables_of: Rows | None = None) -> Rows:
    """A drafter's rows use the block tables of the target's."""

    def ints(*shape: int) -> Buffer:
        return backend.buffer(shape, "int32")

    def tables(other: Rows | None) -> Buffer:
        width = -(-limits.context // limits.block_size)
        return other.block_tables if other else ints(limits.sequences, width)

    rows = Rows(
        count=ints(1),
        token_ids=ints(limits.tokens),
        positions=ints(limits.tokens),
        slots=ints(limits.tokens),
        parents=ints(limits.tokens),
        key_ranges=ints(2 * limits.tokens),
        table_of_row=ints(limits.tokens),
        block_tables=tables(tables_of),
    )
    rows.parents.write([NO_PARENT] * limits.tokens)
    if limits.mrope:
        shape = limits.tokens, limits.mrope.rotary.dim
        rows = replace(rows, rotations=backend.buffer(shape, "float32"))
    if limits.window:
        windowed = replace(
            rows,
            slots=ints(limits.tokens),
            key_ranges=ints(2 * limits.tokens),
            block_tables=tables(tables_of and tables_of.windowed),
        )
        rows = replace(rows, windowed=windowed)
    if limits.has_states:
        recurrent = StateRows(rows.count, rows.parents, ints(limits.tokens), ints(limits.tokens))
        rows = replace(rows, recurrent=recurrent, draft_slots=ints(limits.tokens))
    return rows


def slot_of(block_ids: Sequence[int], block_size: int, position: int) -> int:
    return block_ids[position // block_size] * block_size + position % block_size


class Span(NamedTuple):
    """One sequence's consecutive rows in a pass."""

    start: int
    length: int
    last_visible: Sequence[int] | None = None  # per row; None for causal decoding


class Visibility:
    """Rebuilds the inputs of update_attn_mask_offsets for each pass; they hold no state of ours."""

    def __init__(self, backend: Backend, rows: Rows, limits: Limits) -> None:
        def per_slot(*shape: int, dtype: str = "int32") -> Buffer:
            return backend.buffer((limits.sequences, *shape), dtype)

        self._backend = backend
        self._key_ranges = rows.key_ranges
        self._slots_in_use = 0
        self._inputs = MaskInputs(
            ids_remove_padding=rows.token_ids,
            seq_lens_this_time=per_slot(),
            seq_lens_encoder=per_slot(),
            seq_lens_decoder=per_slot(),
            cu_seqlens_q=backend.buffer((limits.sequences + 1,), "int32"),
            attn_mask_offsets_full=per_slot(limits.tokens),
            attn_mask_offsets_decoder=per_slot(),
            is_block_step=per_slot(dtype="bool"),
            decode_states=per_slot(1),
            mask_rollback=per_slot(),
        )

    def update(self, spans: Sequence[Span]) -> None:
        inputs = self._inputs
        stopped = [0] * (self._slots_in_use - len(spans))
        self._slots_in_use = len(spans)
        starts, lengths = [span.start for span in spans], [span.length for span in spans]
        # The op takes a slot with no history for a stopped one, unless it prefills.
        prefills = [s.length if s.last_visible is not None or s.start == 0 else 0 for s in spans]
        inputs.seq_lens_this_time.write(lengths + stopped)
        inputs.seq_lens_encoder.write(prefills + stopped)
        inputs.seq_lens_decoder.write(starts + stopped)
        inputs.attn_mask_offsets_decoder.write(starts)
        inputs.cu_seqlens_q.write([0, *accumulate(lengths)])
        for slot, span in enumerate(spans):
            if prefills[slot]:
                last_visible = span.last_visible or np.arange(span.length)
                inputs.attn_mask_offsets_full.write_row(slot, last_visible)
        self._backend.update_attn_mask_offsets(inputs, self._key_ranges)
