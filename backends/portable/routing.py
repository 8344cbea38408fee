"""Chooses each row's experts, on the device."""

import numpy as np
import paddle
from paddle.nn import functional

from fastdeploy_mtp.backend import Routing


def _best(ranks: paddle.Tensor, count: int) -> paddle.Tensor:
    return paddle.argsort(-ranks, axis=1, stable=True)[:, :count]


def route(
    logits: paddle.Tensor, bias: paddle.Tensor, routing: Routing, per_row: int
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Returns the experts and their weights."""
    scores = functional.sigmoid(logits) if routing.sigmoid else functional.softmax(logits)
    ranks = scores + bias
    if routing.chosen_groups < routing.groups:
        ranks = ranks.reshape([len(logits), routing.groups, -1])
        best = _best(ranks.topk(min(2, ranks.shape[2]))[0].sum(-1), routing.chosen_groups)
        competes = (best.unsqueeze(1) == paddle.arange(routing.groups).unsqueeze(1)).any(2)
        zeros = paddle.zeros(competes.shape)
        barred = paddle.where(competes, zeros, paddle.full_like(zeros, -np.inf))
        ranks = (ranks + barred.unsqueeze(2)).flatten(1)
    chosen = _best(ranks, per_row)
    weights = scores.take_along_axis(chosen, 1)
    if routing.normalize:
        weights /= weights.sum(1, keepdim=True).clip(min=1e-20)
    return chosen.astype("int32"), weights * routing.scale
