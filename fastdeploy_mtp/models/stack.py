"""A range of the target's layers: all of them, or one pipeline stage's."""

from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.backend import KVCache, Norm, Rows, filled_buffer
from fastdeploy_mtp.models.config import ModelConfig, layer_prefix
from fastdeploy_mtp.models.layers import DecoderLayer
from fastdeploy_mtp.models.layers.parts import WeightLoader, Workspace
from fastdeploy_mtp.models.rows import Limits


class Stack:
    def __init__(
        self,
        load: WeightLoader,
        config: ModelConfig,
        limits: Limits,
        indices: range,
        tapped_layers: Sequence[int],
    ) -> None:
        self.indices = indices
        self.cache_shape = load.shard.cache_shape(config.attention, limits.block_size)
        self._backend = backend = load.backend
        space = Workspace(load, limits)
        self.residual = space.residual
        self._layers = []
        for index in indices:
            experts = config.experts if config.experts and index in config.experts.layers else None
            self._layers.append(DecoderLayer(load, layer_prefix(index), space, experts))

        hidden_size = config.layer.hidden_size
        self.taps = {
            index: backend.buffer((limits.rows, hidden_size), "float32") for index in tapped_layers
        }
        unit_gain = filled_buffer(backend, np.ones(hidden_size, np.float32))
        self._tap_norm = Norm(unit_gain, config.layer.rms_norm_eps)

    def read_own_taps(self, rows: int) -> dict[int, np.ndarray]:
        """Those that forward() fills, valid until it next runs."""
        return {index: tap.read(rows) for index, tap in self.taps.items() if index in self.indices}

    def forward(self, rows: Rows, caches: Sequence[KVCache]) -> None:
        """Takes `residual` through the layers, and fills their `taps` on the way."""
        for index, layer, cache in zip(self.indices, self._layers, caches, strict=True):
            layer.attention.store_kv(rows, cache)
            layer.attention.attend(rows, cache)
            layer.feed_forward.run(rows.count)
            if index in self.taps:
                self._backend.rms_norm(rows.count, self.residual, self._tap_norm, self.taps[index])
