"""The target model of any family: embedding, layers, final norm and LM head."""

from fastdeploy_mtp.backend import Buffer, Rows
from fastdeploy_mtp.models.config import ModelConfig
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

    def embed(self, rows: Rows) -> None:
        table = self._vocabulary.embedding
        self._backend.embed(rows.count, table, rows.token_ids, self.stack.residual)

    def normalize(self, count: Buffer) -> None:
        """Fills `hidden`, once the stack's residual holds what the last layer gave."""
        self._backend.rms_norm(count, self.stack.residual, self._norm, self.hidden)

    def compute_logits(self, count: Buffer, sampled_rows: Buffer) -> None:
        self._backend.gather_rows(count, self.hidden, sampled_rows, self._sampled_hidden)
        self._backend.linear(count, self._sampled_hidden, self._vocabulary.lm_head, self.logits)
