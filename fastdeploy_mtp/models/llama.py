"""Llama, and Qwen2, which differs only in its biases."""

from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.backend import Backend, Buffer, KVCache, Norm, Rows, filled_buffer
from fastdeploy_mtp.models.checkpoint import Checkpoint
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.layers import (
    Activations,
    DecoderLayer,
    WeightLoader,
    cache_shape,
)
from fastdeploy_mtp.models.rows import Limits

_EMBEDDING, _LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}"


def read_embeddings(checkpoint: Checkpoint, config: ModelConfig) -> tuple[np.ndarray, np.ndarray]:
    """The input and output embeddings: one array if they are tied and no stored copy differs."""
    names = [_EMBEDDING, _LM_HEAD]
    if config.tie_word_embeddings:
        names = [name for name in names if name in checkpoint] or [_EMBEDDING]
    tables = [
        checkpoint.weight(name, config.vocab_size, config.layer.hidden_size) for name in names
    ]
    first, last = tables[0], tables[-1]
    return first, first if last is first or np.array_equal(first, last) else last


class Llama:
    def __init__(
        self,
        backend: Backend,
        checkpoint: Checkpoint,
        config: ModelConfig,
        embeddings: tuple[np.ndarray, np.ndarray],
        limits: Limits,
        int8: bool,
        tapped_layers: Sequence[int] = (),
    ) -> None:
        self.config = config
        self.cache_shape = cache_shape(config.layer, limits)
        self._backend = backend
        load = WeightLoader(backend, checkpoint, config.layer, int8)
        self._activations = Activations(backend, config.layer, limits.rows)
        rope = filled_buffer(backend, config.rope.table(limits.context, config.layer.head_dim))
        self._layers = [
            DecoderLayer(load, layer_prefix(index), self._activations, rope)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = load.norm("model.norm")
        inputs, outputs = embeddings
        self._lm_head = backend.matrix(outputs, int8=int8)
        self.embedding = self._lm_head if inputs is outputs else backend.matrix(inputs, int8=int8)
        checkpoint.check_all_read()

        hidden_size = config.layer.hidden_size
        self.hidden = backend.buffer((limits.rows, hidden_size), "float32")
        self.taps = {
            index: backend.buffer((limits.rows, hidden_size), "float32") for index in tapped_layers
        }
        unit_gain = filled_buffer(backend, np.ones(hidden_size, np.float32))
        self._tap_norm = Norm(unit_gain, config.layer.rms_norm_eps)
        self._sampled_hidden = backend.buffer((limits.sampled_rows, hidden_size), "float32")
        self.logits = backend.buffer((limits.sampled_rows, config.vocab_size), "float32")

    def forward(self, rows: Rows, caches: Sequence[KVCache]) -> None:
        """Leaves every row's state after the final norm in `hidden`, and earlier ones in `taps`."""
        residual = self._activations.residual
        self._backend.embed(rows.count, self.embedding, rows.token_ids, residual)
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            layer.store_kv(rows, cache)
            layer.attend_and_feed_forward(rows, cache)
            if index in self.taps:
                self._backend.rms_norm(rows.count, residual, self._tap_norm, self.taps[index])
        self._backend.rms_norm(rows.count, residual, self._norm, self.hidden)

    def compute_logits(self, count: Buffer, sampled_rows: Buffer) -> None:
        self._backend.gather_rows(count, self.hidden, sampled_rows, self._sampled_hidden)
        self._backend.linear(count, self._sampled_hidden, self._lm_head, self.logits)
