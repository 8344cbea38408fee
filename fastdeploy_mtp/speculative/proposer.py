"""What a source of drafts implements, and what it is given. CONTRIBUTING.md has an example."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fastdeploy_mtp.backend import Backend, Buffer, Rows
from fastdeploy_mtp.config import SpeculativeConfig
from fastdeploy_mtp.models.assistant import Assistant
from fastdeploy_mtp.models.dflash import DFlash
from fastdeploy_mtp.models.draft_model import DraftModel
from fastdeploy_mtp.models.eagle3 import Eagle3Head
from fastdeploy_mtp.models.image_tokens import Embeddings
from fastdeploy_mtp.models.mtp_head import MtpHead
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.sampling.sequence import SequenceState
from fastdeploy_mtp.speculative.acceptance import AcceptanceModel
from fastdeploy_mtp.speculative.budget import ONE_LEVEL, Budget, PassKind
from fastdeploy_mtp.speculative.cost import Work
from fastdeploy_mtp.speculative.tree import Node, Tip, Tree

_NEEDS_LAYERS = "a proposer that budgets its passes must set num_layers"


class TargetOutputs(NamedTuple):
    """The buffers that each pass of the target fills. A proposer must not write to them."""

    rows: Rows
    hidden: Buffer  # after the final norm
    aux_hidden_states: Mapping[int, Buffer]
    next_tokens: Buffer  # the token that follows each row, or REJECTED
    next_images: Embeddings  # for the rows that an image's token follows


class ProposerContext(NamedTuple):
    """What a proposer module's create() is given."""

    config: SpeculativeConfig
    backend: Backend
    limits: Limits
    target: TargetOutputs
    # If the model has one, and the method uses it
    head: MtpHead | Assistant | Eagle3Head | DFlash | None
    draft_model: DraftModel | None = None


class DraftStep:
    """One proposer's view of one step."""

    def __init__(
        self,
        source: int,
        trees: Sequence[Tree],
        budget: Budget,
        acceptance: AcceptanceModel,
        vocab_size: int,
        on_pass: Callable[[int, Work, float], None] | None = None,
    ) -> None:
        """Only a proposer that runs a model has `on_pass`."""
        self.trees = trees
        """One for each request that has room for drafts."""
        self.min_chance = budget.min_chance
        """No node with a lower `chance` will be verified, so drafting past one is wasted."""
        self.max_children = budget.max_children
        """The most alternatives that are worth offering after a node."""
        self.vocab_size = vocab_size
        self._source, self._budget = source, budget
        self._acceptance, self._on_pass = acceptance, on_pass

    def add(self, tree: Tree, parent: Node, token: int, match_length: int = 0) -> Node:
        """Drafts `token` after `parent`, and returns its node with the `chance` estimated."""
        node = self._child(tree, parent, token)
        node.match_length = max(node.match_length, match_length)
        self._acceptance.rate(tree, parent)
        return node

    def add_ranked(
        self, tree: Tree, parent: Node, alternatives: Iterable[tuple[int, float]]
    ) -> list[Node]:
        """Drafts several tokens after `parent`, each with the probability that a model gave it."""
        nodes = []
        for token, probability in alternatives:
            nodes.append(node := self._child(tree, parent, token))
            node.probability = probability
        self._acceptance.rate(tree, parent)
        return nodes

    def choose_to_extend(self, tips: Sequence[Tip], kind: PassKind = ONE_LEVEL) -> list[Tip]:
        """For a proposer that runs a model: the nodes that are worth a place in its next pass."""
        assert self._on_pass, _NEEDS_LAYERS
        return self._budget.choose_to_extend(self._source, tips, kind)

    def report_pass(self, work: Work, seconds: float) -> None:
        """For a proposer that runs a model: what a pass took, which the budget learns from."""
        assert self._on_pass, _NEEDS_LAYERS
        self._on_pass(self._source, work, seconds)

    def _child(self, tree: Tree, parent: Node, token: int) -> Node:
        if not 0 <= token < self.vocab_size:  # The kernels would read outside their tables.
            raise ValueError(f"drafted token {token}, but the vocabulary has {self.vocab_size} ids")
        node = tree.child(parent, token)
        node.sources |= 1 << self._source
        return node


class Proposer(ABC):
    num_layers = 0
    """The decoder layers that it runs in a pass. With none, its time is not budgeted."""

    @abstractmethod
    def propose(self, step: DraftStep) -> None:
        """Adds drafts to the step's trees.

        It is called once after each pass of the target, even if there are no trees.
        """

    def release(self, sequence: SequenceState, is_finished: bool) -> None:  # noqa: B027
        """The request has left the worker. If it is not finished, it was preempted."""

    def reset_caches(self) -> None:  # noqa: B027
        """Forgets the requests that have ended."""
