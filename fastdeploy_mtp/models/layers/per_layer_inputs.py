"""Gemma 4's per-layer inputs: a short embedding of the token for each layer, which it gates in."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from fastdeploy_mtp.backend import Activation, Buffer, Norm, Rows, filled_buffer
from fastdeploy_mtp.models.layers.block_output import BlockOutput
from fastdeploy_mtp.models.layers.norm import RMSNormSpec
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace


def embedding_scale(size: int) -> float:
    """Gemma was trained with the root rounded to bf16."""
    return float(ml_dtypes.bfloat16(size**0.5))


def per_layer_inputs(space: Workspace, width: int) -> Buffer:
    """Those of all layers, side by side."""
    return space.shared("per-layer inputs", width)


class PerLayerEmbedding:
    """Adds a table's row to a projection of the token's ordinary embedding, over sqrt(2)."""

    def __init__(
        self,
        load: WeightLoader,
        space: Workspace,
        norm: RMSNormSpec,
        vocab_size: int,
        layers: int,
        size: int,
    ) -> None:
        backend, hidden, width = load.backend, load.hidden_size, layers * size
        self._backend, self._embeddings = backend, space.residual
        table = [Projection("model.embed_tokens_per_layer", vocab_size)]
        self._table = load.matrix(table, width, is_sensitive=True)
        projection = [Projection("model.per_layer_model_projection", width)]
        self._projection = load.matrix(projection, hidden, is_sensitive=True)
        gain = norm.gain(load, "model.per_layer_projection_norm", size) * 0.5**0.5
        # The projection is divided by sqrt(hidden) before the norm, which only its epsilon feels.
        self._norm = Norm(filled_buffer(backend, np.tile(gain, (layers, 1))), norm.epsilon * hidden)
        self._weight = space.column(embedding_scale(size) * 0.5**0.5)
        self._inputs, [self._rows] = per_layer_inputs(space, width), space.borrow(width)

    def forward(self, rows: Rows) -> None:
        backend, count = self._backend, rows.count
        backend.linear(count, self._embeddings, self._projection, self._inputs)
        backend.norm_heads(count, self._inputs, self._norm)
        backend.embed(count, self._table, rows.token_ids, self._rows)
        backend.add_weighted(count, self._rows, self._weight, self._inputs)


@dataclass(frozen=True)
class PerLayerInputSpec:
    size: int
    index: int
    num_layers: int


class PerLayerInput:
    """It is small, so every tensor-parallel rank holds all of it."""

    def __init__(
        self,
        spec: PerLayerInputSpec,
        load: WeightLoader,
        prefix: str,
        space: Workspace,
        out: BlockOutput,
    ) -> None:
        hidden = load.hidden_size
        self._backend, self._x, self._out = load.backend, space.residual, out
        gate = [Projection(f"{prefix}.per_layer_input_gate", spec.size)]
        self._to_gates = load.matrix(gate, hidden, is_sensitive=True)
        projection = [Projection(f"{prefix}.per_layer_projection", hidden)]
        self._projection = load.matrix(projection, spec.size, is_sensitive=True)
        self._inputs = per_layer_inputs(space, spec.num_layers * spec.size)
        self._first_column = spec.index * spec.size
        self._gates, self._gated, self._result = space.borrow(spec.size, spec.size, hidden)

    def forward(self, count: Buffer) -> None:
        backend, gates, gated = self._backend, self._gates, self._gated
        backend.linear(count, self._x, self._to_gates, gates)
        backend.gate(count, gates, Activation.GELU_TANH, self._inputs, gated, self._first_column)
        backend.linear(count, gated, self._projection, self._result)
        self._out.add_whole(count, self._result)
