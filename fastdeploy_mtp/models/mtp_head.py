"""The MTP head. From the hidden state at position i and token i+1, it predicts token i+2."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from fastdeploy_mtp.backend import Buffer, Rows, filled_buffer
from fastdeploy_mtp.models.config import MtpSpec
from fastdeploy_mtp.models.head_source import HeadSource
from fastdeploy_mtp.models.image_tokens import ImageRows
from fastdeploy_mtp.models.layers.decoder_layer import BlockInput
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.vocabulary import Vocabulary


class HeadLayer:
    """A head's decoder layer, which is the part that tensor-parallel ranks share."""

    def __init__(self, load: WeightLoader, spec: MtpSpec, limits: Limits) -> None:
        self.shard = load.shard
        self.limits = limits = dataclasses.replace(limits, window=None, has_states=False)
        self.before_forward: Callable[[Rows, Buffer], None] = lambda rows, num_drafting: None
        space, width = Workspace(load, limits), 2 * load.hidden_size
        self.joined = load.backend.buffer((limits.tokens, width), "float32")
        """The normalised embedding and hidden state, side by side."""
        self.reads_joined = spec.attends_to_joined
        x = BlockInput(self.joined, width, None) if self.reads_joined else None
        self._layer = spec.layer.build(load, spec.layer_name, space, x)
        self.residual, self.caches = space.residual, space.caches

    def forward(self, rows: Rows, num_drafting: Buffer) -> None:
        """Caches K and V for all tokens; only the first `num_drafting` go further."""
        self.before_forward(rows, num_drafting)
        self._layer.mixer.update_cache(rows)
        self._layer.finish(dataclasses.replace(rows, count=num_drafting))


class MtpHead:
    window: int | None = None

    def __init__(
        self, load: WeightLoader, source: HeadSource, vocabulary: Vocabulary, limits: Limits
    ) -> None:
        assert isinstance(source.spec, MtpSpec)
        self._spec = spec = source.spec
        backend, bits, hidden_size = load.backend, load.precision.fine, load.hidden_size
        norm = spec.layer.input_norm
        self.vocab_size = vocabulary.size
        self._backend = backend
        self._embedding, self._soft_cap = vocabulary.embedding, vocabulary.soft_cap
        self._embedding_norm = norm.build(load, spec.embedding_norm)
        self._hidden_norm = norm.build(load, spec.hidden_norm)
        self._aux_projections = {
            index: (
                norm.build(load, f"taps.{index}.norm"),
                load.matrix([Projection(f"taps.{index}", hidden_size)], hidden_size),
            )
            for index in (source.aux_layers if source.trained else ())
        }
        if self._aux_projections:
            self._combined = backend.buffer((limits.tokens, hidden_size), "float32")
            self._every_row = filled_buffer(backend, np.arange(limits.tokens, dtype=np.int32))
        projection = load.weight([Projection(spec.projection, hidden_size)], 2 * hidden_size)
        if spec.hidden_first:
            projection = np.roll(projection, hidden_size, 1)
        self._projection = backend.matrix(projection, bits=bits)
        self.layer = HeadLayer(load, spec, limits)
        # train-mtp shows a head only the placeholders. It learns of an image from the states.
        self.images = None
        if limits.images and not source.trained:
            self.images = ImageRows(backend, limits.tokens, slice(0, hidden_size))
        self._norm = norm.build(load, spec.norm)
        self.hidden = backend.buffer((limits.drafting_tokens, hidden_size), "float32")

        if source.trained:  # It drafts only the commonest tokens.
            self.token_ids = source.trained.draft_token_ids()
            self._lm_head = vocabulary.part_of_lm_head(self.token_ids, load.precision)
        else:
            self.token_ids = np.arange(vocabulary.size, dtype=np.int32)
            self._lm_head = vocabulary.lm_head
        self.logits = backend.buffer((limits.drafting_tokens, len(self.token_ids)), "float32")
        source.checkpoint.check_all_read()

    def target_states(self, count: Buffer, hidden: Buffer, aux: Mapping[int, Buffer]) -> Buffer:
        """Makes the head's input from the target's final and auxiliary hidden states."""
        if self._spec.precedes_final_norm:
            return aux[max(aux)]
        if not self._aux_projections:
            return hidden
        # The target's middle layers know more of the tokens after the next than its last does.
        backend, combined = self._backend, self._combined
        backend.gather_rows(count, hidden, self._every_row, combined)
        for index, (norm, matrix) in self._aux_projections.items():
            backend.linear(count, aux[index], matrix, combined, norm=norm, accumulate=True)
        return combined

    def forward(
        self, rows: Rows, num_drafting: Buffer, hidden: Buffer, hidden_rows: Buffer
    ) -> None:
        """Caches K and V for all tokens; only the first `num_drafting` go on to logits."""
        backend, residual, layer = self._backend, self.layer.residual, self.layer
        backend.embed(rows.count, self._embedding, rows.token_ids, residual)
        if self.images:
            self.images.scatter(residual)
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
        layer.forward(rows, num_drafting)
        backend.rms_norm(num_drafting, residual, self._norm, self.hidden)
        backend.linear(num_drafting, self.hidden, self._lm_head, self.logits)
        if self._soft_cap:
            backend.soft_cap(num_drafting, self.logits, self._soft_cap)
