"""The parts that image encoders are built from.

Patches go through a layer a piece at a time, so that activations need no more room than a step's.
Every patch sees every other, so all pieces first write their K and V, and then all attend. One
small paged cache serves each layer in turn.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import Buffer, CacheShape, Matrix, Norm, filled_buffer
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace
from fastdeploy_mtp.models.rope import NO_ROPE
from fastdeploy_mtp.models.rows import Limits, make_rows

_BLOCK_SIZE = 64
Normalize = Callable[[Buffer, Buffer], None]  # from a buffer, to a buffer


class Heads(NamedTuple):
    queries: int
    keys: int
    dim: int
    rope_theta: float | None = None  # of a RoPE over rows and columns
    score_scale: float | None = None

    @classmethod
    def of(cls, width: int, count: int, rope_theta: float | None = None) -> "Heads":
        if width % count:
            raise ValueError("the encoder's hidden_size must be a multiple of its number of heads")
        return cls(count, count, width // count, rope_theta)


class Patches(Workspace):
    """The states of all of a tile's patches. `residual` holds the piece that is being worked on."""

    def __init__(self, load: WeightLoader, piece_size: int, most: int, heads: Heads | None) -> None:
        super().__init__(load, Limits(piece_size, 0, 1, most, _BLOCK_SIZE))
        backend = self.backend = load.backend
        self.rows, self.heads = make_rows(backend, self.limits), heads
        self.count = self.rows.count
        self._all = backend.buffer((most, load.hidden_size), "float32")
        if heads:
            blocks = -(-most // _BLOCK_SIZE)
            shape = CacheShape(heads.keys, heads.dim, _BLOCK_SIZE, None, heads.score_scale)
            self.cache = backend.kv_cache(shape, blocks)
            self.rows.block_tables.write_row(0, np.arange(blocks))
            self.rotations = backend.buffer((most, heads.dim if heads.rope_theta else 2), "float32")

    def begin(self, places: np.ndarray) -> None:
        """Takes each patch's two coordinates, which each turn half of RoPE's frequencies."""
        self.rows.key_ranges.write([0, len(places)] * self.limits.tokens)
        if self.heads and (theta := self.heads.rope_theta):
            half = self.heads.dim // 2
            angles = places[:, :, None] * theta ** -(np.arange(0, half, 2) / half)
            angles = angles.reshape(len(places), half)
            self.rotations.write(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32))
        elif self.heads:
            self.rotations.write(NO_ROPE.table(len(places)))

    def select(self, piece: range) -> None:
        self.count.write([len(piece)])
        self.rows.positions.write(piece)
        self.rows.slots.write(piece)

    def fetch(self, piece: range) -> None:
        self.select(piece)
        self.backend.gather_rows(self.count, self._all, self.rows.positions, self.residual)

    def store(self) -> None:
        self.backend.scatter_rows(self.count, self.residual, self.rows.positions, self._all)

    def read(self, buffer: Buffer) -> np.ndarray:
        return buffer.read(int(self.count.read(1)[0])).copy()


def layer_norm(
    load: WeightLoader, count: Buffer, name: str, epsilon: float, size: int | None = None
) -> Normalize:
    backend, size = load.backend, size or load.hidden_size
    norm = Norm(filled_buffer(backend, load.gain(name, size)), epsilon)
    bias = filled_buffer(backend, load.floats(f"{name}.bias", size))
    return lambda x, out: backend.layer_norm(count, x, norm, bias, out)


def rms_norm(load: WeightLoader, count: Buffer, name: str, epsilon: float) -> Normalize:
    norm = Norm(filled_buffer(load.backend, load.gain(name, load.hidden_size)), epsilon)
    return lambda x, out: load.backend.rms_norm(count, x, norm, out)


class Clipping(NamedTuple):
    """Gemma 4 was trained with each product's inputs and outputs kept within bounds."""

    input_bounds: Buffer
    output_bounds: Buffer
    inputs: Buffer  # room for the clipped ones


@dataclass(frozen=True)
class Linear:
    space: Patches
    matrix: Matrix
    first_column: int = 0
    clipping: Clipping | None = None

    @classmethod
    def with_bias(
        cls,
        load: WeightLoader,
        space: Patches,
        part: Projection,
        inputs: int,
        first_column: int = 0,
    ) -> "Linear":
        return cls(space, load.matrix([part], inputs, bias=True, is_sensitive=True), first_column)

    def __call__(self, x: Buffer, out: Buffer, accumulate: bool = False) -> None:
        backend, count, first = self.space.backend, self.space.count, self.first_column
        if clipping := self.clipping:
            backend.clamp(count, x, clipping.input_bounds, x := clipping.inputs)
        backend.linear(count, x, self.matrix, out, accumulate=accumulate, first_column=first)
        if clipping:
            backend.clamp(count, out, clipping.output_bounds, out)


class Attention(NamedTuple):
    norm: Normalize
    to_queries: Linear
    to_keys: Linear
    to_values: Linear  # It writes after the keys.
    output: Linear
    query_norm: Norm | None = None
    key_value_norm: Norm | None = None


class EncoderLayer:
    """Attention and an MLP with one hidden layer, each with a norm before it."""

    def __init__(
        self,
        space: Patches,
        attention: Attention,
        norm: Normalize,
        up: Linear,
        down: Linear,
        size: int,
    ) -> None:
        heads = space.heads
        assert heads
        self.space, self._attention, self._head_dim = space, attention, heads.dim
        self.norm, self.up, self.down = norm, up, down
        width, queries = space.hidden_size, heads.queries * heads.dim
        self.normed, self._queries, self._attended, self._kv, self.inner = space.borrow(
            width, queries, queries, 2 * heads.keys * heads.dim, size
        )

    def update_cache(self) -> None:
        space, attention = self.space, self._attention
        attention.norm(space.residual, self.normed)
        attention.to_keys(self.normed, self._kv)
        attention.to_values(self.normed, self._kv)
        if attention.key_value_norm:
            space.backend.norm_heads(space.count, self._kv, attention.key_value_norm)
        space.backend.rope_and_cache(space.rows, self._kv, space.rotations, space.cache)

    def attend(self) -> None:
        space, attention, backend = self.space, self._attention, self.space.backend
        attention.norm(space.residual, self.normed)
        attention.to_queries(self.normed, self._queries)
        if attention.query_norm:
            backend.norm_heads(space.count, self._queries, attention.query_norm)
        backend.rotate(space.rows, self._queries, space.rotations, self._head_dim)
        backend.attention(space.rows, self._queries, space.cache, self._attended)
        self.add_attention(attention.output, self._attended)

    def add_attention(self, output: Linear, attended: Buffer) -> None:
        output(attended, self.space.residual, accumulate=True)

    def feed_forward(self) -> None:
        space = self.space
        self.norm(space.residual, self.normed)
        self.up(self.normed, self.inner)
        space.backend.gelu(space.count, self.inner, approximate=True)
        self.down(self.inner, space.residual, accumulate=True)
