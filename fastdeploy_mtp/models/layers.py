"""The decoder layer that targets and MTP heads are built from."""

from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.backend import (
    Backend,
    Buffer,
    CacheShape,
    KVCache,
    Matrix,
    Norm,
    Rows,
    filled_buffer,
)
from fastdeploy_mtp.models.checkpoint import Checkpoint
from fastdeploy_mtp.models.config import LayerShape
from fastdeploy_mtp.models.rows import Limits


@dataclass(frozen=True)
class WeightLoader:
    backend: Backend
    checkpoint: Checkpoint
    shape: LayerShape
    int8: bool

    def norm(self, name: str) -> Norm:
        gain = self.checkpoint.tensor(f"{name}.weight", self.shape.hidden_size).astype(np.float32)
        return Norm(filled_buffer(self.backend, gain), self.shape.rms_norm_eps)

    def matrix(
        self, outputs_by_name: dict[str, int], inputs: int, bias: bool = False, gated: bool = False
    ) -> Matrix:
        """Stacks the named projections into one matrix."""
        parts = outputs_by_name.items()
        weights = [self.checkpoint.weight(f"{name}.weight", size, inputs) for name, size in parts]
        biases = [self.checkpoint.tensor(f"{name}.bias", size) for name, size in parts if bias]
        return self.backend.matrix(
            _stack(weights), int8=self.int8, gated=gated, bias=_stack(biases) if bias else None
        )


def _stack(parts: list[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    same_dtype = len({part.dtype for part in parts}) == 1
    return np.concatenate(parts if same_dtype else [part.astype(np.float32) for part in parts])


class Activations:
    """The buffers that the layers of one stack pass their rows through."""

    def __init__(self, backend: Backend, shape: LayerShape, rows: int) -> None:
        self.residual = backend.buffer((rows, shape.hidden_size), "float32")
        self.qkv = backend.buffer((rows, shape.query_size + 2 * shape.kv_size), "float32")
        self.attended = backend.buffer((rows, shape.query_size), "float32")
        self.intermediate = backend.buffer((rows, shape.intermediate_size), "float32")


def cache_shape(shape: LayerShape, limits: Limits) -> CacheShape:
    return CacheShape(shape.num_key_value_heads, shape.head_dim, limits.block_size)


class DecoderLayer:
    def __init__(
        self,
        load: WeightLoader,
        checkpoint_prefix: str,
        activations: Activations,
        rope_table: Buffer,
        joined: Buffer | None = None,
    ) -> None:
        """`checkpoint_prefix` begins the names of all the layer's tensors, and names its KV scales.

        Given `joined`, attention reads that, twice as wide and already normalised.
        """
        shape = load.shape
        hidden = shape.hidden_size
        attention, mlp = f"{checkpoint_prefix}.self_attn", f"{checkpoint_prefix}.mlp"
        self._backend = load.backend
        self._activations = activations
        self._rope_table = rope_table
        self._attention_input = joined or activations.residual
        self._attention_norm = None if joined else load.norm(f"{checkpoint_prefix}.input_layernorm")
        qkv = {"q": shape.query_size, "k": shape.kv_size, "v": shape.kv_size}
        self._qkv = load.matrix(
            {f"{attention}.{part}_proj": size for part, size in qkv.items()},
            2 * hidden if joined else hidden,
            shape.qkv_bias,
        )
        self._output = load.matrix(
            {f"{attention}.o_proj": hidden}, shape.query_size, shape.output_bias
        )
        self._mlp_norm = load.norm(f"{checkpoint_prefix}.post_attention_layernorm")
        gate_up = {f"{mlp}.{part}_proj": shape.intermediate_size for part in ("gate", "up")}
        self._gate_up = load.matrix(gate_up, hidden, shape.mlp_bias, gated=True)
        self._down = load.matrix(
            {f"{mlp}.down_proj": hidden}, shape.intermediate_size, shape.mlp_bias
        )

    def store_kv(self, rows: Rows, cache: KVCache) -> None:
        """The first half of the layer: all that a row needs if only its K and V are wanted."""
        backend, x = self._backend, self._activations
        backend.linear(
            rows.count, self._attention_input, self._qkv, x.qkv, norm=self._attention_norm
        )
        backend.rope_and_cache(rows, x.qkv, self._rope_table, cache)

    def attend_and_feed_forward(self, rows: Rows, cache: KVCache) -> None:
        backend, x = self._backend, self._activations
        backend.attention(rows, x.qkv, cache, x.attended)
        backend.linear(rows.count, x.attended, self._output, x.residual, accumulate=True)
        backend.linear(rows.count, x.residual, self._gate_up, x.intermediate, norm=self._mlp_norm)
        backend.linear(rows.count, x.intermediate, self._down, x.residual, accumulate=True)
