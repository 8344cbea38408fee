"""Drafts the tokens that a grammar leaves no choice about."""

from collections.abc import Sequence

from fastdeploy_mtp.speculative.acceptance import AcceptanceModel
from fastdeploy_mtp.speculative.tree import Tree


def add_forced_tokens(trees: Sequence[Tree], min_chance: float, model: AcceptanceModel) -> None:
    for tree in trees:
        if not (grammar := tree.sequence.grammar):
            continue
        nodes = (tree.root, *tree.nodes)
        parents = [node for node in nodes if not node.is_forced and node.chance >= min_chance]
        forced = grammar.forced_after([node.path for node in parents])
        for parent, tokens in zip(parents, forced, strict=False):
            for token in tokens[: tree.max_nodes]:
                node = tree.child(parent, token)
                node.is_forced = True
                model.rate(tree, parent)
                parent = node
