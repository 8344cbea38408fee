"""The target model of any family."""

from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.backend import Buffer, KVCache, Norm, Rows, filled_buffer
from fastdeploy_mtp.models.config import ModelConfig, layer_prefix
from fastdeploy_mtp.models.layers import DecoderLayer
from fastdeploy_mtp.models.layers.parts import WeightLoader, Workspace
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.vocabulary import Vocabulary


class Decoder:
    def __init__(
        self,
        load: WeightLoader,
        config: ModelConfig,
        vocabulary: Vocabulary,
        limits: Limits,
        tapped_layers: Sequence[int] = (),
    ) -> None:
        self.config = config
        self.cache_shape = config.attention.cache_shape(limits.block_size)
        self._backend = backend = load.backend
        self._vocabulary = vocabulary
        space = Workspace(backend, config.attention, limits)
        self._residual = space.residual
        self._layers = []
        for index in range(config.num_hidden_layers):
            experts = config.experts if config.experts and index in config.experts.layers else None
            self._layers.append(DecoderLayer(load, layer_prefix(index), space, experts))
        self._norm = load.norm("model.norm")
        load.checkpoint.check_all_read()

        hidden_size = config.layer.hidden_size
        self.hidden = backend.buffer((limits.rows, hidden_size), "float32")
        self.taps = {
            index: backend.buffer((limits.rows, hidden_size), "float32") for index in tapped_layers
        }
        unit_gain = filled_buffer(backend, np.ones(hidden_size, np.float32))
        self._tap_norm = Norm(unit_gain, config.layer.rms_norm_eps)
        self._sampled_hidden = backend.buffer((limits.sampled_rows, hidden_size), "float32")
        self.logits = vocabulary.logits

    def forward(self, rows: Rows, caches: Sequence[KVCache]) -> None:
        """Leaves every row's state after the final norm in `hidden`, and earlier ones in `taps`."""
        residual = self._residual
        self._backend.embed(rows.count, self._vocabulary.embedding, rows.token_ids, residual)
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            layer.attention.store_kv(rows, cache)
            layer.attention.attend(rows, cache)
            layer.feed_forward.run(rows.count)
            if index in self.taps:
                self._backend.rms_norm(rows.count, residual, self._tap_norm, self.taps[index])
        self._backend.rms_norm(rows.count, residual, self._norm, self.hidden)

    def compute_logits(self, count: Buffer, sampled_rows: Buffer) -> None:
        self._backend.gather_rows(count, self.hidden, sampled_rows, self._sampled_hidden)
        self._backend.linear(count, self._sampled_hidden, self._vocabulary.lm_head, self.logits)
