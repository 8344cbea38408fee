"""Drafts with an MTP head, one level of the trees in each pass.

The head needs K and V for every committed token, which it makes from the target's hidden states.
It catches up on those in the first pass of the next step, so k levels cost k passes, and rejected
drafts never enter the head. That pass takes every token of the target's last pass, also those of
requests that have ended or been preempted, and precedes every other use of the cache. So a block is
whole before a prefix hit can read it.
"""

import itertools
from collections.abc import Sequence

from fastdeploy_mtp.backend import NO_PARENT
from fastdeploy_mtp.models.assistant import Assistant
from fastdeploy_mtp.models.eagle3 import Eagle3Head
from fastdeploy_mtp.models.image_tokens import Embeddings
from fastdeploy_mtp.models.mtp_head import MtpHead
from fastdeploy_mtp.models.rows import Span, Visibility, slot_of
from fastdeploy_mtp.sampling.sequence import SequenceState
from fastdeploy_mtp.speculative.assistant_proposer import AssistantProposer
from fastdeploy_mtp.speculative.device_chains import Chain, DeviceChains
from fastdeploy_mtp.speculative.head_proposer import HeadProposer
from fastdeploy_mtp.speculative.proposer import Proposer, ProposerContext
from fastdeploy_mtp.speculative.tree import Node, Tip, Tree


class MtpProposer(HeadProposer):
    num_layers = 1

    def __init__(self, context: ProposerContext, head: MtpHead | Eagle3Head) -> None:
        super().__init__(context, head)
        backend, limits, target, rows = context.backend, context.limits, context.target, self._rows
        self._block_size, self._window = limits.block_size, head.window
        self._visibility = Visibility(backend, rows, limits)
        self._num_drafting = backend.buffer((1,), "int32")
        self._drafting_rows = backend.buffer((limits.sequences,), "int32")
        # In this step: the slots that each tree has used, and the slot of each node's row.
        self._slots_used: dict[Tree, int] = {}
        self._slots: dict[Node, int] = {}

        self._images, self._next_images, self._mrope = head.images, target.next_images, limits.mrope

        def build_rows() -> None:
            backend.build_mtp_rows(
                target.rows,
                target.next_tokens,
                self._num_drafting,
                self._drafting_rows,
                rows,
                self._hidden_rows,
            )

        def first_pass() -> None:
            states = head.target_states(target.rows.count, target.hidden, target.aux_hidden_states)
            build_rows()
            if rows.rotations is not None and (of_target := target.rows.rotations) is not None:
                backend.gather_rows(rows.count, of_target, self._hidden_rows, rows.rotations)
            head.forward(rows, self._num_drafting, states, self._hidden_rows)

        self._build_rows = build_rows
        self._first_pass = backend.record(first_pass)
        self._later_pass = backend.record(
            lambda: head.forward(rows, self._num_drafting, head.hidden, self._hidden_rows)
        )

    def draft_chains(self, chains: Sequence[Chain], on_device: DeviceChains) -> None:
        """In place of propose(). Each pass takes its tokens from the last, without the host."""
        chains, rows = sorted(chains, key=lambda chain: chain.last_row), self._rows
        self._describe_chains(chains, 0, on_device)
        on_device.write_last_rows(chains, self._drafting_rows)
        self._catch_up()
        for depth in range(max((chain.length for chain in chains), default=0)):
            if depth:
                self._hidden_rows.write([at for at, c in enumerate(chains) if c.length > depth])
                chains = [chain for chain in chains if chain.length > depth]
                rows.count.write([len(chains)])
                self._write_rotations([(c.sequence, c.position - 1 + depth) for c in chains])
                self._describe_chains(chains, depth, on_device)
                links = [(chain, depth) for chain in chains]
                on_device.write_tokens(list(enumerate(links)), rows.token_ids)
                self._later_pass()
            links = [(chain, depth) for chain in chains]
            self._ranker.extend_chains(self._head.logits, links, on_device)

    def _describe_chains(self, chains: list[Chain], depth: int, on_device: DeviceChains) -> None:
        """A chain's rows lie where real tokens would, so attention needs no parents."""
        rows, size, window = self._rows, self._block_size, self._window
        self._num_drafting.write([len(chains)])
        rows.table_of_row.write([chain.table for chain in chains])
        rows.parents.write([NO_PARENT] * len(chains))
        rows.positions.write([chain.position - 1 + depth for chain in chains])
        rows.slots.write([slot_of(c.block_ids, size, c.position - 1 + depth) for c in chains])
        ranges = (
            (max(0, c.position - window) if window else 0, c.position + depth) for c in chains
        )
        rows.key_ranges.write([edge for pair in ranges for edge in pair])
        on_device.shift(rows, len(chains))

    def _begin(self, tips: Sequence[Tip]) -> None:
        self._drafting_rows.write([tree.last_row for tree, _ in tips])
        self._rows.parents.write([NO_PARENT] * len(tips))
        self._describe_drafting_rows(tips)
        self._catch_up()
        self._slots_used, self._slots = {}, {}

    def _catch_up(self) -> None:
        if self._images and self._next_images:
            self._images.write(self._images_by_own_row())
        self._first_pass()
        if self._images:
            self._images.write({})

    def _images_by_own_row(self) -> Embeddings:
        """The device orders the head's rows, so only a step with images waits to read them."""
        self._build_rows()
        sources = self._hidden_rows.read(int(self._rows.count.read(1)[0])).tolist()
        images = self._next_images
        return {row: images[source] for row, source in enumerate(sources) if source in images}

    def _find_room(self, tips: Sequence[Tip]) -> list[Tip]:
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
        if window := self._window:  # As in training, it stays where it is for the root.
            ranges = ((max(0, t.position - window), _position(t, node) + 1) for t, node in tips)
            self._rows.key_ranges.write([edge for pair in ranges for edge in pair])
            return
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
        self._write_rotations([(tree.sequence, _position(tree, node)) for tree, node in tips])
        self._hidden_rows.write(hidden_rows)
        self._describe_drafting_rows(tips)
        self._later_pass()

    def _write_rotations(self, places: Sequence[tuple[SequenceState, int]]) -> None:
        if (mrope := self._mrope) and self._rows.rotations is not None:
            positions = [mrope.positions(each.request.images, [at])[0] for each, at in places]
            self._rows.rotations.write(mrope.rotations(positions))


def _position(tree: Tree, node: Node) -> int:
    """A head row pairs a token with the state before it, and has that state's position."""
    return tree.position - 1 + len(node.path)


def create(context: ProposerContext) -> Proposer | None:
    if isinstance(context.head, Assistant):
        return AssistantProposer(context, context.head)
    return MtpProposer(context, context.head) if isinstance(context.head, MtpHead) else None
