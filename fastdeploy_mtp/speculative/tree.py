"""One request's drafts for one step, and what is remembered of the request between steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fastdeploy_mtp.backend import SampleSpec
from fastdeploy_mtp.ipc.messages import Request, Source
from fastdeploy_mtp.speculative.head_record import HeadRecord


class Guide(Protocol):
    """What a request's grammar says about drafts that follow its committed tokens."""

    def count_allowed(self, drafts: Sequence[int]) -> int: ...

    def forced_after(self, paths: Sequence[Sequence[int]]) -> list[list[int]]:
        """For each path, or for none if that would take too long."""

    def prepare(self, paths: Sequence[tuple[int, ...]]) -> bool:
        """Says whether rows that end these paths can be sampled in this step."""


@dataclass(slots=True, eq=False)
class Subject:
    """A request, as proposers see it."""

    request: Request
    token_ids: list[int]  # the worker's own list, which grows
    sample_spec: Callable[[Sequence[int]], SampleSpec]  # how the target samples after these drafts
    guide: Guide | None = None
    # For each kind of evidence: how this request differs, and how much that rests on.
    biases: list[float] = field(default_factory=lambda: [0.0] * 3)
    evidence: list[float] = field(default_factory=lambda: [0.0] * 3)
    head_record: HeadRecord = field(default_factory=HeadRecord)


class Node:
    """A drafted token, with each proposer's evidence for it. The root is the last real token."""

    __slots__ = (
        "chance",
        "children",
        "conditional",
        "features",
        "is_forced",
        "match",
        "parent",
        "path",
        "probability",
    )

    def __init__(self, parent: "Node | None", path: tuple[int, ...]) -> None:
        self.parent = parent
        self.path = path  # the drafted tokens up to and including this one
        self.children: dict[int, Node] = {}
        self.probability = 0.0  # under the head, if it proposed this token
        self.match = 0  # the length of the earlier text that ended in this token's context
        self.is_forced = False  # by a grammar
        self.features: tuple[float, ...] = ()
        self.conditional = 1.0  # of being accepted if the parent is
        self.chance = 1.0

    @property
    def source(self) -> Source:
        return "grammar" if self.is_forced else "mtp" if self.probability else "suffix"


class Tree:
    __slots__ = (
        "block_ids",
        "chosen",
        "last_row",
        "max_nodes",
        "nodes",
        "position",
        "root",
        "subject",
        "table",
    )

    def __init__(
        self, subject: Subject, max_nodes: int, last_row: int, table: int, block_ids: Sequence[int]
    ) -> None:
        self.subject = subject
        self.max_nodes = max_nodes  # that may be verified; this many slots follow the root's
        self.last_row = last_row  # the row of the previous target pass that gave the root
        self.table = table
        self.block_ids = block_ids
        self.position = len(subject.token_ids) - 1  # the root's
        self.root = Node(None, ())
        self.nodes: list[Node] = []  # without the root; parents come first
        self.chosen: list[Node] = []  # for verification, in the order of their rows

    def child(self, parent: Node, token: int) -> Node:
        """Proposers that agree share a node."""
        node = parent.children.get(token)
        if node is None:
            node = parent.children[token] = Node(parent, (*parent.path, token))
            self.nodes.append(node)
        return node

    def choose(self, nodes: list[Node]) -> None:
        """Takes nodes by falling chance, and puts the likeliest path first: it need not move."""
        trunk, branches, tip = [], [], self.root
        for node in nodes:
            if node.parent is tip:
                trunk.append(tip := node)
            else:
                branches.append(node)
        self.chosen = trunk + branches
