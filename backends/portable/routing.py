"""Chooses experts on the host, where the grouped product needs to know them."""

import numpy as np

from fastdeploy_mtp.backend import Routing


def _best(ranks: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-ranks, axis=1, kind="stable")[:, :count]


def route(
    logits: np.ndarray, bias: np.ndarray, routing: Routing, per_row: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the experts and their weights."""
    if routing.sigmoid:
        scores = np.exp(-np.logaddexp(0, -logits))
    else:
        scores = np.exp(logits - logits.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
    ranks = (scores + bias).reshape(len(logits), routing.groups, -1)
    competes = np.zeros(ranks.shape[:2], bool)
    best_groups = _best(np.sort(ranks)[..., -2:].sum(-1), routing.chosen_groups)
    np.put_along_axis(competes, best_groups, True, 1)
    chosen = _best(np.where(competes[..., None], ranks, -np.inf).reshape(logits.shape), per_row)
    weights = np.take_along_axis(scores, chosen, 1)
    if routing.normalize:
        weights /= np.maximum(weights.sum(1, keepdims=True), 1e-20)
    return chosen, weights * routing.scale
