"""The tables of a published drafter. It borrows from the target whichever its files lack."""

import numpy as np

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.vocabulary import Vocabulary


class DraftVocabulary:
    def __init__(self, load: WeightLoader, target: Vocabulary) -> None:
        checkpoint, size = load.checkpoint, load.hidden_size
        self.embedding, self.lm_head = target.embedding, target.lm_head
        if stored := checkpoint.tensors.get("embed_tokens.weight"):
            self.embedding = load.matrix([Projection("embed_tokens", stored.shape[0])], size)
        self.token_ids = np.arange(target.size, dtype=np.int32)
        """For each column of the logits."""
        if stored := checkpoint.tensors.get("lm_head.weight"):
            self.lm_head = load.matrix([Projection("lm_head", stored.shape[0])], size)
            self.token_ids = np.arange(stored.shape[0], dtype=np.int32)
        if "d2t" in checkpoint.tensors:
            self.token_ids += checkpoint.tensor("d2t", len(self.token_ids), dtypes=("I64", "I32"))
        if not 0 <= self.token_ids.min() <= self.token_ids.max() < target.size:
            raise InputError(f"the drafter in {checkpoint.folder} has tokens that this model lacks")
