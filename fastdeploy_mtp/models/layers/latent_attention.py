"""Multi-head latent attention (MLA), which caches one short vector for all heads' K and V."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.backend import Latent, Norm, Rows, filled_buffer
from fastdeploy_mtp.models.layers.block_output import BlockOutput
from fastdeploy_mtp.models.layers.decoder_layer import BlockInput, Mixer
from fastdeploy_mtp.models.layers.kv_cache import KVCacheSpec
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace
from fastdeploy_mtp.models.rope import Rotary
from fastdeploy_mtp.models.sharding import channels, check_enough

_LATENT_NORM_EPSILON = 1e-6  # whatever the config says, as in transformers


@dataclass(frozen=True)
class LatentAttentionSpec:
    num_heads: int
    query_rank: int | None
    kv_rank: int
    rotary: Rotary
    unrotated_dim: int  # of a head of Q or K
    value_dim: int
    score_scale: float
    bias: bool = False

    def __post_init__(self) -> None:
        if self.kv_cache.head_dim % 2:
            raise ValueError("kv_lora_rank plus qk_rope_head_dim must be even")
        self.rotary.check_fits(self.kv_cache.head_dim)

    @property
    def kv_cache(self) -> KVCacheSpec:
        latent = Latent(self.kv_rank, self.score_scale)
        return KVCacheSpec(1, self.rotary.dim + self.kv_rank, self.rotary, latent)

    def check_tensor_parallel(self, size: int) -> None:
        check_enough(size, self.num_heads, "attention heads")

    def build(
        self, load: WeightLoader, prefix: str, space: Workspace, x: BlockInput, out: BlockOutput
    ) -> Mixer:
        return LatentAttention(self, load, prefix, space, x, out)


class LatentAttention:
    """K and V are never expanded: the query and the result go through their matrices instead."""

    def __init__(
        self,
        spec: LatentAttentionSpec,
        load: WeightLoader,
        prefix: str,
        space: Workspace,
        x: BlockInput,
        out: BlockOutput,
    ) -> None:
        backend, name, cached = load.backend, f"{prefix}.self_attn", spec.kv_cache
        own, kv_heads = load.shard.heads(spec.num_heads, cached.num_kv_heads)
        heads = len(own)
        self._backend, self._x, self._out = backend, x, out
        self._rotated_dim = spec.rotary.dim
        self._query_dim = spec.rotary.dim + spec.unrotated_dim

        def latent_norm(part: str, *gain_shape: int) -> Norm:
            gain = load.gain(f"{name}.{part}_a_layernorm", gain_shape[-1]).reshape(gain_shape)
            return Norm(filled_buffer(backend, gain), _LATENT_NORM_EPSILON)

        to_key = Projection(f"{name}.kv_a_proj_with_mqa", cached.head_dim, cached.key_order)
        self._to_key = load.matrix([to_key], x.width, spec.bias)
        self._key_norm = latent_norm("kv", 1, spec.kv_rank)

        self._narrow, self._query_norm, part = None, x.norm, "q"
        if spec.query_rank:
            narrow = Projection(f"{name}.q_a_proj", spec.query_rank)
            self._narrow = load.matrix([narrow], x.width, spec.bias)
            self._query_norm, part = latent_norm("q", spec.query_rank), "q_b"
        order = spec.rotary.channel_order(self._query_dim, rotates_last=True)
        kept = channels(own, self._query_dim)
        to_query = Projection(f"{name}.{part}_proj", spec.num_heads * self._query_dim, order, kept)
        self._to_query = load.matrix([to_query], spec.query_rank or x.width)

        width = spec.unrotated_dim + spec.value_dim
        expand = Projection(f"{name}.kv_b_proj", spec.num_heads * width, None, channels(own, width))
        by_head = load.weight([expand], spec.kv_rank).reshape(heads, -1, spec.kv_rank)
        keys, values = np.split(by_head, [spec.unrotated_dim], 1)
        self._absorb = backend.matrix_stack(self._absorbing(keys), heads, bits=load.precision.fine)
        self._to_values = backend.matrix_stack(iter(values), heads, bits=load.precision.fine)
        output = [Projection(f"{name}.o_proj", load.hidden_size)]
        inputs, kept = spec.num_heads * spec.value_dim, channels(own, spec.value_dim)
        self._output = load.matrix(output, inputs, spec.bias, kept_inputs=kept)

        self._rope_table = space.rope_table(spec.rotary)
        self._cache = space.add_cache(prefix, cached, kv_heads)
        self._heads = space.every_head(heads)
        per_head = self._query_dim, cached.head_dim, spec.kv_rank, spec.value_dim
        self._key, self._narrowed, self._query, self._absorbed, self._attended, self._values = (
            space.borrow(cached.head_dim, spec.query_rank or 1, *(heads * n for n in per_head))
        )

    def _absorbing(self, to_keys: np.ndarray) -> Iterator[np.ndarray]:
        """Each takes a head's query to the cache's channels, and passes its rotated part on."""
        rotated = self._rotated_dim
        for to_key in to_keys:
            matrix = np.eye(rotated + to_key.shape[1], self._query_dim, dtype=np.float32)
            matrix[rotated:, rotated:] = to_key.T
            yield matrix

    def update_cache(self, rows: Rows) -> None:
        backend, x = self._backend, self._x
        backend.linear(rows.count, x.states, self._to_key, self._key, norm=x.norm)
        backend.norm_heads(rows.count, self._key, self._key_norm, self._rotated_dim)
        backend.rope_and_cache(rows, self._key, self._rope_table, self._cache.blocks)

    def forward(self, rows: Rows) -> None:
        backend, count, source = self._backend, rows.count, self._x.states
        if self._narrow is not None:
            backend.linear(count, source, self._narrow, self._narrowed, norm=self._x.norm)
            source = self._narrowed
        backend.linear(count, source, self._to_query, self._query, norm=self._query_norm)
        backend.rotate(rows, self._query, self._rope_table, self._query_dim)
        backend.grouped_linear(count, self._query, self._absorb, self._heads, self._absorbed)
        backend.attention(rows, self._absorbed, self._cache.blocks, self._attended)
        backend.grouped_linear(count, self._attended, self._to_values, self._heads, self._values)
        self._out.add_product(count, self._values, self._output)
