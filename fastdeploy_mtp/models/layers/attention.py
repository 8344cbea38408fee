"""Grouped-query attention, of which multi-head and multi-query attention are the two extremes."""

from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.backend import Activation, Norm, Rows, filled_buffer
from fastdeploy_mtp.models.layers.block_output import BlockOutput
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
    window: int | None = None
    has_sinks: bool = False
    has_output_gate: bool = False  # A sigmoid of the input weighs each channel of the result.
    has_v_norm: bool = False  # like qk_norm, with no gain
    k_eq_v: bool = False  # V is K as it was before its norm and RoPE.
    kv_source: str | None = None  # the prefix of an earlier layer, whose cache this one only reads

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
    def kv_read(self) -> KVCacheSpec:
        shape = self.num_kv_heads, self.head_dim, self.rotary
        return KVCacheSpec(*shape, None, self.score_scale, self.window)

    @property
    def kv_cache(self) -> KVCacheSpec | None:
        return None if self.kv_source else self.kv_read

    def check_tensor_parallel(self, size: int) -> None:
        check_enough(size, self.num_heads, "attention heads")

    def build(
        self, load: WeightLoader, prefix: str, space: Workspace, x: BlockInput, out: BlockOutput
    ) -> Mixer:
        return Attention(self, load, prefix, space, x, out)


class Attention:
    def __init__(
        self,
        spec: AttentionSpec,
        load: WeightLoader,
        prefix: str,
        space: Workspace,
        x: BlockInput,
        out: BlockOutput,
    ) -> None:
        backend, name, order = load.backend, f"{prefix}.self_attn", spec.kv_read.key_order
        self._backend, self._spec, self._x, self._out = backend, spec, x, out
        heads = load.shard.heads(spec.num_heads, spec.num_kv_heads)
        queries, keys = (channels(each, spec.head_dim) for each in heads)
        parts = [Projection(f"{name}.q_proj", spec.query_size, order, queries)]
        if spec.kv_source:
            self._cache, kv_heads = space.cache_of(spec.kv_source), 0
        else:
            self._cache, kv_heads = (
                space.add_cache(prefix, spec.kv_read, heads.keys),
                len(heads.keys),
            )
            parts += [
                Projection(f"{name}.k_proj", spec.kv_size, order, keys),
                Projection(f"{name}.{'k' if spec.k_eq_v else 'v'}_proj", spec.kv_size, None, keys),
            ]
        self._to_qkv = load.matrices(parts, x.width, spec.qkv_bias)
        self._head_norm = _head_norm(spec, load, name, len(heads.queries), kv_heads)
        self._to_gates = self._sinks = None
        if spec.has_output_gate:
            gates = [Projection(f"{name}.gate_proj", spec.query_size, None, queries)]
            self._to_gates = load.matrix(gates, x.width, spec.qkv_bias)
        if spec.has_sinks:
            sinks = load.floats(f"{name}.sinks", spec.num_heads)[channels(heads.queries, 1)]
            self._sinks = filled_buffer(backend, sinks)
        output = [Projection(f"{name}.o_proj", load.hidden_size)]
        self._output = load.matrix(output, spec.query_size, spec.output_bias, kept_inputs=queries)

        self._rope = space.rope(spec.rotary)
        self._query_scales = space.query_scales(spec.rotary)
        self._query_size = size = len(heads.queries) * spec.head_dim
        self._qkv, self._attended, self._gates, self._query_scale = space.borrow(
            size + 2 * kv_heads * spec.head_dim, size, size if spec.has_output_gate else 1, 1
        )

    def update_cache(self, rows: Rows) -> None:
        backend, x, cache = self._backend, self._x, self._cache
        for matrix, first in self._to_qkv:
            backend.linear(rows.count, x.states, matrix, self._qkv, norm=x.norm, first_column=first)
        if self._head_norm:
            backend.norm_heads(rows.count, self._qkv, self._head_norm)
        rows, table = self._rope(cache.view_of(rows))
        if self._spec.kv_source:
            backend.rotate(rows, self._qkv, table, self._spec.head_dim)
        else:
            backend.rope_and_cache(rows, self._qkv, table, cache.blocks)

    def forward(self, rows: Rows) -> None:
        backend, count, cache, attended = self._backend, rows.count, self._cache, self._attended
        if self._query_scales is not None:
            backend.gather_rows(count, self._query_scales, rows.positions, self._query_scale)
            backend.scale_rows(count, self._qkv, self._query_scale, self._query_size)
        backend.attention(cache.view_of(rows), self._qkv, cache.blocks, attended, self._sinks)
        if self._to_gates is not None:
            backend.linear(count, self._x.states, self._to_gates, self._gates, norm=self._x.norm)
            backend.gate(count, self._gates, Activation.SIGMOID, attended, attended)
        self._out.add_product(count, attended, self._output)


def _head_norm(
    spec: AttentionSpec, load: WeightLoader, name: str, heads: int, kv_heads: int
) -> Norm | None:
    """One norm for the heads of Q, K and V, as far as they have one."""
    if not spec.qk_norm:
        return None
    gains, order = [], spec.kv_read.key_order
    for part, count in (("q", heads), ("k", kv_heads)):
        if count:
            gains += [spec.qk_norm.gain(load, f"{name}.{part}_norm", spec.head_dim)[order]] * count
    gains += [np.ones(spec.head_dim, np.float32)] * kv_heads * spec.has_v_norm
    return Norm(filled_buffer(load.backend, np.array(gains)), spec.qk_norm.epsilon)
