"""The MTP head: row i pairs a hidden state at position i with token i+1, and predicts token i+2."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from fastdeploy_mtp.backend import Backend, Buffer, KVCache, Matrix, Rows, filled_buffer
from fastdeploy_mtp.models.head_files import LAYER_PREFIX, HeadFiles
from fastdeploy_mtp.models.layers import (
    Activations,
    DecoderLayer,
    WeightLoader,
    cache_shape,
)
from fastdeploy_mtp.models.rope import Rope
from fastdeploy_mtp.models.rows import Limits


class MtpHead:
    def __init__(
        self,
        backend: Backend,
        files: HeadFiles,
        embedding: Matrix,
        lm_head: np.ndarray,
        limits: Limits,
    ) -> None:
        self.config = config = files.config
        checkpoint, shape, hidden_size = files.checkpoint, config.layer, config.layer.hidden_size
        self.token_ids = files.draft_token_ids()

        # Always 8-bit: a head's precision cannot change the output, and its size is its cost.
        load = WeightLoader(backend, checkpoint, shape, int8=True)
        self.cache_shape = cache_shape(shape, limits)
        self._backend = backend
        self._embedding = embedding
        self._embedding_norm = load.norm("embedding_norm")
        self._hidden_norm = load.norm("hidden_norm")
        self._taps = {
            index: (
                load.norm(f"taps.{index}.norm"),
                load.matrix({f"taps.{index}": hidden_size}, hidden_size),
            )
            for index in config.tapped_layers
        }
        self._projection = load.matrix({"projection": hidden_size}, 2 * hidden_size)
        self._activations = Activations(backend, shape, limits.rows)
        rope = filled_buffer(backend, Rope(config.rope_theta).table(limits.context, shape.head_dim))
        self._joined = backend.buffer((limits.rows, 2 * hidden_size), "float32")
        self._layer = DecoderLayer(load, LAYER_PREFIX, self._activations, rope, self._joined)
        self._norm = load.norm("norm")
        self._lm_head = backend.matrix(lm_head[self.token_ids], int8=True)
        checkpoint.check_all_read()

        self.hidden = backend.buffer((limits.sampled_rows, hidden_size), "float32")
        self.logits = backend.buffer((limits.sampled_rows, config.draft_vocab_size), "float32")

    def add_taps(self, count: Buffer, taps: Mapping[int, Buffer], hidden: Buffer) -> None:
        """The target's middle layers know more of the tokens after the next than its last does."""
        for index, (norm, matrix) in self._taps.items():
            self._backend.linear(count, taps[index], matrix, hidden, norm=norm, accumulate=True)

    def forward(
        self, rows: Rows, num_drafting: Buffer, hidden: Buffer, hidden_rows: Buffer, cache: KVCache
    ) -> None:
        """Stores K and V for all rows; only the first `num_drafting` go on to logits."""
        backend, residual = self._backend, self._activations.residual
        backend.embed(rows.count, self._embedding, rows.token_ids, residual)
        backend.mtp_norm_concat(
            rows.count,
            residual,
            self._embedding_norm,
            hidden,
            hidden_rows,
            self._hidden_norm,
            self._joined,
        )
        self._layer.store_kv(rows, cache)
        backend.linear(num_drafting, self._joined, self._projection, residual)
        self._layer.attend_and_feed_forward(dataclasses.replace(rows, count=num_drafting), cache)
        backend.rms_norm(num_drafting, residual, self._norm, self.hidden)
        backend.linear(num_drafting, self.hidden, self._lm_head, self.logits)
