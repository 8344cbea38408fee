"""What the proposers share that run a head: each of its passes adds one level to the trees."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from math import exp

import numpy as np

from fastdeploy_mtp.backend import LogitEdits, Samples, SampleSpec, filled_buffer
from fastdeploy_mtp.models.assistant import Assistant
from fastdeploy_mtp.models.mtp_head import MtpHead
from fastdeploy_mtp.models.rows import make_rows
from fastdeploy_mtp.speculative.budget import AdaptiveBudget
from fastdeploy_mtp.speculative.cost import Work
from fastdeploy_mtp.speculative.proposer import DraftStep, Proposer, ProposerContext
from fastdeploy_mtp.speculative.tree import Tip

_LEAST_PROBABILITY = 1e-6
_ALWAYS_RATED = 3  # More pay only where verifying is nearly free, as behind a slow link.


class HeadProposer(Proposer):
    def __init__(self, context: ProposerContext, head: MtpHead | Assistant) -> None:
        backend, limits = context.backend, head.layer.limits
        self._backend, self._head = backend, head
        self._max_tips, self._max_depth = limits.drafting_tokens, context.config.num_model_steps
        self._rows = make_rows(backend, limits, context.target.rows)
        self._hidden_rows = backend.buffer((limits.tokens,), "int32")
        shape = (limits.drafting_tokens, AdaptiveBudget.max_children)
        self._ranked = Samples(backend.buffer(shape, "int32"), backend.buffer(shape, "float32"))
        self._token_of_column = filled_buffer(backend, head.token_ids)
        self._column_of_token = np.full(head.vocab_size, -1, np.int32)
        self._column_of_token[head.token_ids] = np.arange(len(head.token_ids))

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
        specs = [self._for_head(tree.sequence.sample_spec(node.path)) for tree, node in tips]
        self._backend.rank_drafts(self._head.logits, specs, self._ranked, self._token_of_column)
        token_ids = self._ranked.token_ids.read(len(tips)).tolist()
        logprobs = self._ranked.logprobs.read(len(tips)).tolist()
        row_of_tip = {}
        for row, (tree, parent) in enumerate(tips):
            alternatives = []
            for rank in range(step.max_children):
                probability = exp(logprobs[row][rank])
                is_wanted = (
                    rank < _ALWAYS_RATED or parent.chance * probability > step.min_chance / 2
                )
                if rank and (probability < _LEAST_PROBABILITY or not is_wanted):
                    break
                probability = probability if probability > 0 else _LEAST_PROBABILITY
                alternatives.append((token_ids[row][rank], probability))
            nodes = step.add_ranked(tree, parent, alternatives)
            if len(parent.path) + 1 < min(tree.max_nodes, self._max_depth):
                for node in nodes:
                    row_of_tip[tree, node] = row
        return row_of_tip

    def _for_head(self, spec: SampleSpec) -> SampleSpec:
        """The target's sampling settings, noise included, over the head's smaller vocabulary."""
        edits = spec.edits
        if edits is None:
            return spec
        columns = self._column_of_token[edits.columns]
        kept = columns >= 0
        edits = LogitEdits(columns[kept], edits.repetition_penalties[kept], edits.biases[kept])
        return spec._replace(edits=edits)
