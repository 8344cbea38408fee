"""Decides, across all requests, which nodes the head extends and which are verified.

Time is priced at the tokens that it would have yielded otherwise. A row or a head pass is spent
only if the tokens to expect from it are worth more than its time.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple, Protocol

from fastdeploy_mtp.speculative.cost import StepCosts, Work
from fastdeploy_mtp.speculative.tree import Node, Tree

Tip = tuple[Tree, Node]

# No row is so cheap that less is worth its bookkeeping.
_LEAST_CHANCE = 0.02
_SPEED_UP_RATE = 0.03


class Load(NamedTuple):
    """A step's rows before any draft."""

    decoding: Work
    prompt_rows: int


class Budget(Protocol):
    width: int
    """The most tokens that the head should offer after a node."""
    floor: float
    """No node with a lower chance can be chosen."""

    def choose_to_extend(self, tips: Sequence[Tip]) -> list[Tip]:
        """Those that the next head pass should take, in their order. None ends the drafting."""

    def choose_to_verify(self) -> None:
        """Sets every tree's `chosen`."""


class FixedBudget:
    """A chain of the full length, whatever it costs."""

    width, floor = 1, 0.0

    def __init__(self, trees: Sequence[Tree]) -> None:
        self._trees = trees

    def choose_to_extend(self, tips: Sequence[Tip]) -> list[Tip]:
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

    width = 8

    def __init__(
        self, trees: Sequence[Tree], load: Load, costs: StepCosts, speed_up: float
    ) -> None:
        self._trees = trees
        self._costs = costs
        # Prompt rows must be computed some time, so they change only what one more row costs.
        self._rows = load.decoding.rows + load.prompt_rows
        self._price = speed_up * load.decoding.rows / costs.target.of(load.decoding)
        self._key_price = self._price * costs.target.per_row_key
        self.floor = max(_LEAST_CHANCE, min(self._row_price(0, rows) for rows in (1, 2, 4, 8)))
        self.head_seconds = self.last_row_price = 0.0

    def choose_to_extend(self, tips: Sequence[Tip]) -> list[Tip]:
        head = self._costs.head
        assert head is not None
        # A suffix draft after the node has taken some of what the head could add.
        reaches = [
            (node.chance - sum(child.chance for child in node.children.values()), index)
            for index, (_, node) in enumerate(tips)
        ]
        reaches = sorted((each for each in reaches if each[0] > self.floor), reverse=True)
        if not reaches:
            return []
        chosen = self._select()
        weakest = chosen[-1][0] if chosen else 1.0
        gain, best_gain, best_count, best_seconds, keys = 0.0, 0.0, 0, 0.0, 0
        for count, (reach, index) in enumerate(reaches, 1):
            tree = tips[index][0]
            # A new node needs a row of its own, or takes the weakest node's.
            bar = min(self._row_price(len(chosen) + count - 1, 2), weakest if count == 1 else 1.0)
            bar += self._key_price * tree.position
            chances = tree.subject.head_record.outlook
            gain += sum(reach * each - bar for each in chances if reach * each > bar) / len(chances)
            keys += tree.position
            seconds = head.of(Work(count, keys, keys))
            if gain - self._price * seconds > best_gain:
                best_gain, best_count, best_seconds = gain - self._price * seconds, count, seconds
        self.head_seconds += best_seconds
        return [tips[index] for index in sorted(index for _, index in reaches[:best_count])]

    def choose_to_verify(self) -> None:
        by_tree: dict[Tree, list[Node]] = {}
        chosen = self._select()
        self.last_row_price = self._row_price(max(0, len(chosen) - 2), 4)
        for _, tree, node in chosen:
            by_tree.setdefault(tree, []).append(node)
        for tree, nodes in by_tree.items():
            tree.choose(nodes)

    def _row_price(self, drafts: int, rows: int) -> float:
        """Per row, of adding `rows` to this many drafts."""
        of_rows, before = self._costs.target.of_rows, self._rows + drafts
        return self._price * (of_rows(before + rows) - of_rows(before)) / rows

    def _select(self) -> list[tuple[float, Tree, Node]]:
        """The nodes that pay best together, by falling value. A node never outranks its parent."""
        ranked = []
        for tree in self._trees:
            attention = self._key_price * tree.position
            least = self.floor + attention
            own = [(n.chance - attention, tree, n) for n in tree.nodes if n.chance > least]
            if len(own) > tree.max_nodes:
                own = sorted(own, key=itemgetter(0), reverse=True)[: tree.max_nodes]
            ranked += own
        ranked.sort(key=itemgetter(0), reverse=True)
        of_rows, price, rows = self._costs.target.of_rows, self._price, self._rows
        tokens, best_gain, best_count = price * of_rows(rows), 0.0, 0
        for count, (value, _, _) in enumerate(ranked, 1):
            tokens += value
            if (gain := tokens - price * of_rows(rows + count)) > best_gain:
                best_gain, best_count = gain, count
        return ranked[:best_count]
