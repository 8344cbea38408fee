"""The MTP head: row i pairs a hidden state at position i with token i+1, and predicts token i+2."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from fastdeploy_mtp.backend import Backend, Buffer, KVCache, Rows
from fastdeploy_mtp.models.head_files import HeadFiles
from fastdeploy_mtp.models.layers import DecoderLayer
from fastdeploy_mtp.models.layers.parts import Projection, WeightLoader, Workspace
from fastdeploy_mtp.models.native_head import NativeHead
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.sharding import Ranks
from fastdeploy_mtp.models.vocabulary import Vocabulary
from fastdeploy_mtp.quantization.settings import WINT8, Precision

HeadSource = HeadFiles | NativeHead


class HeadLayer:
    """The part of a head that ranks share out."""

    def __init__(self, load: WeightLoader, source: HeadSource, limits: Limits) -> None:
        self.shard = load.shard
        self.before_run: Callable[[Rows, Buffer], None] = lambda rows, num_drafting: None
        self.cache_shape = load.shard.cache_shape(source.attention, limits.block_size)
        space, layout = Workspace(load, limits), source.layout
        self.residual = space.residual
        width = 2 * source.attention.shape.hidden_size
        self.joined = load.backend.buffer((limits.rows, width), "float32")
        self.reads_joined = layout.attends_to_joined
        joined = self.joined if self.reads_joined else None
        self._layer = DecoderLayer(load, layout.layer, space, source.experts, joined)

    def run(self, rows: Rows, num_drafting: Buffer, cache: KVCache) -> None:
        """Stores K and V for all rows; only the first `num_drafting` go further."""
        self.before_run(rows, num_drafting)
        self._layer.attention.store_kv(rows, cache)
        self._layer.attention.attend(dataclasses.replace(rows, count=num_drafting), cache)
        self._layer.feed_forward.run(num_drafting)


def head_loader(
    backend: Backend, source: HeadSource, ranks: Ranks | None = None, precision: Precision = WINT8
) -> WeightLoader:
    """A head's precision cannot change the output, and its size is its cost."""
    # A trained head's two attention heads may be fewer than the ranks. It then stays whole.
    if ranks and ranks.shard.size > source.attention.shape.num_attention_heads:
        ranks = None
    return WeightLoader(backend, source.checkpoint, source.attention, precision, ranks)


class MtpHead:
    def __init__(
        self, load: WeightLoader, source: HeadSource, vocabulary: Vocabulary, limits: Limits
    ) -> None:
        self._layout = layout = source.layout
        backend, bits = load.backend, load.precision.fine
        hidden_size = source.attention.shape.hidden_size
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
        self._projection = backend.matrix(projection, bits=bits)
        self.layer = HeadLayer(load, source, limits)
        self._norm = load.norm(layout.norm)
        self.hidden = backend.buffer((limits.sampled_rows, hidden_size), "float32")

        if isinstance(source, HeadFiles):
            self.token_ids = source.draft_token_ids()
            self._lm_head = backend.matrix(vocabulary.read_lm_head()[self.token_ids], bits=bits)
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
        backend, residual, layer = self._backend, self.layer.residual, self.layer
        backend.embed(rows.count, self._embedding, rows.token_ids, residual)
        backend.mtp_norm_concat(
            rows.count,
            residual,
            self._embedding_norm,
            hidden,
            hidden_rows,
            self._hidden_norm,
            layer.joined,
        )
        projected = num_drafting if layer.reads_joined else rows.count
        backend.linear(projected, layer.joined, self._projection, residual)
        layer.run(rows, num_drafting, cache)
        backend.rms_norm(num_drafting, residual, self._norm, self.hidden)
        backend.linear(num_drafting, self.hidden, self._lm_head, self.logits)
