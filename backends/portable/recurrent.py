"""Gated DeltaNet. All sequences of a pass take their first token together, then their second."""

import numpy as np
import paddle
from paddle.nn import functional

from fastdeploy_mtp.backend import NO_PARENT, StateShape


class States:
    """One more state than is asked for stays zero, and is what NO_STATE names."""

    def __init__(self, shape: StateShape, num_states: int) -> None:
        self.shape, self.size = shape, num_states + 1
        self.inputs = paddle.zeros([self.size, (shape.conv_taps - 1) * shape.channels])
        self.matrices = paddle.zeros(
            [self.size, shape.value_heads * shape.key_dim * shape.value_dim]
        )


class Runs:
    """The sequences of a pass."""

    def __init__(self, parents: np.ndarray, sources: np.ndarray, states: np.ndarray) -> None:
        rows, is_real = np.arange(len(parents)), parents == NO_PARENT
        self.firsts = np.flatnonzero(np.diff(states, prepend=-1))
        self.last_real = np.maximum.reduceat(rows * is_real, self.firsts)
        self.sources, self.states = sources[self.firsts], states[self.firsts]
        self.previous = np.where(is_real, rows - 1, parents)  # meaningless for a first row


def _gather(x: paddle.Tensor, indices: np.ndarray) -> paddle.Tensor:
    return x.gather(paddle.to_tensor(indices.ravel()))


def causal_conv(
    runs: Runs, x: paddle.Tensor, weights: paddle.Tensor, cache: States
) -> paddle.Tensor:
    (size, channels), kept = x.shape, cache.shape.conv_taps - 1
    stored = _gather(cache.inputs, runs.sources % cache.size).reshape([-1, channels])
    table = paddle.concat([x, stored])
    previous = np.concatenate([runs.previous, np.arange(size, len(table)) - 1])
    previous[runs.firsts] = size + kept * np.arange(1, len(runs.firsts) + 1) - 1
    taps = [np.arange(size)]
    for _ in range(kept):
        taps.insert(0, previous[taps[0]])
    rows = np.stack(taps, 1)
    last = _gather(table, rows[runs.last_real, 1:]).reshape([len(runs.states), -1])
    cache.inputs[paddle.to_tensor(runs.states)] = last
    return functional.silu((_gather(table, rows).reshape([size, -1, channels]) * weights).sum(1))


def gated_delta_rule(
    runs: Runs, qkv: paddle.Tensor, gates: paddle.Tensor, rates: paddle.Tensor, cache: States
) -> paddle.Tensor:
    shape, size = cache.shape, len(qkv)
    heads, key_size = shape.value_heads, shape.key_heads * shape.key_dim
    queries, keys, values = qkv.split([key_size, key_size, -1], 1)
    key_head = paddle.to_tensor(np.arange(heads) // (heads // shape.key_heads))
    queries, keys = (
        each.reshape([size, -1, 1, shape.key_dim]).gather(key_head, axis=1)
        for each in (queries, keys)
    )
    b, a = gates.split(2, 1)
    a += rates[1]
    softplus = functional.relu(a) + (1 + (-a.abs()).exp()).log()  # XPU has no op for it.
    decays, betas = (
        each.reshape([size, heads, 1, 1]) for each in ((-rates[0] * softplus).exp(), b)
    )
    inputs = queries, keys, values.reshape([size, heads, 1, -1]), decays, functional.sigmoid(betas)

    is_later = np.ones(size, bool)
    is_later[runs.firsts] = False
    level, order, outputs = runs.firsts, [], []
    state = _gather(cache.matrices, runs.sources % cache.size)
    state = state.reshape([-1, heads, shape.key_dim, shape.value_dim])
    while True:
        rows = paddle.to_tensor(level)
        query, key, value, decay, beta = (each.gather(rows) for each in inputs)
        state = state * decay
        state += paddle.matmul(key, (value - paddle.matmul(key, state)) * beta, transpose_x=True)
        outputs.append(paddle.matmul(query, state))
        order.append(level)
        if (ends := np.isin(runs.last_real, level)).any():
            final = _gather(state, np.searchsorted(level, runs.last_real[ends]))
            cache.matrices[paddle.to_tensor(runs.states[ends])] = final.flatten(1)
        following = np.flatnonzero(is_later & np.isin(runs.previous, level))
        if not len(following):
            return _gather(paddle.concat(outputs).flatten(1), np.argsort(np.concatenate(order)))
        state, level = _gather(state, np.searchsorted(level, runs.previous[following])), following
