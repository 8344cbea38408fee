"""A decoder layer: norm, mixer, norm, MLP. Targets and MTP heads are both built from it.

The mixer is the block that lets tokens see each other, such as attention. The residual stream
lives in the Workspace, and each block adds its result to it through a BlockOutput.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fastdeploy_mtp.backend import Buffer, Norm, Rows
from fastdeploy_mtp.models.layers.block_output import BlockOutput
from fastdeploy_mtp.models.layers.kv_cache import KVCacheSpec
from fastdeploy_mtp.models.layers.norm import RMSNormSpec
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace


class BlockInput(NamedTuple):
    """A block applies the norm itself, so that a back end can fuse it into the first product."""

    states: Buffer
    width: int
    norm: Norm | None


class Mixer(Protocol):
    def update_cache(self, rows: Rows) -> None:
        """Stores what later tokens need from these. An MTP head does only this for most tokens."""

    def forward(self, rows: Rows) -> None:
        """Follows update_cache(), for the same tokens or the first few of them."""


class MixerSpec(Protocol):
    @property
    def kv_cache(self) -> KVCacheSpec | None: ...

    def check_tensor_parallel(self, size: int) -> None: ...

    def build(
        self, load: WeightLoader, prefix: str, space: Workspace, x: BlockInput, out: BlockOutput
    ) -> Mixer: ...


class FeedForward(Protocol):
    def forward(self, count: Buffer) -> None: ...


class FeedForwardSpec(Protocol):
    def check_tensor_parallel(self, size: int) -> None: ...

    def build(
        self, load: WeightLoader, prefix: str, space: Workspace, norm: Norm, out: BlockOutput
    ) -> FeedForward: ...


class DecoderLayer(NamedTuple):
    mixer: Mixer
    feed_forwards: tuple[FeedForward, ...]  # the MLP, and whatever a family adds after it

    def forward(self, rows: Rows) -> None:
        self.mixer.update_cache(rows)
        self.finish(rows)

    def finish(self, rows: Rows) -> None:
        """All but update_cache()."""
        self.mixer.forward(rows)
        for block in self.feed_forwards:
            block.forward(rows.count)


@dataclass(frozen=True)
class LayerSpec:
    input_norm: RMSNormSpec
    mixer: MixerSpec
    post_attention_norm: RMSNormSpec
    mlp: FeedForwardSpec

    def check_tensor_parallel(self, size: int) -> None:
        self.mixer.check_tensor_parallel(size)
        self.mlp.check_tensor_parallel(size)

    def build(
        self, load: WeightLoader, prefix: str, space: Workspace, x: BlockInput | None = None
    ) -> DecoderLayer:
        """`prefix` begins its tensors' names. `x` replaces the residual as the mixer's input."""
        if x is None:
            input_norm = self.input_norm.build(load, f"{prefix}.input_layernorm")
            x = BlockInput(space.residual, load.hidden_size, input_norm)
        out = BlockOutput(load, space)
        mixer = self.mixer.build(load, prefix, space, x, out)
        norm = self.post_attention_norm.build(load, f"{prefix}.post_attention_layernorm")
        return DecoderLayer(mixer, (self.mlp.build(load, prefix, space, norm, out),))
