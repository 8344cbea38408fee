"""Drafts with Gemma 4's assistant. It reads the target's KV cache, so it never has to catch up."""

from collections.abc import Sequence
from functools import partial

from fastdeploy_mtp.models.assistant import Assistant
from fastdeploy_mtp.speculative.head_proposer import HeadProposer
from fastdeploy_mtp.speculative.proposer import ProposerContext
from fastdeploy_mtp.speculative.tree import Tip


class AssistantProposer(HeadProposer):
    def __init__(self, context: ProposerContext, head: Assistant) -> None:
        super().__init__(context, head)
        self.num_layers, self._window = head.layer.num_layers, head.layer.limits.window
        record, forward = context.backend.record, partial(head.forward, self._rows)
        self._first_pass = record(partial(forward, context.target.hidden, self._hidden_rows))
        self._later_pass = record(partial(forward, head.hidden, self._hidden_rows))

    def _begin(self, tips: Sequence[Tip]) -> None:
        if tips:
            self._describe(tips, [tree.last_row for tree, _ in tips])
            self._first_pass()

    def _find_room(self, tips: Sequence[Tip]) -> list[Tip]:
        return list(tips[: self._max_tips])

    def _extend(self, tips: list[Tip], hidden_rows: list[int]) -> None:
        self._describe(tips, hidden_rows)
        self._later_pass()

    def _describe(self, tips: Sequence[Tip], hidden_rows: list[int]) -> None:
        """At every depth a row has the root's position, and sees the keys before the root."""
        rows, ends = self._rows, [tree.position for tree, _ in tips]
        self._hidden_rows.write(hidden_rows)
        rows.count.write([len(tips)])
        rows.token_ids.write([(node.path or tree.sequence.token_ids)[-1] for tree, node in tips])
        rows.positions.write(ends)
        rows.table_of_row.write([tree.table for tree, _ in tips])
        rows.key_ranges.write([edge for end in ends for edge in (0, end)])
        if rows.windowed and (window := self._window):
            ranges = ((max(0, end - 1 - window), end) for end in ends)  # as in transformers
            rows.windowed.key_ranges.write([edge for pair in ranges for edge in pair])
