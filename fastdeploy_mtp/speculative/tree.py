"""One request's drafts for one step. They form a tree, whose root is the last real token."""

from collections.abc import Sequence

from fastdeploy_mtp.sampling.sequence import SequenceState
from fastdeploy_mtp.speculative.history import DraftHistory


class Node:
    """A drafted token, with the evidence that it is right."""

    __slots__ = (
        "chance",
        "children",
        "conditional",
        "features",
        "is_forced",
        "match_length",
        "parent",
        "path",
        "probability",
        "sources",
    )

    def __init__(self, parent: "Node | None", path: tuple[int, ...]) -> None:
        self.parent = parent
        self.path = path  # the drafted tokens up to and including this one
        self.children: dict[int, Node] = {}
        self.sources = 0  # Bit i is set if proposer i drafted it.
        self.probability = 0.0  # that a drafting model gave it
        self.match_length = 0  # of the n-gram match that proposed it
        self.is_forced = False  # A grammar allows no other token.
        # The acceptance model sets these.
        self.features: tuple[float, ...] = ()
        self.conditional = 1.0  # the chance that it is accepted, if its parent is
        self.chance = 1.0  # the chance that it is accepted


class Tree:
    __slots__ = (
        "block_ids",
        "chosen",
        "history",
        "last_row",
        "max_nodes",
        "nodes",
        "position",
        "root",
        "sequence",
        "table",
    )

    def __init__(
        self,
        sequence: SequenceState,
        history: DraftHistory,
        max_nodes: int,
        last_row: int,
        table: int,
        block_ids: Sequence[int],
    ) -> None:
        self.sequence, self.history = sequence, history
        self.max_nodes = max_nodes  # that may be verified; this many KV slots follow the root's
        self.last_row = last_row  # of the target's last pass: the root was sampled from it
        self.table = table  # the request's index in the batch, and so in the block tables
        self.block_ids = block_ids
        self.position = len(sequence.token_ids) - 1  # the root's
        self.root = Node(None, ())
        self.nodes: list[Node] = []  # without the root; parents come first
        self.chosen: list[Node] = []  # for verification, in their order in the batch

    def child(self, parent: Node, token: int) -> Node:
        """Proposers that agree share a node."""
        node = parent.children.get(token)
        if node is None:
            node = parent.children[token] = Node(parent, (*parent.path, token))
            self.nodes.append(node)
        return node

    def choose(self, nodes: list[Node]) -> None:
        """Takes nodes by falling chance, and puts the likeliest path first: its KV stays put."""
        trunk, branches, tip = [], [], self.root
        for node in nodes:
            if node.parent is tip:
                trunk.append(tip := node)
            else:
                branches.append(node)
        self.chosen = trunk + branches


Tip = tuple[Tree, Node]  # a node after which a proposer could draft more
