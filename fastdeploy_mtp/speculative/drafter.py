"""Runs the proposers under a budget, and learns from each step."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastdeploy_mtp.ipc.messages import Run, Source
from fastdeploy_mtp.sampling.sequence import SequenceState
from fastdeploy_mtp.speculative.acceptance import AcceptanceModel
from fastdeploy_mtp.speculative.budget import AdaptiveBudget, Budget, FixedBudget, SpeedUp, StepLoad
from fastdeploy_mtp.speculative.cost import StepCosts, Work
from fastdeploy_mtp.speculative.credit import Credit
from fastdeploy_mtp.speculative.forced import add_forced_tokens
from fastdeploy_mtp.speculative.history import DraftHistory
from fastdeploy_mtp.speculative.proposer import DraftStep, Proposer
from fastdeploy_mtp.speculative.tree import Node, Tree

_MOST_OVERHEAD = 0.08  # of a step. More is a head catching up with a prompt, which it does anyway.


class DraftCost(NamedTuple):
    """What the adaptive budget expected of one step."""

    proposer_seconds: Mapping[int, float]
    marginal_price: float  # in tokens, of verifying one draft more or fewer
    overhead: float = 0.0  # the seconds that drafting took besides those passes


class Drafter:
    """Only this class knows the proposers' names. Everything below it knows them by number."""

    def __init__(self, proposers: Mapping[Source, Proposer], vocab_size: int) -> None:
        self.names, self.proposers = list(proposers), list(proposers.values())
        self.costs: StepCosts | None = None  # Without them, drafts have a fixed length.
        self.fastest_pass: dict[int, float] = {}  # of each proposer, while there are no costs
        self.acceptance = AcceptanceModel()
        self._vocab_size = vocab_size
        self._speed_up, self._credit = SpeedUp(), Credit()
        self._pass_seconds = 0.0  # in this step
        self._histories: defaultdict[SequenceState, DraftHistory] = defaultdict(DraftHistory)

    @property
    def is_resting(self) -> bool:
        """If so, the next step should have no trees."""
        return bool(self.costs and self._credit.is_spent)

    def note_rest(self) -> None:
        """For a step that learn() is not told of."""
        self._credit.add(0.0)

    def new_tree(self, sequence: SequenceState, run: Run, last_row: int, table: int) -> Tree:
        history = self._histories[sequence]
        return Tree(sequence, history, run.max_drafts, last_row, table, run.block_ids)

    def draft(self, trees: Sequence[Tree], load: StepLoad) -> DraftCost | None:
        """Grows the trees, and sets the nodes of each that are `chosen` for verification."""
        adaptive, started, self._pass_seconds = None, time.perf_counter(), 0.0
        if self.costs and trees:
            adaptive = AdaptiveBudget(trees, load, self.costs, self._speed_up.factor)
        budget: Budget = adaptive or FixedBudget(trees)
        add_forced_tokens(trees, budget.min_chance, self.acceptance)
        for source, proposer in enumerate(self.proposers):
            on_pass = self._on_pass if proposer.num_layers else None
            proposer.propose(
                DraftStep(source, trees, budget, self.acceptance, self._vocab_size, on_pass)
            )
        add_forced_tokens(trees, budget.min_chance, self.acceptance)  # now after the guesses too
        budget.choose_to_verify()
        for tree in trees:
            grammar = tree.sequence.grammar
            if grammar and not grammar.prepare([node.path for node in tree.chosen]):
                tree.chosen = []  # Its masks would come too late for this step.
        if not adaptive:
            return None
        overhead = time.perf_counter() - started - self._pass_seconds
        return DraftCost(adaptive.proposer_seconds, adaptive.marginal_price, overhead)

    def source_of(self, node: Node) -> Source:
        """Of several proposers that drafted it, the last is named."""
        return "grammar" if node.is_forced else self.names[node.sources.bit_length() - 1]

    def learn(
        self,
        outcomes: Sequence[tuple[Tree, Sequence[int]]],
        load: StepLoad,
        cost: DraftCost | None,
        seconds: float,
    ) -> None:
        """Takes each tree with the tokens that followed, and the time of the target's part."""
        if not self.costs:
            return
        plain, proposer_seconds = load.decoding, cost.proposer_seconds if cost else {}
        computed, token_keys, produced = plain.tokens, plain.token_keys, plain.tokens
        for tree, token_ids in outcomes:
            self.acceptance.learn(tree, token_ids)
            for source in self.costs.proposers:
                _update_record(tree, source, token_ids[0])
            computed += len(tree.chosen)
            token_keys += len(tree.chosen) * tree.position
            produced += len(token_ids) - 1
        if plain.tokens and not load.prompt_tokens:
            work, target = Work(computed, token_keys, plain.cached_keys), self.costs.target
            steps = (target.of(work) + sum(proposer_seconds.values())) / target.of(plain)
            self._speed_up.observe(produced / plain.tokens, steps)
            if self.costs.learns:
                overhead = min(cost.overhead / seconds, _MOST_OVERHEAD) if cost else 0.0
                self._credit.add(produced / plain.tokens - steps - overhead)
            self.costs.observe_target(work, seconds)
            if outcomes:
                self.costs.note_unused(plain.tokens, computed > plain.tokens, proposer_seconds)

    def release(self, sequence: SequenceState, is_finished: bool) -> None:
        self._histories.pop(sequence, None)
        self._credit.renew(len(self._histories))
        for proposer in self.proposers:
            proposer.release(sequence, is_finished)

    def reset_caches(self) -> None:
        for proposer in self.proposers:
            proposer.reset_caches()

    def _on_pass(self, source: int, work: Work, seconds: float) -> None:
        self._pass_seconds += seconds
        if self.costs:
            self.costs.observe_proposer(source, work, seconds)
        else:
            self.fastest_pass[source] = min(seconds, self.fastest_pass.get(source, seconds))


def _update_record(tree: Tree, source: int, token: int) -> None:
    record = tree.history.records[source]
    if own := [node for node in tree.root.children.values() if node.sources >> source & 1]:
        best = max(own, key=lambda node: node.probability)
        record.note_draft(best.conditional, best.path[-1] == token)
    else:
        record.note_idle()
