"""Turns the evidence for a draft into its chance of acceptance, and learns from what happened.

It is a logistic regression for each kind of evidence, with a quickly moving bias for each request.
"""

from collections.abc import Sequence
from math import exp, log, log1p
from operator import mul

from fastdeploy_mtp.speculative.tree import Node, Tree

_HEAD, _SUFFIX, _BOTH = range(3)
# For 1, the two halves of the head's log-odds, log(1 + the longest match here), whether the parent
# is a draft, and the head's probability for its best other token.
# They were fitted on 20 everyday prompts.
_INITIAL_WEIGHTS = {
    _HEAD: (-0.5, 0.8, 0.8, -0.3, 0.0, 0.6),
    _SUFFIX: (-2.3, 0.0, 0.0, 1.6, 0.3, -1.5),
    _BOTH: (-0.6, 0.6, 0.6, 0.9, 0.4, 0.4),
}
_SHARED_RATE = 0.004
# A request's bias takes Newton steps, from evidence that fades and a prior that does not. The prior
# has heavy tails: it gives way once a request has proved unusual.
_EVIDENCE_KEPT, _PRIOR_EVIDENCE, _PRIOR_WIDTH = 0.99, 5.0, 0.6
_SURE = 0.999


def _kind(node: Node) -> int:
    return (_BOTH if node.match else _HEAD) if node.probability else _SUFFIX


class AcceptanceModel:
    def __init__(self) -> None:
        # Greedy and sampled requests accept differently.
        self._weights = [[list(each) for each in _INITIAL_WEIGHTS.values()] for _ in range(2)]

    def rate(self, tree: Tree, parent: Node) -> None:
        """Sets the chances below `parent`, whose children have new evidence."""
        children = parent.children.values()
        if tree.subject.guide and any(node.is_forced for node in children):
            for node in children:
                node.features, node.conditional = (), _SURE * node.is_forced
            _spread_chances(parent)
            return
        weights, biases = self._weights_for(tree), tree.subject.biases
        longest, best, second = 0, 0.0, 0.0
        for node in children:
            longest = max(longest, node.match)
            if node.probability > second:
                second, best = sorted((best, node.probability))
        is_deep, total = float(parent is not tree.root), 0.0
        for node in children:
            kind, probability = _kind(node), min(node.probability, _SURE)
            node.features = (
                1.0,
                log(probability) if probability else 0.0,
                -log1p(-probability),
                log1p(node.match or longest),
                is_deep,
                second if node.probability == best else best,
            )
            score = biases[kind] + sum(map(mul, weights[kind], node.features))
            node.conditional = 1 / (1 + exp(-max(score, -30.0)))
            total += node.conditional
        if total > _SURE:  # At most one of them is right.
            for node in children:
                node.conditional *= _SURE / total
        _spread_chances(parent)

    def learn(self, tree: Tree, token_ids: Sequence[int]) -> None:
        """The real tokens judge every draft beside their path, verified or not."""
        weights, parent = self._weights_for(tree), tree.root
        biases, evidence = tree.subject.biases, tree.subject.evidence
        for token in token_ids:
            right = parent.children.get(token)
            for node in parent.children.values():
                if not node.features:
                    continue
                kind, error = _kind(node), (node is right) - node.conditional
                variance = node.conditional * (1 - node.conditional)
                evidence[kind] = _EVIDENCE_KEPT * evidence[kind] + variance
                prior = _PRIOR_EVIDENCE / (1 + (biases[kind] / _PRIOR_WIDTH) ** 2)
                biases[kind] += error / max(1.0, prior + evidence[kind])
                step = _SHARED_RATE * error
                weights[kind] = [
                    w + step * x for w, x in zip(weights[kind], node.features, strict=True)
                ]
            if right is None:
                return
            parent = right

    def _weights_for(self, tree: Tree) -> list[list[float]]:
        return self._weights[tree.subject.request.sampling.temperature > 0]


def _spread_chances(parent: Node) -> None:
    for node in parent.children.values():
        node.chance = parent.chance * node.conditional
        if node.children:
            _spread_chances(node)
