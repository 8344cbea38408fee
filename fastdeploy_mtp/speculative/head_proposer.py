"""What the proposers share that run a head: each of its passes adds one level to the trees."""

import time
from abc import abstractmethod
from collections.abc import Sequence

from fastdeploy_mtp.models.assistant import Assistant
from fastdeploy_mtp.models.eagle3 import Eagle3Head
from fastdeploy_mtp.models.mtp_head import MtpHead
from fastdeploy_mtp.models.rows import make_rows
from fastdeploy_mtp.speculative.cost import Work
from fastdeploy_mtp.speculative.proposer import DraftStep, Proposer, ProposerContext
from fastdeploy_mtp.speculative.ranking import DraftRanker
from fastdeploy_mtp.speculative.tree import Tip


class HeadProposer(Proposer):
    def __init__(self, context: ProposerContext, head: MtpHead | Eagle3Head | Assistant) -> None:
        backend, limits = context.backend, head.layer.limits
        self._backend, self._head = backend, head
        self._max_tips, self._max_depth = limits.drafting_tokens, context.config.num_model_steps
        self._rows = make_rows(backend, limits, context.target.rows)
        self._hidden_rows = backend.buffer((limits.tokens,), "int32")
        self._ranker = DraftRanker(backend, head.token_ids, head.vocab_size, self._max_tips)

    @abstractmethod
    def _begin(self, tips: Sequence[Tip]) -> None:
        """The step's first pass, which leaves the logits after these roots. There may be none."""

    @abstractmethod
    def _find_room(self, tips: Sequence[Tip]) -> list[Tip]:
        """Those that the next pass can take."""

    @abstractmethod
    def _extend(self, tips: list[Tip], hidden_rows: list[int]) -> None:
        """A later pass. Each tip's parent had the given row in the pass before."""

    def propose(self, step: DraftStep) -> None:
        started, trees = time.perf_counter(), step.trees
        by_row = sorted(trees, key=lambda tree: tree.last_row)
        tips = step.choose_to_extend([(tree, tree.root) for tree in by_row]) if trees else []
        self._begin(tips)
        while tips:
            row_of_tip = self._add_children(tips, step)
            keys = sum(tree.position for tree, _ in tips)
            work = Work(len(tips), keys, keys)
            tips = self._find_room(step.choose_to_extend(list(row_of_tip)))
            now = time.perf_counter()
            # After a prompt chunk, the first pass is mostly catching up.
            if self._rows.count.read(1)[0] <= 8 * len(trees):
                step.report_pass(work, now - started)
            started = now
            if tips:
                self._extend(tips, [row_of_tip[tip] for tip in tips])

    def _add_children(self, tips: Sequence[Tip], step: DraftStep) -> dict[Tip, int]:
        """Returns the new nodes that may be extended, each with the row of its parent's state."""
        specs = [tree.sequence.sample_spec(node.path) for tree, node in tips]
        rankings, row_of_tip = self._ranker.rank(self._head.logits, specs), {}
        for row, (tree, parent) in enumerate(tips):
            nodes = step.add_ranked(tree, parent, rankings[row].worth_offering(parent, step))
            if len(parent.path) + 1 < min(tree.max_nodes, self._max_depth):
                for node in nodes:
                    row_of_tip[tree, node] = row
        return row_of_tip
