"""The embedding and the LM head, which a target shares with its MTP head."""

from dataclasses import replace

import numpy as np

from fastdeploy_mtp.backend import Matrix
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.quantization.settings import Precision

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ROWS_COMPARED_AT_ONCE = 4096


def _table_names(checkpoint: Checkpoint, config: ModelConfig) -> tuple[str, str]:
    """One name twice, if the tables are tied and no stored copy differs."""
    if not config.tie_word_embeddings:
        return EMBEDDING, LM_HEAD
    names = [name for name in (EMBEDDING, LM_HEAD) if name in checkpoint.tensors] or [EMBEDDING]
    if len(names) == 2:
        for start in range(0, config.vocab_size, _ROWS_COMPARED_AT_ONCE):
            rows = slice(start, start + _ROWS_COMPARED_AT_ONCE)
            first, second = (_read(checkpoint, config, name)[rows] for name in names)
            if not np.array_equal(first, second):
                return EMBEDDING, LM_HEAD
    return names[0], names[0]


def spare_table_size(checkpoint: Checkpoint, config: ModelConfig) -> int:
    """The weights in a stored copy of a tied table, which is not loaded."""
    has_both = {EMBEDDING, LM_HEAD} <= checkpoint.tensors.keys()
    return checkpoint.tensors[LM_HEAD].size if config.tie_word_embeddings and has_both else 0


def _read(checkpoint: Checkpoint, config: ModelConfig, name: str) -> np.ndarray:
    return checkpoint.weight(name, config.vocab_size, config.hidden_size)


def read_embeddings(checkpoint: Checkpoint, config: ModelConfig) -> tuple[np.ndarray, np.ndarray]:
    """The input and the output table."""
    inputs, outputs = _table_names(checkpoint, config)
    return _read(checkpoint, config, inputs), _read(checkpoint, config, outputs)


class Vocabulary:
    def __init__(self, load: WeightLoader, config: ModelConfig, limits: Limits) -> None:
        self.size, self.soft_cap, self._load = config.vocab_size, config.logit_soft_cap, load
        self.hidden_size = config.hidden_size
        inputs, self._outputs = _table_names(load.checkpoint, config)
        self.embedding = self.lm_head = self._table(load, self._outputs)
        if inputs != self._outputs:
            self.embedding = self._table(load, inputs)
        self.logits = load.backend.buffer((limits.sampled_tokens, self.size), "float32")

    def part_of_lm_head(self, token_ids: np.ndarray, precision: Precision) -> Matrix:
        return self._table(replace(self._load, precision=precision), self._outputs, token_ids)

    def _table(self, load: WeightLoader, name: str, rows: np.ndarray | None = None) -> Matrix:
        part = Projection(name.removesuffix(".weight"), self.size)
        part = part if rows is None else part._replace(kept=rows)
        return load.matrix([part], load.hidden_size, is_sensitive=True)
