"""Gated DeltaNet. All sequences of a pass take their first token together, then their second."""

from typing import NamedTuple

import numpy as np
import paddle
from paddle.nn import functional

from fastdeploy_mtp.backend import NO_PARENT, StateShape

from .cache import PutRows
from .uploads import upload


class States:
    """One more state than is asked for stays zero, and is what NO_STATE names."""

    def __init__(self, shape: StateShape, num_states: int, put_rows: PutRows) -> None:
        self.shape, self.size, self.put_rows = shape, num_states + 1, put_rows
        self.inputs = paddle.zeros([self.size, (shape.conv_taps - 1) * shape.channels])
        self.matrices = paddle.zeros(
            [self.size, shape.value_heads * shape.key_dim * shape.value_dim]
        )
        heads = np.arange(shape.value_heads)
        self.key_heads = paddle.to_tensor(heads // (shape.value_heads // shape.key_heads))


class _Level(NamedTuple):
    """The rows that are equally far into their sequences."""

    rows: paddle.Tensor
    previous: paddle.Tensor  # each row's place in the level before, or for the first its source
    # The places of the rows that are their sequence's last real one, and the states that they fill
    ends: tuple[paddle.Tensor, paddle.Tensor] | None


class Plan:
    """Made once for all layers of a pass."""

    def __init__(
        self, parents: np.ndarray, sources: np.ndarray, states: np.ndarray, cache: States
    ) -> None:
        size, kept = len(parents), cache.shape.conv_taps - 1
        rows, is_real = np.arange(size), parents == NO_PARENT
        firsts = np.flatnonzero(np.diff(states, prepend=-1))
        last_real = np.maximum.reduceat(rows * is_real, firsts)
        sources, states = sources[firsts] % cache.size, states[firsts]

        # The convolution reads a table of the pass's rows, and then of each sequence's stored ones.
        previous = np.concatenate([rows - 1, size + np.arange(kept * len(firsts)) - 1])
        previous[:size][~is_real] = parents[~is_real]
        previous[firsts] = size + kept * np.arange(1, len(firsts) + 1) - 1
        columns = [rows]
        for _ in range(kept):
            columns.insert(0, previous[columns[0]])
        taps = np.stack(columns, 1)

        levels, level, before = [], firsts, sources
        while len(level):
            ends = np.isin(last_real, level)
            levels.append([level, before, np.searchsorted(level, last_real[ends]), states[ends]])
            following = np.flatnonzero(np.isin(previous[:size], level))
            level, before = following, np.searchsorted(level, previous[following])
        order = np.argsort(np.concatenate([each[0] for each in levels]))

        common = [sources, states, taps.ravel(), taps[last_real, 1:].ravel(), order]
        tensors = iter(upload(common + [part for each in levels for part in each if len(part)]))
        self.sources, self.states, self.taps, self.last_taps, self.order = (
            next(tensors) for _ in common
        )
        self.levels = [
            _Level(
                next(tensors), next(tensors), (next(tensors), next(tensors)) if len(ends) else None
            )
            for _, _, ends, _ in levels
        ]


def causal_conv(
    plan: Plan, x: paddle.Tensor, weights: paddle.Tensor, cache: States
) -> paddle.Tensor:
    size, channels = x.shape
    table = paddle.concat([x, cache.inputs.gather(plan.sources).reshape([-1, channels])])
    last = table.gather(plan.last_taps).reshape([len(plan.states), -1])
    cache.put_rows(cache.inputs, plan.states, last)
    return functional.silu((table.gather(plan.taps).reshape([size, -1, channels]) * weights).sum(1))


def gated_delta_rule(
    plan: Plan, qkv: paddle.Tensor, gates: paddle.Tensor, rates: paddle.Tensor, cache: States
) -> paddle.Tensor:
    shape, size = cache.shape, len(qkv)
    heads, key_size = shape.value_heads, shape.key_heads * shape.key_dim
    queries, keys, values = qkv.split([key_size, key_size, -1], 1)
    queries, keys = (
        each.reshape([size, -1, 1, shape.key_dim]).gather(cache.key_heads, axis=1)
        for each in (queries, keys)
    )
    b, a = gates.split(2, 1)
    a += rates[1]
    softplus = functional.relu(a) + (1 + (-a.abs()).exp()).log()  # XPU has no op for it.
    decays, betas = (
        each.reshape([size, heads, 1, 1]) for each in ((-rates[0] * softplus).exp(), b)
    )
    inputs = queries, keys, values.reshape([size, heads, 1, -1]), decays, functional.sigmoid(betas)

    state, outputs = cache.matrices, []
    for level in plan.levels:
        query, key, value, decay, beta = (each.gather(level.rows) for each in inputs)
        state = state.gather(level.previous).reshape([-1, heads, shape.key_dim, shape.value_dim])
        state = state * decay
        state += paddle.matmul(key, (value - paddle.matmul(key, state)) * beta, transpose_x=True)
        outputs.append(paddle.matmul(query, state))
        if level.ends:
            cache.put_rows(cache.matrices, level.ends[1], state.gather(level.ends[0]).flatten(1))
    return paddle.concat(outputs).flatten(1).gather(plan.order)
