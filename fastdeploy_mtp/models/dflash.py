"""DFlash. It fills in a whole block of masks in one pass, looking at the target's states."""

from collections.abc import Mapping
from dataclasses import replace

from fastdeploy_mtp.backend import Buffer, Rows
from fastdeploy_mtp.models.draft_vocabulary import DraftVocabulary
from fastdeploy_mtp.models.head_source import DFlashSpec
from fastdeploy_mtp.models.layers.decoder_layer import BlockInput
from fastdeploy_mtp.models.layers.fusion import StateFusion
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.vocabulary import Vocabulary


class DFlash:
    def __init__(
        self,
        load: WeightLoader,
        spec: DFlashSpec,
        aux_layers: tuple[int, ...],
        vocabulary: Vocabulary,
        limits: Limits,
    ) -> None:
        backend, size, norm = load.backend, load.hidden_size, spec.model.final_norm
        self._backend, self.spec = backend, spec
        self.limits = limits = replace(limits, window=None, has_states=False, images=None)
        self._tables = DraftVocabulary(load, vocabulary)
        self.token_ids, self.vocab_size = self._tables.token_ids, vocabulary.size
        self._fusion = StateFusion(load, aux_layers, vocabulary.hidden_size, limits)
        self._context_norm, self._norm = norm.build(load, "hidden_norm"), norm.build(load, "norm")

        # The same projections take the context, which has no input norm, and the block.
        space = Workspace(load, limits)
        self._x = backend.buffer((limits.tokens, size), "float32")
        self._layers = [
            (
                norm.build(load, f"layers.{index}.input_layernorm"),
                layer.build(load, f"layers.{index}", space, BlockInput(self._x, size, None)),
                bool(cache.window),
            )
            for index, (layer, cache) in enumerate(
                zip(spec.model.layers, spec.model.kv_caches, strict=True)
            )
        ]
        self._scales = (
            space.column(spec.model.embedding_scale),
            space.column(spec.output_multiplier),
        )
        self._residual, self.caches = space.residual, space.caches
        self.logits = backend.buffer((limits.sampled_tokens, len(self.token_ids)), "float32")
        load.checkpoint.check_all_read()

    def add_context(
        self, rows: Rows, target_count: Buffer, aux: Mapping[int, Buffer], target_rows: Buffer
    ) -> None:
        """Caches K and V for these rows of the target's last pass."""
        backend, fused = self._backend, self._fusion.forward(target_count, aux)
        backend.gather_rows(rows.count, fused, target_rows, self._residual)
        backend.rms_norm(rows.count, self._residual, self._context_norm, self._x)
        for _, layer, _ in self._layers:
            layer.mixer.update_cache(rows)

    def forward(self, rows: Rows, in_window: Rows) -> None:
        """Takes blocks to logits. The two sets of rows differ only in the keys that they see."""
        backend, residual = self._backend, self._residual
        backend.embed(rows.count, self._tables.embedding, rows.token_ids, residual)
        backend.scale_rows(rows.count, residual, self._scales[0], self.spec.hidden_size)
        for input_norm, layer, has_window in self._layers:
            backend.rms_norm(rows.count, residual, input_norm, self._x)
            layer.forward(in_window if has_window else rows)
        backend.linear(rows.count, residual, self._tables.lm_head, self.logits, norm=self._norm)
        if self.spec.output_multiplier != 1:
            backend.scale_rows(rows.count, self.logits, self._scales[1], len(self.token_ids))
        if cap := self.spec.model.logit_soft_cap:
            backend.soft_cap(rows.count, self.logits, cap)
