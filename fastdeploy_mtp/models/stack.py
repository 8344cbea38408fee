"""A range of the target's layers: all of them, or one pipeline stage's."""

from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.backend import Buffer, Norm, Rows, filled_buffer
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.layers.kv_cache import PagedCache
from fastdeploy_mtp.models.layers.names import layer_prefix
from fastdeploy_mtp.models.layers.per_layer_inputs import per_layer_inputs
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace
from fastdeploy_mtp.models.rows import Limits


class LayerStack:
    def __init__(
        self,
        load: WeightLoader,
        config: ModelConfig,
        limits: Limits,
        indices: range,
        aux_layers: Sequence[int] = (),
        other_caches: Sequence[PagedCache] = (),
        normalizes_aux: bool = True,
    ) -> None:
        self.indices, self.is_last = indices, indices.stop == config.num_hidden_layers
        self._backend = backend = load.backend
        self.space = space = Workspace(load, limits, other_caches)
        self._layers = [config.layers[i].build(load, layer_prefix(i), space) for i in indices]
        self.residual, self.caches = space.residual, space.caches
        self.recurrent_layers = space.recurrent_layers
        width = config.per_layer_input_size * config.num_hidden_layers
        self.per_layer_inputs = per_layer_inputs(space, width) if width else None
        self.passes_inputs_on = bool(width) and not self.is_last
        # Deepstack features are per-layer inputs too. Each layer's weights pick out its own.
        self._deepstack: dict[int, Buffer] = {}
        if indices.start < (depth := limits.images.deepstack_layers if limits.images else 0):
            self.per_layer_inputs = per_layer_inputs(space, depth * config.hidden_size)
            self.passes_inputs_on = indices.stop < depth and not self.is_last
            for index, weights in enumerate(np.eye(depth, dtype=np.float32)):
                self._deepstack[index] = filled_buffer(
                    backend, np.tile(weights, (limits.tokens, 1))
                )

        shape = limits.tokens, config.hidden_size
        self.aux_hidden_states = {index: backend.buffer(shape, "float32") for index in aux_layers}
        """The outputs of the layers that a drafter reads, by layer."""
        self._every_row = None if normalizes_aux else space.every_row()
        unit_gain = filled_buffer(backend, np.ones(config.hidden_size, np.float32))
        self._aux_norm = Norm(unit_gain, config.final_norm.epsilon)

    def read_aux_hidden_states(self, count: int) -> dict[int, np.ndarray]:
        """Those of this stack's own layers, valid until forward() next runs."""
        pairs = self.aux_hidden_states.items()
        return {index: states.read(count) for index, states in pairs if index in self.indices}

    def forward(self, rows: Rows) -> None:
        """Takes `residual` through the layers."""
        for index, layer in zip(self.indices, self._layers, strict=True):
            layer.forward(rows)
            if index in self._deepstack and (features := self.per_layer_inputs) is not None:
                self._backend.add_weighted(
                    rows.count, features, self._deepstack[index], self.residual
                )
            if (out := self.aux_hidden_states.get(index)) is None:
                continue
            if self._every_row is None:
                self._backend.rms_norm(rows.count, self.residual, self._aux_norm, out)
            else:
                self._backend.gather_rows(rows.count, self.residual, self._every_row, out)
