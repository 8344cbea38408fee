"""Device memory: buffers for activations, packed weights and KV caches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

import numpy as np

from fastdeploy_mtp.backend.blocks import BlockQuantized
from fastdeploy_mtp.config import FP8, INT8
from fastdeploy_mtp.ipc.messages import Clipping

KV_BOUNDS = {INT8: 127, FP8: 448}

# A back end owns these layouts; everyone else only hands them back to it.
Matrix = Any
MatrixStack = Any
KVCache = Any
Weight = np.ndarray | BlockQuantized  # [outputs, inputs]


class Activation(Enum):
    """What a gate and the value that it gates give."""

    SILU = 0  # gate * sigmoid(gate) * up
    GELU_TANH = 1  # gelu(gate) * up, in the tanh approximation
    SWIGLU_OAI = 2  # gate * sigmoid(1.702 * gate) * (up + 1), with gate <= 7 and |up| <= 7
    SIGMOID = 3  # sigmoid(gate) * up


class Buffer(Protocol):
    """Device memory that the host can fill and read."""

    def write(self, values: Sequence[Any] | np.ndarray) -> None:
        """Fills the leading rows."""

    def write_row(self, row: int, values: Sequence[int] | np.ndarray) -> None:
        """Fills the start of one row."""

    def read(self, rows: int) -> np.ndarray:
        """The leading rows, valid until the buffer next changes."""


@dataclass(frozen=True)
class Latent:
    """A slot holds one vector: every head's key, whose last `rank` channels are their value."""

    rank: int
    score_scale: float


@dataclass(frozen=True)
class CacheShape:
    kv_heads: int
    head_dim: int
    block_size: int
    latent: Latent | None = None
    custom_score_scale: float | None = None

    @property
    def slot(self) -> tuple[int, int, int]:
        """[K and V, kv heads, head_dim]. A latent cache has only K."""
        return 1 if self.latent else 2, self.kv_heads, self.head_dim

    @property
    def value_dim(self) -> int:
        return self.latent.rank if self.latent else self.head_dim

    @property
    def score_scale(self) -> float:
        """What attention multiplies Q times K by, before the softmax."""
        if self.latent:
            return self.latent.score_scale
        return self.custom_score_scale or self.head_dim**-0.5


@dataclass(frozen=True)
class KvScales:
    """One layer's cache stores x as the code nearest to x / step + zero point, within its bound."""

    quant_type: str
    steps: np.ndarray  # float32, in the shape of a slot
    zero_points: np.ndarray  # likewise, and not only whole numbers


class Memory(Protocol):
    buffer_bytes: int
    """What buffer() has allocated so far."""
    float_bytes: int
    """What an unquantised weight takes."""

    @property
    def weight_bytes(self) -> int:
        """What the matrices have allocated so far."""

    def available_memory(self) -> int: ...

    def buffer(self, shape: Sequence[int], dtype: str) -> Buffer:
        """A buffer of zeros."""

    def matrix(
        self,
        weight: Weight,
        *,
        bits: int,
        gated: Activation | None = None,
        bias: np.ndarray | None = None,
    ) -> Matrix:
        """Packs weights in 16, 8 or 4 bits, or keeps the codes of blocks. Gate rows come first."""

    def matrix_stack(
        self,
        weights: Iterable[Weight],
        size: int,
        *,
        bits: int,
        gated: Activation | None = None,
        biases: np.ndarray | None = None,
    ) -> MatrixStack:
        """Packs `size` matrices of one shape, holding one unpacked at a time."""

    def kv_block_bytes(self, shape: CacheShape, quant_type: str | None = None) -> int:
        """Raises InputError for a type that the device lacks."""

    def kv_cache(
        self, shape: CacheShape, num_blocks: int, scales: KvScales | None = None
    ) -> KVCache:
        """One layer's cache, 8-bit if it has scales. Unwritten slots may hold anything."""

    def read_kv(self, cache: KVCache, slots: np.ndarray) -> np.ndarray:
        """What attention sees in the slots: float32 [slots, *shape.slot]."""

    def clipping(self) -> Clipping:
        """Counts what has been written to 8-bit caches."""

    def reset_clipping(self) -> None: ...


def filled_buffer(backend: Memory, values: np.ndarray) -> Buffer:
    buffer = backend.buffer(values.shape, values.dtype.name)
    buffer.write(values)
    return buffer
