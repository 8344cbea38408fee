"""Drafts with an MTP head, one level of the trees in each pass.

The head needs K and V for every committed token, which it makes from the target's hidden states.
It catches up on those in the first pass of the next step, so k levels cost k passes, and rejected
drafts never enter the head. That pass takes every token of the target's last pass, also those of
requests that have ended or been preempted, and precedes every other use of the cache. So a block is
whole before a prefix hit can read it.
"""

import itertools
import time
from collections.abc import Sequence
from math import exp

import numpy as np

from fastdeploy_mtp.backend import (
    NO_PARENT,
    LogitEdits,
    Samples,
    SampleSpec,
    filled_buffer,
)
from fastdeploy_mtp.models.mtp_head import MtpHead
from fastdeploy_mtp.models.rows import Span, Visibility, make_rows, slot_of
from fastdeploy_mtp.speculative.budget import AdaptiveBudget
from fastdeploy_mtp.speculative.cost import Work
from fastdeploy_mtp.speculative.proposer import DraftStep, Proposer, ProposerContext
from fastdeploy_mtp.speculative.tree import Node, Tip, Tree

_LEAST_PROBABILITY = 1e-6
_ALWAYS_RATED = 3  # More pay only where verifying is nearly free, as behind a slow link.


class MtpProposer(Proposer):
    num_layers = 1

    def __init__(self, context: ProposerContext, head: MtpHead) -> None:
        backend, limits, target = context.backend, context.limits, context.target
        self._backend = backend
        self._head = head
        self._block_size, self._max_tips = limits.block_size, limits.drafting_tokens
        self._max_depth = context.config.num_model_steps
        self._rows = rows = make_rows(backend, limits, target.rows.block_tables)
        self._visibility = Visibility(backend, rows, limits)
        self._num_drafting = backend.buffer((1,), "int32")
        self._drafting_rows = backend.buffer((limits.sequences,), "int32")
        self._hidden_rows = backend.buffer((limits.tokens,), "int32")
        shape = (limits.drafting_tokens, AdaptiveBudget.max_children)
        self._ranked = Samples(backend.buffer(shape, "int32"), backend.buffer(shape, "float32"))
        self._token_of_column = filled_buffer(backend, head.token_ids)
        self._column_of_token = np.full(head.vocab_size, -1, np.int32)
        self._column_of_token[head.token_ids] = np.arange(len(head.token_ids))
        # In this step: the slots that each tree has used, and the slot of each node's row.
        self._slots_used: dict[Tree, int] = {}
        self._slots: dict[Node, int] = {}

        def first_pass() -> None:
            states = head.target_states(target.rows.count, target.hidden, target.aux_hidden_states)
            backend.build_mtp_rows(
                target.rows,
                target.next_tokens,
                self._num_drafting,
                self._drafting_rows,
                rows,
                self._hidden_rows,
            )
            head.forward(rows, self._num_drafting, states, self._hidden_rows)

        self._first_pass = backend.record(first_pass)
        self._later_pass = backend.record(
            lambda: head.forward(rows, self._num_drafting, head.hidden, self._hidden_rows)
        )

    def propose(self, step: DraftStep) -> None:
        started, trees = time.perf_counter(), step.trees
        by_row = sorted(trees, key=lambda tree: tree.last_row)
        tips = step.choose_to_extend([(tree, tree.root) for tree in by_row]) if trees else []
        self._drafting_rows.write([tree.last_row for tree, _ in tips])
        self._rows.parents.write([NO_PARENT] * len(tips))
        self._describe_drafting_rows(tips)
        self._first_pass()
        self._slots_used, self._slots = {}, {}
        while tips:
            row_of_tip = self._add_children(tips, step)
            keys = sum(tree.position for tree, _ in tips)
            work = Work(len(tips), keys, keys)
            tips = self._give_slots(step.choose_to_extend(list(row_of_tip)))
            now = time.perf_counter()
            # After a prompt chunk, the first pass is mostly catching up.
            if self._rows.count.read(1)[0] <= 8 * len(trees):
                step.report_pass(work, now - started)
            started = now
            if tips:
                self._extend(tips, [row_of_tip[tip] for tip in tips])

    def _add_children(self, tips: Sequence[Tip], step: DraftStep) -> dict[Tip, int]:
        """Returns the new nodes that may be extended, each with the row of its parent's state."""
        specs = [self._for_head(tree.sequence.sample_spec(node.path)) for tree, node in tips]
        self._backend.rank_drafts(self._head.logits, specs, self._ranked, self._token_of_column)
        token_ids = self._ranked.token_ids.read(len(tips)).tolist()
        logprobs = self._ranked.logprobs.read(len(tips)).tolist()
        row_of_tip = {}
        for row, (tree, parent) in enumerate(tips):
            alternatives = []
            for rank in range(step.max_children):
                probability = exp(logprobs[row][rank])
                is_wanted = (
                    rank < _ALWAYS_RATED or parent.chance * probability > step.min_chance / 2
                )
                if rank and (probability < _LEAST_PROBABILITY or not is_wanted):
                    break
                probability = probability if probability > 0 else _LEAST_PROBABILITY
                alternatives.append((token_ids[row][rank], probability))
            nodes = step.add_ranked(tree, parent, alternatives)
            if len(parent.path) + 1 < min(tree.max_nodes, self._max_depth):
                for node in nodes:
                    row_of_tip[tree, node] = row
        return row_of_tip

    def _give_slots(self, tips: Sequence[Tip]) -> list[Tip]:
        """A node's row borrows one of the slots granted for drafts. Catching up overwrites them."""
        placed: list[Tip] = []
        for tree, node in tips:
            used = self._slots_used.get(tree, 0)
            if used < tree.max_nodes and len(placed) < self._max_tips:
                self._slots_used[tree] = used + 1
                self._slots[node] = slot_of(tree.block_ids, self._block_size, tree.position + used)
                placed.append((tree, node))
        return placed

    def _describe_drafting_rows(self, tips: Sequence[Tip]) -> None:
        self._num_drafting.write([len(tips)])
        if not tips:
            return
        self._rows.table_of_row.write([tree.table for tree, _ in tips])
        spans = []
        for _, group in itertools.groupby(tips, key=lambda tip: tip[0]):
            positions = [_position(*tip) for tip in group]
            spans.append(Span(positions[0], len(positions), positions if positions[1:] else None))
        self._visibility.update(spans)

    def _extend(self, tips: list[Tip], hidden_rows: list[int]) -> None:
        # Attention finds ancestors through rows, so those of earlier passes follow the real rows.
        listed, parents = list(tips), []
        row_of = {node: row for row, (_, node) in enumerate(tips)}
        for tree, node in listed:
            if node.parent and node.parent not in row_of:
                row_of[node.parent] = len(listed)
                listed.append((tree, node.parent))
            parents.append(row_of[node.parent] if node.parent else NO_PARENT)
        rows = self._rows
        rows.count.write([len(tips)])
        rows.token_ids.write([node.path[-1] for _, node in tips])
        rows.positions.write([_position(*tip) for tip in listed])
        rows.slots.write([self._slots.get(node, 0) for _, node in listed])
        rows.parents.write(parents)
        self._hidden_rows.write(hidden_rows)
        self._describe_drafting_rows(tips)
        self._later_pass()

    def _for_head(self, spec: SampleSpec) -> SampleSpec:
        """The target's sampling settings, noise included, over the head's smaller vocabulary."""
        edits = spec.edits
        if edits is None:
            return spec
        columns = self._column_of_token[edits.columns]
        kept = columns >= 0
        edits = LogitEdits(columns[kept], edits.repetition_penalties[kept], edits.biases[kept])
        return spec._replace(edits=edits)


def _position(tree: Tree, node: Node) -> int:
    """A head row pairs a token with the state before it, and has that state's position."""
    return tree.position - 1 + len(node.path)


def create(context: ProposerContext) -> Proposer | None:
    return MtpProposer(context, context.head) if context.head else None
