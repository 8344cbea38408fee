"""Gated DeltaNet's convolution and recurrence, over chunks, snapshots and trees of drafts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT, Backend, StateRows, StateShape
from fastdeploy_mtp.conformance.support import (
    Check,
    expect_close,
    expect_equal,
    floats,
    ints,
    sigmoid,
)
from fastdeploy_mtp.ipc.messages import NO_STATE

_SHAPES = StateShape(2, 4, 10, 37, 4), StateShape(1, 1, 128, 128, 2)


class Part(NamedTuple):
    """One sequence's rows in a pass."""

    tokens: Sequence[int]  # rows of the layer's random inputs
    source: int
    state: int
    parents: Sequence[int] = ()  # of the last rows, which are drafts


class Layer:
    def __init__(self, backend: Backend, shape: StateShape) -> None:
        self._backend, self._shape, rng = backend, shape, np.random.default_rng(0)
        self._x = rng.normal(0, 0.3, (24, shape.channels))
        # Some steps forget everything, and some nothing.
        self._gates = rng.normal(0, 1, (24, 2 * shape.value_heads)) ** 5
        self._taps = rng.normal(0, 0.5, (shape.conv_taps, shape.channels))
        self._rates = rng.uniform(0.05, 2, (2, shape.value_heads))
        self._cache = backend.state_cache(shape, 4)

    def run(self, *parts: Part) -> np.ndarray:
        backend, shape = self._backend, self._shape
        tokens: list[int] = []
        parents: list[int] = []
        for part in parts:
            parents += [NO_PARENT] * (len(part.tokens) - len(part.parents))
            parents += [len(tokens) + parent for parent in part.parents]
            tokens += part.tokens
        states = np.repeat([part[1:3] for part in parts], [len(part.tokens) for part in parts], 0)
        rows = StateRows(*(ints(backend, each) for each in ([len(tokens)], parents, *states.T)))
        x, gates, taps, rates = (
            floats(backend, each)
            for each in (self._x[tokens], self._gates[tokens], self._taps, self._rates)
        )
        qkv = backend.buffer((len(tokens), shape.channels), "float32")
        out = backend.buffer((len(tokens), shape.value_heads * shape.value_dim), "float32")
        backend.causal_conv(rows, x, taps, self._cache, qkv)
        backend.gated_delta_rule(rows, qkv, gates, rates, self._cache, out)
        return out.read(len(tokens))

    def expected(self, tokens: Sequence[int]) -> np.ndarray:
        """What the last of a whole sequence gives."""
        shape, heads = self._shape, self._shape.value_heads
        x = np.vstack([np.zeros((shape.conv_taps - 1, shape.channels)), self._x[list(tokens)]])
        state, size = (
            np.zeros((heads, shape.key_dim, shape.value_dim)),
            shape.key_heads * shape.key_dim,
        )
        for row, token in enumerate(tokens):
            summed = (x[row : row + shape.conv_taps] * self._taps).sum(0)
            q, k, v = np.split(summed * sigmoid(summed), [size, 2 * size])
            q, k = (
                each.reshape(-1, 1, shape.key_dim).repeat(heads // shape.key_heads, 0)
                for each in (q, k)
            )
            b, a = np.split(self._gates[token], 2)
            state *= np.exp(-self._rates[0] * np.logaddexp(0, a + self._rates[1]))[:, None, None]
            delta = sigmoid(b)[:, None, None] * (v.reshape(heads, 1, -1) - k @ state)
            state += k.transpose(0, 2, 1) @ delta
        return (q @ state).ravel()


def recurrence(backend: Backend, against_chains: bool) -> None:
    """Two sequences go on from one snapshot. One of them has a tree, and then accepts a path."""
    paths = [
        [],
        [8],
        [9],
        [8, 10],
        [9, 11],
        [8, 12],
        [9, 11, 13],
        [9, 11, 13, 14],
        [9, 11, 13, 14, 15],
    ]
    tree = Part(range(7, 16), 0, 2, [0, 0, 1, 2, 1, 4, 6, 7])
    for shape in _SHAPES:
        layer = Layer(backend, shape)
        layer.run(
            Part([20, 21, 22], NO_STATE, 0), Part([23], NO_STATE, 1)
        )  # They leave stale states.
        outputs = [
            *layer.run(Part([0], NO_STATE, 0)),
            *layer.run(Part(range(1, 7), 0, 0)),
            *layer.run(Part([16, 17], 0, 1), tree),
            *layer.run(Part([9, 11, 18], 2, 2), Part([19], 1, 1)),
        ]
        stem = list(range(7))
        sequences = [
            *(stem[:length] for length in range(1, 8)),
            *([*stem, *rest] for rest in ([16], [16, 17])),
            *([*stem, 7, *path] for path in [*paths, [9], [9, 11], [9, 11, 18]]),
            [*stem, 16, 17, 19],
        ]
        for output, tokens in zip(outputs, sequences, strict=True):
            if against_chains:
                expect_equal(output, layer.run(Part(tokens, NO_STATE, 3))[-1])
            else:
                expect_close(output, layer.expected(tokens), rtol=1e-4, atol=1e-6)


CHECKS = [
    Check("recurrence: chunks, snapshots and trees", recurrence, (False,)),
    Check("exact: recurrence in chunks and trees", recurrence, (True,), is_exactness=True),
]
