"""A model's architecture, in the same terms for every family. Nothing here needs Paddle."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from fastdeploy_mtp.backend import CacheShape, Latent, Routing
from fastdeploy_mtp.models.rope import Rope
from fastdeploy_mtp.quantization.settings import Quantization

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class LayerShape:
    """It is part of a trained head's format."""

    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    rms_norm_eps: float = 1e-6
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even")

    @property
    def query_size(self) -> int:
        return self.num_attention_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_key_value_heads * self.head_dim


@dataclass(frozen=True)
class LowRank:
    """Latent attention makes every head's K and V from one short vector, and caches that."""

    query_rank: int | None
    kv_rank: int
    unrotated_dim: int
    value_dim: int
    score_scale: float


@dataclass(frozen=True)
class AttentionConfig:
    shape: LayerShape
    rope: Rope
    rotated_dim: int
    interleaved: bool = False  # RoPE pairs neighbouring channels, not the two halves.
    qk_norm: bool = False
    low_rank: LowRank | None = None

    def __post_init__(self) -> None:
        if self.rotated_dim % 2 or not 0 < self.rotated_dim <= self.shape.head_dim:
            raise ValueError(f"RoPE cannot turn {self.rotated_dim} channels of a head")

    def cache_shape(self, block_size: int) -> CacheShape:
        latent = Latent(self.low_rank.kv_rank, self.low_rank.score_scale) if self.low_rank else None
        return CacheShape(self.shape.num_key_value_heads, self.shape.head_dim, block_size, latent)

    def rope_table(self, positions: int) -> np.ndarray:
        return self.rope.table(positions, self.rotated_dim)

    def channel_order(self, head_dim: int) -> np.ndarray:
        """The checkpoint's channel for each of ours, in a head of Q or K.

        The kernels turn a head's leading channels, by halves. No score depends on the order.
        """
        channels = np.roll(np.arange(head_dim), self.rotated_dim if self.low_rank else 0)
        if self.interleaved:
            channels[: self.rotated_dim] = channels[: self.rotated_dim].reshape(-1, 2).T.flatten()
        return channels

    @property
    def key_order(self) -> np.ndarray:
        return self.channel_order(self.shape.head_dim)


@dataclass(frozen=True)
class Experts:
    layers: Container[int]  # The others are dense.
    count: int
    per_token: int
    size: int
    routing: Routing
    num_shared: int = 0
    bias_name: str | None = None
    bias_is_row: bool = False

    def __post_init__(self) -> None:
        groups, chosen = self.routing.groups, self.routing.chosen_groups
        if self.count % groups or chosen > groups or (groups > 1 and self.count < 2 * groups):
            raise ValueError(
                f"{self.count} experts cannot form {groups} groups to pick {chosen} of"
            )
        if self.per_token > (competing := self.count // groups * chosen):
            raise ValueError(f"a token cannot take {self.per_token} of {competing} experts")


@dataclass(frozen=True)
class HeadLayout:
    """The names of an MTP head's parts, and how they are joined."""

    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    norm: str
    all_layers: tuple[str, ...] = ()  # Every MTP tensor of a checkpoint begins with one of these.
    hidden_first: bool = False
    precedes_final_norm: bool = False  # It takes the target's state from before that.
    attends_to_joined: bool = False  # Q, K and V do not pass through the projection.
    has_experts: bool = False


@dataclass(frozen=True)
class ModelConfig:
    attention: AttentionConfig
    experts: Experts | None
    native_head: HeadLayout | None
    declared_mtp_layers: int
    quantization: Quantization
    num_hidden_layers: int
    vocab_size: int
    max_position_embeddings: int
    tie_word_embeddings: bool

    @property
    def layer(self) -> LayerShape:
        return self.attention.shape


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}"


def layer_of(tensor_name: str, num_layers: int) -> int | None:
    found = re.match(r"model\.layers\.([0-9]{1,9})\.", tensor_name)
    return int(found[1]) if found and int(found[1]) < num_layers else None
