"""EAGLE-3's head. It drafts as an MTP head does, but from several of the target's layers."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fastdeploy_mtp.backend import Buffer, Norm, Rows, filled_buffer
from fastdeploy_mtp.models.draft_vocabulary import DraftVocabulary
from fastdeploy_mtp.models.head_source import Eagle3Spec
from fastdeploy_mtp.models.layers.fusion import StateFusion
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.mtp_head import HeadLayer
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.vocabulary import Vocabulary


class Eagle3Head:
    images = None  # It was trained on text, and learns of an image from the states.

    def __init__(
        self,
        load: WeightLoader,
        spec: Eagle3Spec,
        aux_layers: tuple[int, ...],
        vocabulary: Vocabulary,
        limits: Limits,
    ) -> None:
        backend, names, norm = load.backend, spec.head, spec.head.layer.input_norm
        self._backend, self._spec, self.window = backend, spec, spec.window
        self._tables = DraftVocabulary(load, vocabulary)
        self.token_ids, self.vocab_size = self._tables.token_ids, vocabulary.size
        width, count = vocabulary.hidden_size, len(aux_layers)
        self._fusion: StateFusion | _JointlyNormedFusion
        if spec.norm_before_fc:
            gain = filled_buffer(backend, load.gain("input_norm", count * width))
            self._fusion = _JointlyNormedFusion(
                load, aux_layers, width, limits, Norm(gain, norm.epsilon)
            )
        else:
            of_target = replace(load, hidden_size=width)
            norms = [norm.build(of_target, f"fc_norm.{at}") for at in range(count * spec.fc_norm)]
            self._fusion = StateFusion(load, aux_layers, width, limits, norms)
        self._embedding_norm = norm.build(load, names.embedding_norm)
        self._hidden_norm = norm.build(load, names.hidden_norm)
        self.layer = HeadLayer(load, names, replace(limits, images=None))
        self.caches = self.layer.caches
        self._norm = norm.build(load, names.norm)
        shape = limits.tokens, load.hidden_size
        self.hidden, self._state = (backend.buffer(shape, "float32") for _ in range(2))
        self._every_row = filled_buffer(backend, np.arange(limits.tokens, dtype=np.int32))
        self.logits = backend.buffer((limits.drafting_tokens, len(self.token_ids)), "float32")
        load.checkpoint.check_all_read()

    def target_states(self, count: Buffer, hidden: Buffer, aux: Mapping[int, Buffer]) -> Buffer:
        return self._fusion.forward(count, aux)

    def forward(
        self, rows: Rows, num_drafting: Buffer, hidden: Buffer, hidden_rows: Buffer
    ) -> None:
        """Caches K and V for all tokens; only the first `num_drafting` go on to logits."""
        backend, layer, residual = self._backend, self.layer, self.layer.residual
        backend.embed(rows.count, self._tables.embedding, rows.token_ids, residual)
        norms = self._embedding_norm, hidden, hidden_rows, self._hidden_norm
        backend.mtp_norm_concat(rows.count, residual, *norms, layer.joined)
        if self._spec.norm_before_residual:
            backend.gather_rows(num_drafting, hidden, hidden_rows, self._state)
            backend.rms_norm(num_drafting, self._state, self._hidden_norm, residual)
        else:
            backend.gather_rows(num_drafting, hidden, hidden_rows, residual)
        layer.forward(rows, num_drafting)
        backend.linear(num_drafting, residual, self._tables.lm_head, self.logits, norm=self._norm)
        if self._spec.norm_output:
            backend.rms_norm(num_drafting, residual, self._norm, self.hidden)
        else:
            backend.gather_rows(num_drafting, residual, self._every_row, self.hidden)


class _JointlyNormedFusion:
    """One norm covers all the states, so they must stand side by side. Only a product can write
    into some of a buffer's columns."""

    def __init__(
        self, load: WeightLoader, layers: tuple[int, ...], width: int, limits: Limits, norm: Norm
    ) -> None:
        backend, total = load.backend, len(layers) * width
        self._backend, self._norm = backend, norm
        self._places = list(zip(layers, range(0, total, width), strict=True))
        self._identity = backend.matrix(np.eye(width, dtype=np.float32), bits=16)
        self._matrix = load.matrix([Projection("fc", load.hidden_size)], total)
        self._joined = backend.buffer((limits.tokens, total), "float32")
        self._fused = backend.buffer((limits.tokens, load.hidden_size), "float32")

    def forward(self, count: Buffer, aux: Mapping[int, Buffer]) -> Buffer:
        backend = self._backend
        for layer, first in self._places:
            backend.linear(count, aux[layer], self._identity, self._joined, first_column=first)
        backend.linear(count, self._joined, self._matrix, self._fused, norm=self._norm)
        return self._fused
