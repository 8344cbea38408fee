"""The MTP head: row i pairs a hidden state at position i with token i+1, and predicts token i+2."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from fastdeploy_mtp.backend import Backend, Buffer, KVCache, Rows
from fastdeploy_mtp.models.head_files import HeadFiles
from fastdeploy_mtp.models.layers import DecoderLayer
from fastdeploy_mtp.models.layers.parts import Projection, WeightLoader, Workspace
from fastdeploy_mtp.models.native_head import NativeHead
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.vocabulary import Vocabulary

HeadSource = HeadFiles | NativeHead


class MtpHead:
    def __init__(
        self,
        backend: Backend,
        source: HeadSource,
        vocabulary: Vocabulary,
        limits: Limits,
        int8: bool = True,  # A head's precision cannot change the output, and its size is its cost.
    ) -> None:
        self._layout = layout = source.layout
        hidden_size = source.attention.shape.hidden_size
        load = WeightLoader(backend, source.checkpoint, source.attention, int8)
        self.cache_shape = source.attention.cache_shape(limits.block_size)
        self.vocab_size = vocabulary.size
        self._backend = backend
        self._embedding = vocabulary.embedding
        self._embedding_norm = load.norm(layout.embedding_norm)
        self._hidden_norm = load.norm(layout.hidden_norm)
        self._taps = {
            index: (
                load.norm(f"taps.{index}.norm"),
                load.matrix([Projection(f"taps.{index}", hidden_size)], hidden_size),
            )
            for index in (source.tapped_layers if isinstance(source, HeadFiles) else ())
        }
        projection = load.weight([Projection(layout.projection, hidden_size)], 2 * hidden_size)
        if layout.hidden_first:
            projection = np.roll(projection, hidden_size, 1)
        self._projection = backend.matrix(projection, int8=int8)
        space = Workspace(backend, source.attention, limits)
        self._residual = space.residual
        self._joined = backend.buffer((limits.rows, 2 * hidden_size), "float32")
        joined = self._joined if layout.attends_to_joined else None
        self._layer = DecoderLayer(load, layout.layer, space, source.experts, joined)
        self._norm = load.norm(layout.norm)
        self.hidden = backend.buffer((limits.sampled_rows, hidden_size), "float32")

        if isinstance(source, HeadFiles):
            self.token_ids = source.draft_token_ids()
            self._lm_head = backend.matrix(vocabulary.read_lm_head()[self.token_ids], int8=int8)
            self.logits = backend.buffer((limits.sampled_rows, len(self.token_ids)), "float32")
        else:
            self.token_ids = np.arange(vocabulary.size, dtype=np.int32)
            # The target's logits are spent by the time that the head runs.
            self._lm_head, self.logits = vocabulary.lm_head, vocabulary.logits
        source.checkpoint.check_all_read()

    def target_states(self, count: Buffer, taps: Mapping[int, Buffer], hidden: Buffer) -> Buffer:
        """What the head takes from the target's pass. It may change `hidden`."""
        # The target's middle layers know more of the tokens after the next than its last does.
        for index, (norm, matrix) in self._taps.items():
            self._backend.linear(count, taps[index], matrix, hidden, norm=norm, accumulate=True)
        return taps[max(taps)] if self._layout.precedes_final_norm else hidden

    def forward(
        self, rows: Rows, num_drafting: Buffer, hidden: Buffer, hidden_rows: Buffer, cache: KVCache
    ) -> None:
        """Stores K and V for all rows; only the first `num_drafting` go on to logits."""
        backend, residual, layer = self._backend, self._residual, self._layer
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
        projected = num_drafting if self._layout.attends_to_joined else rows.count
        backend.linear(projected, self._joined, self._projection, residual)
        layer.attention.store_kv(rows, cache)
        layer.attention.attend(dataclasses.replace(rows, count=num_drafting), cache)
        layer.feed_forward.run(num_drafting)
        backend.rms_norm(num_drafting, residual, self._norm, self.hidden)
        backend.linear(num_drafting, self.hidden, self._lm_head, self.logits)
