"""Grouped-query attention, of which multi-head and multi-query attention are the two extremes."""

from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.backend import Norm, Rows, filled_buffer
from fastdeploy_mtp.models.layers.decoder_layer import BlockInput, Mixer
from fastdeploy_mtp.models.layers.kv_cache import KVCacheSpec
from fastdeploy_mtp.models.layers.norm import RMSNormSpec
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace
from fastdeploy_mtp.models.rope import Rotary
from fastdeploy_mtp.models.sharding import channels, check_enough


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary: Rotary
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: RMSNormSpec | None = None  # of each head, before RoPE
    score_scale: float | None = None  # The default is 1 / sqrt(head_dim).

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even")
        self.rotary.check_fits(self.head_dim)

    @property
    def query_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def kv_cache(self) -> KVCacheSpec:
        return KVCacheSpec(self.num_kv_heads, self.head_dim, self.rotary, None, self.score_scale)

    def check_tensor_parallel(self, size: int) -> None:
        check_enough(size, self.num_heads, "attention heads")

    def build(self, load: WeightLoader, prefix: str, space: Workspace, x: BlockInput) -> Mixer:
        return Attention(self, load, prefix, space, x)


class Attention:
    def __init__(
        self, spec: AttentionSpec, load: WeightLoader, prefix: str, space: Workspace, x: BlockInput
    ) -> None:
        name, order = f"{prefix}.self_attn", spec.kv_cache.key_order
        self._backend, self._space, self._x = load.backend, space, x
        heads = load.shard.heads(spec.num_heads, spec.num_kv_heads)
        queries, keys = (channels(each, spec.head_dim) for each in heads)
        parts = [
            Projection(f"{name}.q_proj", spec.query_size, order, queries),
            Projection(f"{name}.k_proj", spec.kv_size, order, keys),
            Projection(f"{name}.v_proj", spec.kv_size, None, keys),
        ]
        self._to_qkv = load.matrix(parts, x.width, spec.qkv_bias)
        self._qk_norm = None
        if spec.qk_norm:
            both = [load.gain(f"{name}.{part}_norm", spec.head_dim)[order] for part in "qk"]
            gains = np.repeat(both, [len(heads.queries), len(heads.keys)], 0)
            self._qk_norm = Norm(filled_buffer(load.backend, gains), spec.qk_norm.epsilon)
        output = [Projection(f"{name}.o_proj", load.hidden_size)]
        self._output = load.matrix(output, spec.query_size, spec.output_bias, kept_inputs=queries)

        self._rope_table = space.rope_table(spec.rotary)
        self._cache = space.add_cache(prefix, spec.kv_cache, heads.keys)
        query_size, kv_size = (len(each) * spec.head_dim for each in heads)
        self._qkv, self._attended = space.borrow(query_size + 2 * kv_size, query_size)

    def update_cache(self, rows: Rows) -> None:
        backend, x = self._backend, self._x
        backend.linear(rows.count, x.states, self._to_qkv, self._qkv, norm=x.norm)
        if self._qk_norm:
            backend.norm_heads(rows.count, self._qkv, self._qk_norm)
        backend.rope_and_cache(rows, self._qkv, self._rope_table, self._cache.blocks)

    def forward(self, rows: Rows) -> None:
        backend, space = self._backend, self._space
        backend.attention(rows, self._qkv, self._cache.blocks, self._attended)
        backend.linear(rows.count, self._attended, self._output, space.update, accumulate=True)
        space.apply_update(rows.count)
