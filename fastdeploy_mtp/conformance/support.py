"""What the checks share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastdeploy_mtp.backend import Activation, Backend, Buffer, filled_buffer
from fastdeploy_mtp.models.rows import Limits

LIMITS = Limits(tokens=320, sampled_tokens=8, sequences=2, context=320, block_size=16)

KINDS = {16: "bf16", 8: "wint8", 4: "wint4"}


def integer_error(bits: int, gated: bool) -> float | None:
    """A bound on the relative error. Gating multiplies two results that are each off."""
    return {8: 0.02, 4: 0.1 * (1 + gated)}.get(bits)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def activated(activation: Activation, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    if activation is Activation.GELU_TANH:
        return gate * sigmoid(2 * (2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)) * up
    if activation is Activation.SWIGLU_OAI:
        gate = gate.clip(max=7)
        return gate * sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1)
    return sigmoid(gate) * up * (gate if activation is Activation.SILU else 1)


class Check(NamedTuple):
    name: str
    function: Callable[..., None]  # takes a back end and the arguments, and raises if it fails
    arguments: tuple[Any, ...] = ()
    kv_type: str | None = None
    is_exactness: bool = False

    def run(self, backend: Backend) -> None:
        backend.reset_clipping()
        self.function(backend, *self.arguments)


def ints(backend: Backend, values: Any) -> Buffer:
    return filled_buffer(backend, np.array(values, np.int32))


def floats(backend: Backend, values: Any) -> Buffer:
    return filled_buffer(backend, np.array(values, np.float32))


def expect_equal(actual: Any, expected: Any) -> None:
    np.testing.assert_equal(np.shape(actual), np.shape(expected))
    np.testing.assert_array_equal(actual, expected)


def expect_close(actual: Any, expected: Any, rtol: float = 1e-7, atol: float = 0) -> None:
    np.testing.assert_allclose(actual, expected, rtol, atol, equal_nan=False)


def expect_error_below(actual: np.ndarray, expected: np.ndarray, bound: float) -> None:
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error < bound:
        raise AssertionError(f"the relative error is {error:.2g}, and must be below {bound}")
