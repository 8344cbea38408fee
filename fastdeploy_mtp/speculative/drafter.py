"""Runs the proposers under a budget, and learns from each step."""

from collections.abc import Sequence
from typing import NamedTuple

from fastdeploy_mtp.speculative.acceptance import AcceptanceModel
from fastdeploy_mtp.speculative.budget import AdaptiveBudget, Budget, FixedBudget, Load, SpeedUp
from fastdeploy_mtp.speculative.cost import StepCosts, Work
from fastdeploy_mtp.speculative.forced import add_forced_tokens
from fastdeploy_mtp.speculative.proposer import Proposer
from fastdeploy_mtp.speculative.tree import Subject, Tree

_LATER_SHARE = 0.7  # of a row's price: roughly what pruning it still saves
_LEAST_FIXED_CHANCE = 0.04  # Without a budget there is no price.


class Spending(NamedTuple):
    """What the budget made of one step."""

    head_seconds: float = 0.0
    least_chance: float = 0.0  # of a draft that is worth taking through a pipeline's later stages


class Drafter:
    def __init__(self, proposers: Sequence[Proposer], prune_below: float | None = None) -> None:
        """The cheapest proposer comes first, so that a sure draft can spare the others' work."""
        self.costs: StepCosts | None = None  # Without them, drafts have a fixed length.
        self.acceptance = AcceptanceModel()
        self.proposers = proposers
        self._prune_below = prune_below
        self._speed_up = SpeedUp()

    def draft(self, trees: Sequence[Tree], load: Load) -> Spending:
        adaptive = None
        if self.costs and trees:
            adaptive = AdaptiveBudget(trees, load, self.costs, self._speed_up.factor)
        budget: Budget = adaptive or FixedBudget(trees)
        add_forced_tokens(trees, budget.floor, self.acceptance)
        for proposer in self.proposers:
            proposer.propose(trees, budget, self.acceptance)
        add_forced_tokens(trees, budget.floor, self.acceptance)  # now after the guesses too
        budget.choose_to_verify()
        if not adaptive:
            return Spending(0.0, self._prune_below or _LEAST_FIXED_CHANCE)
        least_chance = min(_LATER_SHARE * adaptive.last_row_price, 1.0)
        return Spending(adaptive.head_seconds, self._prune_below or least_chance)

    def learn(
        self,
        outcomes: Sequence[tuple[Tree, Sequence[int]]],
        load: Load,
        spending: Spending,
        seconds: float,
    ) -> None:
        """Takes each tree with the tokens that followed, and the time of the target's part."""
        if not self.costs:
            return
        plain = load.decoding
        rows, row_keys, tokens = plain.rows, plain.row_keys, plain.rows
        for tree, token_ids in outcomes:
            self.acceptance.learn(tree, token_ids)
            _note_head(tree, token_ids[0])
            rows += len(tree.chosen)
            row_keys += len(tree.chosen) * tree.position
            tokens += len(token_ids) - 1
        if plain.rows and not load.prompt_rows:
            work, target = Work(rows, row_keys, plain.cached_keys), self.costs.target
            time = (target.of(work) + spending.head_seconds) / target.of(plain)
            self._speed_up.observe(tokens / plain.rows, time)
            self.costs.observe_target(work, seconds)
            if outcomes:
                self.costs.note_unused(plain.rows, rows > plain.rows, spending.head_seconds > 0)

    def release(self, subject: Subject) -> None:
        for proposer in self.proposers:
            proposer.release(subject)

    def reset_caches(self) -> None:
        for proposer in self.proposers:
            proposer.reset_caches()


def _note_head(tree: Tree, token: int) -> None:
    best = max(tree.root.children.values(), key=lambda node: node.probability, default=None)
    if best and best.probability:
        tree.subject.head_record.note_draft(best.conditional, best.path[-1] == token)
    else:
        tree.subject.head_record.note_rest()
