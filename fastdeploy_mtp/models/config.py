"""A model's architecture, in the same terms for every family. Nothing here needs Paddle."""

from dataclasses import dataclass, field

from fastdeploy_mtp.formats.tensor_layout import TensorLayout
from fastdeploy_mtp.models.layers.decoder_layer import LayerSpec
from fastdeploy_mtp.models.layers.gated_delta import GatedDeltaSpec
from fastdeploy_mtp.models.layers.gemma_layer import MlpAndExpertsSpec
from fastdeploy_mtp.models.layers.kv_cache import KVCacheSpec
from fastdeploy_mtp.models.layers.moe import MoeSpec
from fastdeploy_mtp.models.layers.norm import RMSNormSpec
from fastdeploy_mtp.quantization.settings import Quantization


@dataclass(frozen=True)
class MtpSpec:
    """An MTP head: its one decoder layer, and the names of its tensors in the checkpoint."""

    layer: LayerSpec
    layer_name: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    norm: str
    prefixes: tuple[str, ...] = ()  # Every MTP tensor of a checkpoint begins with one of these.
    hidden_first: bool = False  # The projection takes the hidden state, and then the embedding.
    precedes_final_norm: bool = False  # It takes the target's hidden state from before that norm.
    attends_to_joined: bool = False  # Q, K and V are made from the projection's input.


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of a dense MLP, which a trained head copies
    layers: tuple[LayerSpec, ...]
    final_norm: RMSNormSpec
    tie_word_embeddings: bool
    max_position_embeddings: int
    mtp: MtpSpec | None  # where the family keeps its MTP layer, if it has one
    declared_mtp_layers: int
    quantization: Quantization
    tensor_layout: TensorLayout = field(default_factory=TensorLayout)
    embedding_scale: float = 1.0
    logit_soft_cap: float | None = None
    per_layer_input_size: int = 0  # Each layer takes an embedding of its own, of this size.

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layers)

    @property
    def kv_caches(self) -> list[KVCacheSpec]:
        return [cache for layer in self.layers if (cache := layer.mixer.kv_cache)]

    @property
    def window(self) -> int | None:
        """All layers that have one have the same."""
        return next((cache.window for cache in self.kv_caches if cache.window), None)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, MoeSpec | MlpAndExpertsSpec) for layer in self.layers)

    @property
    def has_states(self) -> bool:
        return any(isinstance(layer.mixer, GatedDeltaSpec) for layer in self.layers)
