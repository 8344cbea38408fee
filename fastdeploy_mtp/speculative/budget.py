"""Decides, across all requests, how much to draft and which drafts to verify.

Drafting and verifying take time in which the engine could have produced tokens. So a cost in
seconds is converted to tokens at the recent rate, and the result is called a price. If the engine
makes 100 tokens a second and one more draft adds 2 ms to the pass, its price is 0.2 tokens. It is
then verified only if its chance of acceptance is above 20%.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple, Protocol

from fastdeploy_mtp.speculative.cost import StepCosts, Work
from fastdeploy_mtp.speculative.tree import Node, Tip, Tree

# A less likely draft is not worth its bookkeeping, however cheap the pass.
_LEAST_CHANCE = 0.02
_SPEED_UP_RATE = 0.03
_USUAL_ANSWER = 128  # tokens


class StepLoad(NamedTuple):
    """A step's tokens before any draft."""

    decoding: Work
    prompt_tokens: int


class PassKind(NamedTuple):
    """What a proposer's next pass gives and takes, besides a row for each node."""

    levels: int = 1  # below a node, whose drafts count as its gain
    backlog: Callable[[Tree], int] | None = None  # real tokens that it must compute first


ONE_LEVEL = PassKind()


class Budget(Protocol):
    max_children: int
    min_chance: float

    def choose_to_extend(self, source: int, tips: Sequence[Tip], kind: PassKind) -> list[Tip]:
        """Those that the proposer's next pass should take, in their order. It may be empty."""

    def choose_to_verify(self) -> None:
        """Sets every tree's `chosen`."""


class FixedBudget:
    """A chain of the full length, whatever it costs."""

    max_children, min_chance = 1, 0.0

    def __init__(self, trees: Sequence[Tree]) -> None:
        self._trees = trees

    def choose_to_extend(self, source: int, tips: Sequence[Tip], kind: PassKind) -> list[Tip]:
        return list(tips)

    def choose_to_verify(self) -> None:
        for tree in self._trees:
            tree.choose(sorted(tree.nodes, key=lambda node: -node.chance)[: tree.max_nodes])


class SpeedUp:
    """Recent tokens per second, as a multiple of plain decoding's at the same load."""

    def __init__(self) -> None:
        self._tokens = self._time = 1.0

    @property
    def factor(self) -> float:
        return max(1.0, self._tokens / self._time)

    def observe(self, tokens: float, time: float) -> None:
        """Takes one step's tokens and time, each over what a plain step would have had."""
        self._tokens += _SPEED_UP_RATE * (tokens - self._tokens)
        self._time += _SPEED_UP_RATE * (time - self._time)


class AdaptiveBudget:
    """For one step."""

    max_children = 8

    def __init__(
        self, trees: Sequence[Tree], load: StepLoad, costs: StepCosts, speed_up: float
    ) -> None:
        self._trees = trees
        self._costs = costs
        # Prompt tokens must be computed some time, so they change only what one more draft costs.
        self._num_tokens = load.decoding.tokens + load.prompt_tokens
        self._price = speed_up * load.decoding.tokens / costs.target.of(load.decoding)
        self._key_price = self._price * costs.target.per_token_key
        self.min_chance = max(_LEAST_CHANCE, min(self._draft_price(0, n) for n in (1, 2, 4, 8)))
        self.proposer_seconds: dict[int, float] = {}
        """What the passes that were chosen are expected to take."""
        self.marginal_price = 0.0
        """Of the last draft that was chosen."""

    def choose_to_extend(self, source: int, tips: Sequence[Tip], kind: PassKind) -> list[Tip]:
        cost = self._costs.proposers[source]
        # Another proposer's draft after the node has taken some of what this one could add.
        reaches = [
            (node.chance - sum(child.chance for child in node.children.values()), index)
            for index, (_, node) in enumerate(tips)
        ]
        reaches = sorted((each for each in reaches if each[0] > self.min_chance), reverse=True)
        if not reaches:
            return []
        chosen = self._select()
        weakest = chosen[-1][0] if chosen else 1.0
        gain, best_gain, best_count, best_seconds, keys = 0.0, 0.0, 0, 0.0, 0
        caught_up: set[Tree] = set()
        for count, (reach, index) in enumerate(reaches, 1):
            tree = tips[index][0]
            # A new node needs a place in the batch, or takes the weakest node's.
            bar = min(self._draft_price(len(chosen) + count - 1, 2), weakest if count == 1 else 1.0)
            bar += self._key_price * tree.position
            chances = tree.history.records[source].outlook
            for level in range(1, kind.levels + 1):
                values = (reach * each**level for each in chances)
                gain += sum(value - bar for value in values if value > bar) / len(chances)
            if kind.backlog and tree not in caught_up:
                caught_up.add(tree)
                once = cost.of_tokens(max(1, kind.backlog(tree))) - cost.of_tokens(1)
                gain -= self._price * once / _tokens_to_come(tree)
            keys += tree.position
            seconds = cost.of(Work(count, keys, keys))
            if gain - self._price * seconds > best_gain:
                best_gain, best_count, best_seconds = gain - self._price * seconds, count, seconds
        if best_count:
            self.proposer_seconds[source] = self.proposer_seconds.get(source, 0.0) + best_seconds
        return [tips[index] for index in sorted(index for _, index in reaches[:best_count])]

    def choose_to_verify(self) -> None:
        by_tree: dict[Tree, list[Node]] = {}
        chosen = self._select()
        self.marginal_price = self._draft_price(max(0, len(chosen) - 2), 4)
        for _, tree, node in chosen:
            by_tree.setdefault(tree, []).append(node)
        for tree, nodes in by_tree.items():
            tree.choose(nodes)

    def _draft_price(self, drafts: int, added: int) -> float:
        """The price of each, when `added` drafts join this many."""
        of_tokens, before = self._costs.target.of_tokens, self._num_tokens + drafts
        return self._price * (of_tokens(before + added) - of_tokens(before)) / added

    def _select(self) -> list[tuple[float, Tree, Node]]:
        """The nodes that pay best together, by falling value. A node never outranks its parent."""
        ranked = []
        for tree in self._trees:
            attention = self._key_price * tree.position
            least = self.min_chance + attention
            own = [(n.chance - attention, tree, n) for n in tree.nodes if n.chance > least]
            if len(own) > tree.max_nodes:
                own = sorted(own, key=itemgetter(0), reverse=True)[: tree.max_nodes]
            ranked += own
        ranked.sort(key=itemgetter(0), reverse=True)
        of_tokens, price, before = self._costs.target.of_tokens, self._price, self._num_tokens
        tokens, best_gain, best_count = price * of_tokens(before), 0.0, 0
        for count, (value, _, _) in enumerate(ranked, 1):
            tokens += value
            if (gain := tokens - price * of_tokens(before + count)) > best_gain:
                best_gain, best_count = gain, count
        return ranked[:best_count]


def _tokens_to_come(tree: Tree) -> int:
    """A guess. The longer an answer has gone on, the longer it is likely to go on."""
    sequence = tree.sequence
    outputs = len(sequence.token_ids) - len(sequence.request.prompt_token_ids)
    return max(1, min(sequence.sampling.max_tokens - outputs, max(_USUAL_ANSWER, outputs)))
