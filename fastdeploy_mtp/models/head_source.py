"""A head that has been found and not yet loaded. A head drafts from the target's hidden states."""

from dataclasses import dataclass

from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.trained_head import TrainedHead
from fastdeploy_mtp.models.config import ModelConfig, MtpSpec


@dataclass(frozen=True)
class Eagle3Spec:
    head: MtpSpec
    hidden_size: int
    window: int | None
    norm_before_residual: bool
    norm_before_fc: bool  # one norm over all the target's states
    fc_norm: bool  # one norm for each
    norm_output: bool  # The next depth gets the state from after the last norm.


@dataclass(frozen=True)
class DFlashSpec:
    model: ModelConfig
    block_size: int  # the last real token, and then masks
    mask_token_id: int
    sample_from_anchor: bool  # Each row predicts the next position, and not its own.
    window_moves: bool  # with each row. Otherwise it is that of the block's first row.
    window_is_causal: bool
    full_attention_is_causal: bool
    output_multiplier: float

    @property
    def hidden_size(self) -> int:
        return self.model.hidden_size


@dataclass(frozen=True)
class HeadSource:
    spec: MtpSpec | ModelConfig | Eagle3Spec | DFlashSpec  # A ModelConfig is an assistant's.
    checkpoint: Checkpoint
    aux_layers: tuple[int, ...]  # the target's layers whose output it reads
    trained: TrainedHead | None = None

    @property
    def is_published_drafter(self) -> bool:
        """Those read the target's states as they are, with no norm, and keep 16-bit caches."""
        return isinstance(self.spec, Eagle3Spec | DFlashSpec)

    def can_be_split(self, ranks: int) -> bool:
        """A trained head has two attention heads. With more ranks, the first holds all of it."""
        if self.trained:
            return ranks <= self.trained.config.layer.num_attention_heads
        return not self.is_published_drafter
