"""A whole model that has been loaded to draft for another."""

from pathlib import Path
from typing import NamedTuple

from fastdeploy_mtp.models.decoder import Decoder
from fastdeploy_mtp.models.rows import Limits

# A request's drafts take this many slots after its tokens: half for one path, half for the others.
DRAFT_SLOTS = 64
STATES_PER_REQUEST = 2  # the one after its tokens, and one for drafting passes to write


class DraftModel(NamedTuple):
    decoder: Decoder
    limits: Limits
    num_blocks: int  # Layers with a window have as many, and use the same tables.
    caches_prefixes: bool
    tokenizer_folder: Path
    target_tokenizer_folder: Path
    target_vocab_size: int
