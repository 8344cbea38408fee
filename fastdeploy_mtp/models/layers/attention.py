"""A layer's first block, which adds attention's result to the residual."""

from collections.abc import Iterator

import numpy as np

from fastdeploy_mtp.backend import Buffer, KVCache, Norm, Rows, filled_buffer
from fastdeploy_mtp.models.layers.parts import Projection, WeightLoader, Workspace
from fastdeploy_mtp.models.sharding import channels

_LATENT_NORM_EPSILON = 1e-6  # whatever the config says, as in transformers


class GroupedQueryAttention:
    def __init__(
        self, load: WeightLoader, prefix: str, space: Workspace, joined: Buffer | None
    ) -> None:
        """Given `joined`, it reads that, twice as wide as the residual and already normalised."""
        config, name = load.attention, f"{prefix}.self_attn"
        shape, order = config.shape, config.key_order
        self._backend, self._space = load.backend, space
        self._input = joined or space.residual
        self._norm = None if joined else load.norm(f"{prefix}.input_layernorm")
        heads = load.shard.heads(shape)
        queries, keys = (channels(each, shape.head_dim) for each in heads)
        parts = [
            Projection(f"{name}.q_proj", shape.query_size, order, queries),
            Projection(f"{name}.k_proj", shape.kv_size, order, keys),
            Projection(f"{name}.v_proj", shape.kv_size, None, keys),
        ]
        self._to_qkv = load.matrix(parts, shape.hidden_size * (2 if joined else 1), shape.qkv_bias)
        self._qk_norm = None
        if config.qk_norm:
            both = [load.gain(f"{name}.{part}_norm", shape.head_dim)[order] for part in "qk"]
            gains = np.repeat(both, [len(heads.queries), len(heads.keys)], 0)
            self._qk_norm = Norm(filled_buffer(load.backend, gains), shape.rms_norm_eps)
        output = [Projection(f"{name}.o_proj", shape.hidden_size)]
        self._output = load.matrix(output, shape.query_size, shape.output_bias, kept_inputs=queries)
        query_size, kv_size = (len(each) * shape.head_dim for each in heads)
        self._qkv, self._attended = space.borrow(query_size + 2 * kv_size, query_size)

    def store_kv(self, rows: Rows, cache: KVCache) -> None:
        """All that a row needs if only its K and V are wanted."""
        backend = self._backend
        backend.linear(rows.count, self._input, self._to_qkv, self._qkv, norm=self._norm)
        if self._qk_norm:
            backend.norm_heads(rows.count, self._qkv, self._qk_norm)
        backend.rope_and_cache(rows, self._qkv, self._space.rope_table, cache)

    def attend(self, rows: Rows, cache: KVCache) -> None:
        backend, space = self._backend, self._space
        backend.attention(rows, self._qkv, cache, self._attended)
        backend.linear(rows.count, self._attended, self._output, space.update, accumulate=True)
        space.apply_update(rows.count)


class LatentAttention:
    """K and V are never expanded: the query and the result go through their matrices instead."""

    def __init__(self, load: WeightLoader, prefix: str, space: Workspace) -> None:
        config, backend, name = load.attention, load.backend, f"{prefix}.self_attn"
        shape, sizes = config.shape, config.low_rank
        assert sizes
        hidden, all_heads = shape.hidden_size, shape.num_attention_heads
        own = load.shard.heads(shape).queries
        heads = len(own)
        self._backend, self._space = backend, space
        self._rotated_dim = config.rotated_dim
        self._query_dim = config.rotated_dim + sizes.unrotated_dim

        def latent_norm(part: str, *gain_shape: int) -> Norm:
            gain = load.gain(f"{name}.{part}_a_layernorm", gain_shape[-1]).reshape(gain_shape)
            return Norm(filled_buffer(backend, gain), _LATENT_NORM_EPSILON)

        self._norm = load.norm(f"{prefix}.input_layernorm")
        to_key = Projection(f"{name}.kv_a_proj_with_mqa", shape.head_dim, config.key_order)
        self._to_key = load.matrix([to_key], hidden, shape.qkv_bias)
        self._key_norm = latent_norm("kv", 1, sizes.kv_rank)

        self._narrow, self._query_norm, part = None, self._norm, "q"
        if sizes.query_rank:
            narrow = Projection(f"{name}.q_a_proj", sizes.query_rank)
            self._narrow = load.matrix([narrow], hidden, shape.qkv_bias)
            self._query_norm, part = latent_norm("q", sizes.query_rank), "q_b"
        order = config.channel_order(self._query_dim)
        kept = channels(own, self._query_dim)
        to_query = Projection(f"{name}.{part}_proj", all_heads * self._query_dim, order, kept)
        self._to_query = load.matrix([to_query], sizes.query_rank or hidden)

        width = sizes.unrotated_dim + sizes.value_dim
        expand = Projection(f"{name}.kv_b_proj", all_heads * width, None, channels(own, width))
        by_head = load.weight([expand], sizes.kv_rank).reshape(heads, -1, sizes.kv_rank)
        keys, values = np.split(by_head, [sizes.unrotated_dim], 1)
        self._absorb = backend.matrix_stack(self._absorbing(keys), heads, bits=load.precision.fine)
        self._to_values = backend.matrix_stack(iter(values), heads, bits=load.precision.fine)
        output = [Projection(f"{name}.o_proj", hidden)]
        inputs, kept = all_heads * sizes.value_dim, channels(own, sizes.value_dim)
        self._output = load.matrix(output, inputs, shape.output_bias, kept_inputs=kept)

        self._heads = space.every_head(heads)
        per_head = self._query_dim, shape.head_dim, sizes.kv_rank, sizes.value_dim
        self._key, self._narrowed, self._query, self._absorbed, self._attended, self._values = (
            space.borrow(shape.head_dim, sizes.query_rank or 1, *(heads * n for n in per_head))
        )

    def _absorbing(self, to_keys: np.ndarray) -> Iterator[np.ndarray]:
        """Each takes a head's query to the cache's channels, and passes its rotated part on."""
        rotated = self._rotated_dim
        for to_key in to_keys:
            matrix = np.eye(rotated + to_key.shape[1], self._query_dim, dtype=np.float32)
            matrix[rotated:, rotated:] = to_key.T
            yield matrix

    def store_kv(self, rows: Rows, cache: KVCache) -> None:
        backend, space = self._backend, self._space
        backend.linear(rows.count, space.residual, self._to_key, self._key, norm=self._norm)
        backend.norm_heads(rows.count, self._key, self._key_norm, self._rotated_dim)
        backend.rope_and_cache(rows, self._key, space.rope_table, cache)

    def attend(self, rows: Rows, cache: KVCache) -> None:
        backend, count, residual = self._backend, rows.count, self._space.residual
        source = residual
        if self._narrow is not None:
            backend.linear(count, residual, self._narrow, source := self._narrowed, norm=self._norm)
        backend.linear(count, source, self._to_query, self._query, norm=self._query_norm)
        backend.rotate(rows, self._query, self._space.rope_table, self._query_dim)
        backend.grouped_linear(count, self._query, self._absorb, self._heads, self._absorbed)
        backend.attention(rows, self._absorbed, cache, self._attended)
        backend.grouped_linear(count, self._attended, self._to_values, self._heads, self._values)
        backend.linear(count, self._values, self._output, self._space.update, accumulate=True)
        self._space.apply_update(count)
