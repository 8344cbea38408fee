"""Folders that `load_format="dummy"` makes into models of MiMo's kind, which has an MTP layer."""

import json
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


class Shape(NamedTuple):
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def bytes_per_token(self) -> int:
        """The bf16 weights that a step reads."""
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        per_layer = attention + 3 * self.intermediate_size
        return 2 * self.hidden_size * (self.num_hidden_layers * per_layer + self.vocab_size)

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        others = {"model_type": "mimo", "num_nextn_predict_layers": 1, "rope_theta": 640_000}
        others |= {"max_position_embeddings": 8192, "tie_word_embeddings": False}
        (folder / "config.json").write_text(json.dumps(self._asdict() | others))
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder


EIGHT_B = Shape(36, 4096, 12288, 32, 8, 151_936)
SMALL = Shape(4, 1024, 2816, 8, 2, 32_000)
NARROW = Shape(36, 64, 128, 2, 1, 256)  # It issues an 8B model's ops.
TINY = Shape(1, 64, 64, 2, 1, 256)
