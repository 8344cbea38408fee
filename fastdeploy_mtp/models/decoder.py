"""The target model of any family: embedding, layers, final norm and LM head."""

from fastdeploy_mtp.backend import Buffer, Rows
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.image_tokens import Embeddings, ImageRows
from fastdeploy_mtp.models.layers.per_layer_inputs import PerLayerEmbedding
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.stack import LayerStack
from fastdeploy_mtp.models.vocabulary import Vocabulary


class Decoder:
    def __init__(
        self,
        load: WeightLoader,
        config: ModelConfig,
        vocabulary: Vocabulary,
        stack: LayerStack,
        limits: Limits,
    ) -> None:
        self.config = config
        self.stack = stack
        self.aux_hidden_states = stack.aux_hidden_states
        self.logits = vocabulary.logits
        self._backend = backend = load.backend
        self._vocabulary = vocabulary
        self._norm = config.final_norm.build(load, "model.norm")
        hidden_size = config.hidden_size
        self.hidden = backend.buffer((limits.tokens, hidden_size), "float32")
        self._sampled_hidden = backend.buffer((limits.sampled_tokens, hidden_size), "float32")
        self._scale = stack.space.column(config.embedding_scale)
        self._per_layer = None
        if size := config.per_layer_input_size:
            sizes = config.vocab_size, config.num_hidden_layers, size
            self._per_layer = PerLayerEmbedding(load, stack.space, config.final_norm, *sizes)

        self._images = self._deepstack = None
        if images := limits.images:
            self._images = ImageRows(backend, limits.tokens, slice(0, hidden_size))
            if width := images.deepstack_layers * hidden_size:
                columns = slice(hidden_size, hidden_size + width)
                self._deepstack = ImageRows(backend, limits.tokens, columns)
                self._zeros, self._row_zero = (
                    backend.buffer((1, width), "float32"),
                    stack.space.row_zero(),
                )

    def write_images(self, embeddings: Embeddings) -> None:
        """For the next embed()."""
        for each in (self._images, self._deepstack):
            if each:
                each.write(embeddings)

    def embed(self, rows: Rows) -> None:
        backend, residual = self._backend, self.stack.residual
        backend.embed(rows.count, self._vocabulary.embedding, rows.token_ids, residual)
        if self.config.embedding_scale != 1:
            backend.scale_rows(rows.count, residual, self._scale, self.config.hidden_size)
        if self._images:
            self._images.scatter(residual)
        if self._deepstack and (features := self.stack.per_layer_inputs) is not None:
            backend.gather_rows(rows.count, self._zeros, self._row_zero, features)
            self._deepstack.scatter(features)
        if self._per_layer:
            self._per_layer.forward(rows)

    def normalize(self, count: Buffer) -> None:
        """Fills `hidden`, once the stack's residual holds what the last layer gave."""
        self._backend.rms_norm(count, self.stack.residual, self._norm, self.hidden)

    def compute_logits(self, count: Buffer, sampled_rows: Buffer) -> None:
        self._backend.gather_rows(count, self.hidden, sampled_rows, self._sampled_hidden)
        self._backend.linear(count, self._sampled_hidden, self._vocabulary.lm_head, self.logits)
        if cap := self.config.logit_soft_cap:
            self._backend.soft_cap(count, self.logits, cap)
