"""Turns the evidence for a draft into its chance of acceptance, and learns from what happened.

Drafts that come from the same set of proposers share a logistic regression. Each request adds a
bias of its own, which moves quickly.
"""

from collections.abc import Sequence
from math import exp, log, log1p
from operator import mul

from fastdeploy_mtp.speculative.tree import Node, Tree

# Where a regression starts, by whether its drafts have a probability p, and whether a match.
# The features are 1, log(p), -log(1 - p), log(1 + the match's length), whether the parent is a
# draft, and the best p among the siblings. The weights were fitted on 20 everyday prompts.
_INITIAL_WEIGHTS = {
    (True, False): (-0.5, 0.8, 0.8, -0.3, 0.0, 0.6),
    (False, True): (-2.3, 0.0, 0.0, 1.6, 0.3, -1.5),
    (True, True): (-0.6, 0.6, 0.6, 0.9, 0.4, 0.4),
    (False, False): (0.0,) * 6,  # With no evidence, the first guess is even odds.
}
_SHARED_RATE = 0.004
# A request's bias takes Newton steps, from evidence that fades and a prior that does not. The prior
# has heavy tails: it gives way once a request has proved unusual.
_EVIDENCE_KEPT, _PRIOR_EVIDENCE, _PRIOR_WIDTH = 0.99, 5.0, 0.6
_SURE = 0.999


class AcceptanceModel:
    def __init__(self) -> None:
        # Greedy and sampled requests accept differently.
        self._weights: tuple[dict[int, Sequence[float]], ...] = {}, {}

    def rate(self, tree: Tree, parent: Node) -> None:
        """Sets the chances below `parent`, whose children have new evidence."""
        children = parent.children.values()
        if tree.sequence.grammar and any(node.is_forced for node in children):
            for node in children:
                node.features, node.conditional = (), _SURE * node.is_forced
            _spread_chances(parent)
            return
        weights, biases = self._weights_for(tree), tree.history.biases
        longest, best, second = 0, 0.0, 0.0
        for node in children:
            longest = max(longest, node.match_length)
            if node.probability > second:
                second, best = sorted((best, node.probability))
        is_deep, total = float(parent is not tree.root), 0.0
        for node in children:
            kind, probability = node.sources, min(node.probability, _SURE)
            if kind not in weights:
                weights[kind] = _INITIAL_WEIGHTS[probability > 0, node.match_length > 0]
            node.features = (
                1.0,
                log(probability) if probability else 0.0,
                -log1p(-probability),
                log1p(node.match_length or longest),
                is_deep,
                second if node.probability == best else best,
            )
            score = biases[kind].log_odds + sum(map(mul, weights[kind], node.features))
            node.conditional = 1 / (1 + exp(-max(score, -30.0)))
            total += node.conditional
        if total > _SURE:  # At most one of them is right.
            for node in children:
                node.conditional *= _SURE / total
        _spread_chances(parent)

    def learn(self, tree: Tree, token_ids: Sequence[int]) -> None:
        """The real tokens judge every draft beside their path, verified or not."""
        weights, parent = self._weights_for(tree), tree.root
        for token in token_ids:
            right = parent.children.get(token)
            for node in parent.children.values():
                if not node.features:
                    continue
                kind, error = node.sources, (node is right) - node.conditional
                bias = tree.history.biases[kind]
                variance = node.conditional * (1 - node.conditional)
                bias.evidence = _EVIDENCE_KEPT * bias.evidence + variance
                prior = _PRIOR_EVIDENCE / (1 + (bias.log_odds / _PRIOR_WIDTH) ** 2)
                bias.log_odds += error / max(1.0, prior + bias.evidence)
                step = _SHARED_RATE * error
                weights[kind] = [
                    w + step * x for w, x in zip(weights[kind], node.features, strict=True)
                ]
            if right is None:
                return
            parent = right

    def _weights_for(self, tree: Tree) -> dict[int, Sequence[float]]:
        return self._weights[tree.sequence.sampling.temperature > 0]


def _spread_chances(parent: Node) -> None:
    for node in parent.children.values():
        node.chance = parent.chance * node.conditional
        if node.children:
            _spread_chances(node)
