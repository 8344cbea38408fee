"""Drafts with a smaller model, which reads a request's text only once drafting for it would pay."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastdeploy_mtp.models.draft_model import DraftModel
from fastdeploy_mtp.sampling.sequence import SequenceState
from fastdeploy_mtp.speculative.budget import PassKind
from fastdeploy_mtp.speculative.draft_cache import DraftCache, DraftSequence
from fastdeploy_mtp.speculative.draft_runner import DraftRunner, Place
from fastdeploy_mtp.speculative.proposer import DraftStep, Proposer, ProposerContext
from fastdeploy_mtp.speculative.ranking import LEAST_PROBABILITY, DraftRanker
from fastdeploy_mtp.speculative.translation import DraftText, create_translator
from fastdeploy_mtp.speculative.tree import Node, Tip, Tree

# A pass adds one level, but is worth about two: it offers alternatives, and leads to the next.
_LEVELS_COUNTED = 2
_BEHIND_IN_A_DRAFTING_PASS = 32  # More real tokens than this get a pass of their own.


class _Request(NamedTuple):
    text: DraftText
    cached: DraftSequence


class DraftModelProposer(Proposer):
    def __init__(self, context: ProposerContext, model: DraftModel) -> None:
        backend, limits, images = context.backend, model.limits, context.limits.images
        self.num_layers = model.decoder.config.num_hidden_layers
        self._max_depth = context.config.num_model_steps
        self._most_behind = 1 if limits.has_states else _BEHIND_IN_A_DRAFTING_PASS
        self._translator = create_translator(model, images.token_id if images else None)
        self._cache, self._runner = DraftCache(model), DraftRunner(backend, model)
        if backend.checks_first_runs:
            self._runner.run_every_size()
        columns = self._translator.token_of_column
        self._ranker = DraftRanker(backend, columns, model.target_vocab_size, limits.sampled_tokens)
        self._requests: dict[SequenceState, _Request] = {}
        self._followed: set[Tree] = set()  # in this step

    def propose(self, step: DraftStep) -> None:
        if step.min_chance >= 1:
            return
        self._followed.clear()
        # Another proposer's drafts can be read, and gone on from, in the same pass as the root.
        others = [(tree, node) for tree in step.trees for node in tree.nodes]
        tips = [(tree, tree.root) for tree in step.trees] + others * (step.max_children > 1)
        tips = self._extendable(tips)
        chosen = step.choose_to_extend(tips, PassKind(_LEVELS_COUNTED, self._follow))
        ready = self._catch_up([*dict.fromkeys(tree for tree, _ in chosen)], step)
        chosen, tips = ([tip for tip in each if tip[0] in ready] for each in (chosen, tips))
        seen = set(tips)
        for _ in range(self._max_depth):
            if not chosen:
                break
            added = [tip for tip in self._extend(chosen, step) if tip not in seen]
            seen.update(added)
            done = set(chosen)
            tips = [tip for tip in tips if tip not in done] + self._extendable(added)
            chosen = step.choose_to_extend(tips, PassKind(_LEVELS_COUNTED))
        for tree in ready:
            self._cache.publish(self._requests[tree.sequence].cached)

    def release(self, sequence: SequenceState, is_finished: bool) -> None:
        if request := self._requests.pop(sequence, None):
            self._cache.free(request.cached)

    def reset_caches(self) -> None:
        self._cache.forget_prefixes()

    def _extendable(self, tips: Sequence[Tip]) -> list[Tip]:
        return [(t, n) for t, n in tips if len(n.path) < min(t.max_nodes, self._max_depth)]

    def _follow(self, tree: Tree) -> int:
        """Reads the request's new tokens, and returns how many the model has yet to compute."""
        sequence = tree.sequence
        if sequence not in self._requests:
            cached = DraftSequence(sequence.request.salt_digest)
            self._requests[sequence] = _Request(DraftText(), cached)
        text, cached = self._requests[sequence]
        if tree not in self._followed:
            self._followed.add(tree)
            self._translator.read(text, sequence.token_ids)
            self._cache.follow(cached, text.token_ids, self._translator.after(text, ()))
        return len(cached.token_ids) - cached.num_computed

    def _catch_up(self, trees: Sequence[Tree], step: DraftStep) -> set[Tree]:
        """Returns those that can draft now. A long prompt takes a pass in each of several steps."""
        behind, seated = [], []
        for tree in trees:
            is_behind = self._follow(tree) > self._most_behind
            if self._cache.reserve(cached := self._requests[tree.sequence].cached):
                seated.append(tree)
                behind += [cached] * is_behind
        if behind:
            started = time.perf_counter()
            step.report_pass(self._runner.catch_up(behind), time.perf_counter() - started)
            for cached in behind:
                self._cache.publish(cached)
        return {tree for tree in seated if self._follow(tree) <= self._most_behind}

    def _extend(self, tips: Sequence[Tip], step: DraftStep) -> list[Tip]:
        """One pass. Returns the nodes that it drafted."""
        started = time.perf_counter()
        tip_at: dict[Place, Tip] = {}
        for tree, node in sorted(tips, key=lambda tip: -tip[1].chance):
            text, cached = self._requests[tree.sequence]
            tip_at.setdefault((cached, self._translator.after(text, node.path)), (tree, node))
        places, work = self._runner.predict(list(tip_at))
        if not places:
            return []
        taken, added = [tip_at[place] for place in places], []
        specs = [tree.sequence.sample_spec(node.path) for tree, node in taken]
        rankings = self._ranker.rank(self._runner.logits, specs)
        for (tree, parent), ranking in zip(taken, rankings, strict=True):
            nodes = self._add(tree, parent, ranking.worth_offering(parent, step), step)
            added += [(tree, node) for node in nodes]
        step.report_pass(work, time.perf_counter() - started)
        return list(dict.fromkeys(added))

    def _add(
        self, tree: Tree, parent: Node, guesses: Sequence[tuple[int, float]], step: DraftStep
    ) -> list[Node]:
        """Where the target has one token for the parent and a guess, that is the parent's rival."""
        children: defaultdict[int, float] = defaultdict(float)
        rivals: defaultdict[int, float] = defaultdict(float)
        above, grammar = parent.parent, tree.sequence.grammar
        for token, probability in guesses:
            joined = self._translator.joined(parent.path[-1], token) if above else None
            if not above or joined is None:
                children[token] += probability
            elif parent.probability and (not grammar or grammar.allows(above.path, joined)):
                rivals[joined] += probability * parent.probability
        # The children are those of a parent that has turned out to be a whole token.
        left = max(LEAST_PROBABILITY, 1 - sum(rivals.values()) / (parent.probability or 1))
        nodes = step.add_ranked(tree, parent, [(t, min(1, p / left)) for t, p in children.items()])
        if above and rivals:
            for token in rivals.keys() & above.children.keys():
                rivals[token] += above.children[token].probability
            rivals[parent.path[-1]] = parent.probability * left
            nodes += step.add_ranked(tree, above, rivals.items())
        return nodes


def create(context: ProposerContext) -> Proposer | None:
    return DraftModelProposer(context, context.draft_model) if context.draft_model else None
