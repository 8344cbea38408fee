"""The decoder layer that targets and MTP heads are built from."""

from fastdeploy_mtp.backend import Buffer
from fastdeploy_mtp.models.config import Experts
from fastdeploy_mtp.models.layers.attention import GroupedQueryAttention, LatentAttention
from fastdeploy_mtp.models.layers.feed_forward import Dense, MixtureOfExperts
from fastdeploy_mtp.models.layers.parts import WeightLoader, Workspace


class DecoderLayer:
    def __init__(
        self,
        load: WeightLoader,
        prefix: str,
        space: Workspace,
        experts: Experts | None,
        joined: Buffer | None = None,
    ) -> None:
        """`prefix` begins the names of all the layer's tensors, and names its KV scales."""
        self.attention = (
            LatentAttention(load, prefix, space)
            if load.attention.low_rank
            else GroupedQueryAttention(load, prefix, space, joined)
        )
        self.feed_forward = (
            MixtureOfExperts(load, prefix, space, experts)
            if experts
            else Dense(load, prefix, space)
        )
