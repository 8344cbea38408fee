"""Drafts with DFlash. One pass ranks the tokens of every depth, and the tree is grown from those.

Its cache follows the target's as an MTP head's does: each pass of the target is taken in at the
start of the next step. A block borrows the slots that were granted for drafts.
"""

import heapq
import itertools
import time
from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_mtp.models.dflash import DFlash
from fastdeploy_mtp.models.rows import make_rows, slot_of
from fastdeploy_mtp.speculative.budget import PassKind
from fastdeploy_mtp.speculative.cost import Work
from fastdeploy_mtp.speculative.proposer import DraftStep, Proposer, ProposerContext
from fastdeploy_mtp.speculative.ranking import DraftRanker, Ranking
from fastdeploy_mtp.speculative.tree import Tree


class DFlashProposer(Proposer):
    def __init__(self, context: ProposerContext, model: DFlash) -> None:
        backend, target, limits = context.backend, context.target, model.limits
        self._model, self._spec, self._block_size = model, model.spec, limits.block_size
        self.num_layers = model.spec.model.num_hidden_layers
        self._first_predicting = 0 if model.spec.sample_from_anchor else 1
        depth = min(model.spec.block_size - self._first_predicting, context.config.num_model_steps)
        self._depth = min(depth, context.config.max_drafts)
        self._ranker = DraftRanker(
            backend, model.token_ids, model.vocab_size, limits.sampled_tokens
        )
        self._rows = rows = make_rows(backend, limits, target.rows)
        self._in_window = replace(rows, key_ranges=backend.buffer((2 * limits.tokens,), "int32"))
        none, unused = backend.buffer((1,), "int32"), backend.buffer((limits.sequences,), "int32")
        target_rows = backend.buffer((limits.tokens,), "int32")

        def add_context() -> None:
            backend.build_mtp_rows(target.rows, target.next_tokens, none, unused, rows, target_rows)
            model.add_context(rows, target.rows.count, target.aux_hidden_states, target_rows)

        self._add_context = backend.record(add_context)
        self._forward = backend.record(lambda: model.forward(rows, self._in_window))

    def propose(self, step: DraftStep) -> None:
        self._add_context()
        roots = [(tree, tree.root) for tree in step.trees]
        if not (tips := step.choose_to_extend(roots, PassKind(levels=self._depth))):
            return
        started = time.perf_counter()
        sizes = {tree: min(self._spec.block_size, 1 + tree.max_nodes) for tree, _ in tips}
        self._describe(sizes)
        self._forward()
        specs = [
            tree.sequence.sample_spec_at(max(0, row - self._first_predicting))
            for tree, size in sizes.items()
            for row in range(size)
        ]
        rankings = iter(self._ranker.rank(self._model.logits, specs))
        for tree, size in sizes.items():
            own = list(itertools.islice(rankings, size))[self._first_predicting :]
            _grow(tree, own[: min(self._depth, tree.max_nodes)], step)
        keys = sum(tree.position for tree in sizes)
        step.report_pass(Work(len(sizes), keys, keys), time.perf_counter() - started)

    def _describe(self, sizes: dict[Tree, int]) -> None:
        spec, window = self._spec, self._spec.model.window
        places = [
            (tree, position, tree.position + size)
            for tree, size in sizes.items()
            for position in range(tree.position, tree.position + size)
        ]
        rows, mask = self._rows, spec.mask_token_id
        rows.count.write([len(places)])
        rows.token_ids.write(
            [tree.sequence.token_ids[-1] if at == tree.position else mask for tree, at, _ in places]
        )
        rows.positions.write([at for _, at, _ in places])
        rows.slots.write([slot_of(tree.block_ids, self._block_size, at) for tree, at, _ in places])
        rows.table_of_row.write([tree.table for tree, _, _ in places])
        ends = (at + 1 if spec.full_attention_is_causal else end for _, at, end in places)
        rows.key_ranges.write([edge for end in ends for edge in (0, end)])
        if window:
            edges = []
            for tree, at, end in places:
                start = (at + 1 if spec.window_moves else tree.position) - window
                end = min(end, at + window) if spec.window_moves else end
                edges += [max(0, start), at + 1 if spec.window_is_causal else end]
            self._in_window.key_ranges.write(edges)


def _grow(tree: Tree, by_depth: Sequence[Ranking], step: DraftStep) -> None:
    """Likeliest node first. Only as many need children as may be verified."""
    grammar, order = tree.sequence.grammar, itertools.count()
    waiting = [(-1.0, next(order), tree.root)]
    for _ in range(tree.max_nodes):
        if not waiting:
            break
        _, _, parent = heapq.heappop(waiting)
        offered = by_depth[len(parent.path)].worth_offering(parent, step)
        if grammar:
            offered = [each for each in offered if grammar.allows(parent.path, each[0])]
        for node in step.add_ranked(tree, parent, offered):
            if len(node.path) < len(by_depth) and node.chance >= step.min_chance:
                heapq.heappush(waiting, (-node.chance, next(order), node))


def create(context: ProposerContext) -> Proposer | None:
    return DFlashProposer(context, context.head) if isinstance(context.head, DFlash) else None
