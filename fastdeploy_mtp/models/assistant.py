"""Gemma 4's assistant: a few narrow layers that draft from the target's state and its KV cache."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from fastdeploy_mtp.backend import Buffer, Rows
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.layers.kv_cache import PagedCache
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.stack import LayerStack
from fastdeploy_mtp.models.vocabulary import Vocabulary, read_embeddings


class AssistantLayers:
    """The part that tensor-parallel ranks share, as HeadLayer is of an MTP head."""

    caches: Sequence[PagedCache] = ()

    def __init__(
        self, load: WeightLoader, config: ModelConfig, limits: Limits, target: LayerStack
    ) -> None:
        self.shard, self.num_layers = load.shard, config.num_hidden_layers
        self.limits = dataclasses.replace(limits, has_states=False)
        self.before_forward: Callable[[Rows, Buffer], None] = lambda rows, num_drafting: None
        self._stack = LayerStack(load, config, limits, range(self.num_layers), (), target.caches)
        self.residual = self._stack.residual

    def forward(self, rows: Rows, num_drafting: Buffer) -> None:
        self.before_forward(rows, num_drafting)
        self._stack.forward(rows)


class Assistant:
    def __init__(
        self,
        load: WeightLoader,
        config: ModelConfig,
        layer: AssistantLayers,
        target: ModelConfig,
        vocabulary: Vocabulary,
    ) -> None:
        backend, bits, limits = load.backend, load.precision.fine, layer.limits
        size, target_size = config.hidden_size, target.hidden_size
        self._backend, self._embedding, self.layer = backend, vocabulary.embedding, layer
        both = load.weight([Projection("pre_projection", size)], 2 * target_size)
        of_token, of_state = np.split(both.astype(np.float32), 2, 1)
        self._from_token = backend.matrix(of_token * target.embedding_scale, bits=bits)
        self._from_state = backend.matrix(of_state, bits=bits)
        self._norm = config.final_norm.build(load, "model.norm")
        self._to_state = load.matrix([Projection("post_projection", target_size)], size)
        self._lm_head = backend.matrix(read_embeddings(load.checkpoint, config)[1], bits=bits)
        self.vocab_size = config.vocab_size
        self.token_ids = np.arange(config.vocab_size, dtype=np.int32)

        self._input = backend.buffer((limits.drafting_tokens, target_size), "float32")
        self.hidden = backend.buffer((limits.drafting_tokens, target_size), "float32")
        self.logits = backend.buffer((limits.drafting_tokens, config.vocab_size), "float32")
        load.checkpoint.check_all_read()

    def forward(self, rows: Rows, hidden: Buffer, hidden_rows: Buffer) -> None:
        backend, count, residual = self._backend, rows.count, self.layer.residual
        backend.embed(count, self._embedding, rows.token_ids, self._input)
        backend.linear(count, self._input, self._from_token, residual)
        backend.gather_rows(count, hidden, hidden_rows, self._input)
        backend.linear(count, self._input, self._from_state, residual, accumulate=True)
        self.layer.forward(rows, count)
        backend.linear(count, residual, self._to_state, self.hidden, norm=self._norm)
        backend.linear(count, residual, self._lm_head, self.logits, norm=self._norm)
