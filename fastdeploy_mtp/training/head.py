"""The MTP head in stock Paddle ops, for autograd. models/mtp_head.py serves the same function."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import paddle
from paddle.nn import functional

from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.rope import Rope

_INIT_STD = 0.02


@dataclass(frozen=True)
class Unroll:
    """Chats laid end to end. A chain of drafts starts from each of the `start_rows`."""

    hidden: paddle.Tensor
    embeddings: paddle.Tensor  # of each row's next token
    positions: np.ndarray
    lengths: list[int]
    start_rows: np.ndarray
    starts_per_chat: list[int]
    later_embeddings: list[paddle.Tensor]  # per further depth, the token that each chain is fed


class TrainableHead:
    def __init__(self, model: ModelConfig, output_gain: np.ndarray, context: int) -> None:
        self.shape = shape = dataclasses.replace(
            model.layer, qkv_bias=False, output_bias=False, mlp_bias=False
        )
        self.rope_theta = model.rope.rope_theta
        self._rope = Rope(self.rope_theta).table(context, shape.head_dim)
        rng, size = np.random.default_rng(0), shape.hidden_size

        def matrix(inputs: int, outputs: int, std: float = _INIT_STD) -> np.ndarray:
            return rng.normal(0, std, (inputs, outputs))

        initial = {
            "embedding_norm": np.ones(size),
            "hidden_norm": np.ones(size),
            # Passing the hidden state through starts the head among the target's own states.
            "projection": matrix(2 * size, size, _INIT_STD / 4) + np.eye(2 * size, size, -size) / 2,
            "attention_norm": np.ones(size),
            "qkv": matrix(size, shape.query_size + 2 * shape.kv_size),
            "output": matrix(shape.query_size, size, _INIT_STD / 10),
            "mlp_norm": np.ones(size),
            "gate_up": matrix(size, 2 * shape.intermediate_size),
            "down": matrix(shape.intermediate_size, size, _INIT_STD / 10),
            "norm": output_gain,
        }
        self.parameters = {
            name: paddle.to_tensor(value, "float32", stop_gradient=False)
            for name, value in initial.items()
        }

    def export(self) -> dict[str, np.ndarray]:
        """The weights under their stored names, matrices as [outputs, inputs]."""
        own = {name: value.numpy().T for name, value in self.parameters.items()}
        query_size, kv_size = self.shape.query_size, self.shape.kv_size
        query, key, value = np.split(own["qkv"], [query_size, query_size + kv_size])
        gate, up = np.split(own["gate_up"], 2)
        stored = {
            **{name: own[name] for name in ("embedding_norm", "hidden_norm", "projection", "norm")},
            "layer.input_layernorm": own["attention_norm"],
            "layer.self_attn.q_proj": query,
            "layer.self_attn.k_proj": key,
            "layer.self_attn.v_proj": value,
            "layer.self_attn.o_proj": own["output"],
            "layer.post_attention_layernorm": own["mlp_norm"],
            "layer.mlp.gate_proj": gate,
            "layer.mlp.up_proj": up,
            "layer.mlp.down_proj": own["down"],
        }
        return {f"{name}.weight": weight for name, weight in stored.items()}

    def unroll(self, batch: Unroll) -> Iterator[paddle.Tensor]:
        """Yields each depth's output states, one row per chain.

        As in serving, a draft sees the committed rows up to its chain's start, and its own chain.
        """
        starts = paddle.to_tensor(batch.start_rows)
        x = self._join(batch.embeddings, batch.hidden)
        queries, keys, values = self._qkv(x, batch.positions)
        committed = list(
            zip(keys.split(batch.lengths, 1), values.split(batch.lengths, 1), strict=True)
        )
        x, queries = x.index_select(starts), queries.index_select(starts, 1)
        hidden = self._finish(x, self._attend(batch, queries, committed, []))
        yield hidden

        chain: list[tuple[paddle.Tensor, paddle.Tensor]] = []
        for depth, embeddings in enumerate(batch.later_embeddings, 1):
            x = self._join(embeddings, hidden)
            queries, keys, values = self._qkv(x, batch.positions[batch.start_rows] + depth)
            chain.append((keys, values))
            hidden = self._finish(x, self._attend(batch, queries, committed, chain))
            yield hidden

    def _norm(self, x: paddle.Tensor, name: str) -> paddle.Tensor:
        scale = paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.shape.rms_norm_eps)
        return x * scale * self.parameters[name]

    def _join(self, embeddings: paddle.Tensor, hidden: paddle.Tensor) -> paddle.Tensor:
        parts = [self._norm(embeddings, "embedding_norm"), self._norm(hidden, "hidden_norm")]
        return paddle.concat(parts, -1) @ self.parameters["projection"]

    def _qkv(self, x: paddle.Tensor, positions: np.ndarray) -> list[paddle.Tensor]:
        """Each is [heads, rows, head_dim]."""
        shape = self.shape
        heads, kv_heads = shape.num_attention_heads, shape.num_key_value_heads
        qkv = self._norm(x, "attention_norm") @ self.parameters["qkv"]
        qkv = qkv.reshape([len(positions), -1, shape.head_dim]).transpose([1, 0, 2])
        to_rotate, values = qkv.split([heads + kv_heads, kv_heads])
        cos, sin = map(paddle.to_tensor, np.split(self._rope[positions], 2, axis=1))
        first, second = to_rotate.split(2, -1)
        rotated = paddle.concat([first * cos - second * sin, second * cos + first * sin], -1)
        return [*rotated.split([heads, kv_heads]), values]

    def _attend(
        self,
        batch: Unroll,
        queries: paddle.Tensor,
        committed: list[tuple[paddle.Tensor, paddle.Tensor]],
        chain: list[tuple[paddle.Tensor, paddle.Tensor]],
    ) -> paddle.Tensor:
        kv_heads, dim = self.shape.num_key_value_heads, self.shape.head_dim
        group = self.shape.num_attention_heads // kv_heads
        queries = (queries * dim**-0.5).reshape([kv_heads, group, -1, dim])
        counts = batch.starts_per_chat
        own_scores = [(queries * keys.unsqueeze(1)).sum(-1, keepdim=True) for keys, _ in chain]
        own_by_chat = paddle.concat(own_scores, -1).split(counts, 2) if chain else []
        start_positions = np.split(batch.positions[batch.start_rows], np.cumsum(counts)[:-1])

        outputs, own_weights = [], []
        for chat, (query, (keys, values)) in enumerate(
            zip(queries.split(counts, 2), committed, strict=True)
        ):
            length = keys.shape[1]
            hidden_keys = np.arange(length) > start_positions[chat][:, None]
            scores = paddle.matmul(query.reshape([kv_heads, -1, dim]), keys, transpose_y=True)
            scores = scores.reshape([kv_heads, group, -1, length])
            scores += paddle.to_tensor(hidden_keys * np.float32(-1e9))
            if chain:
                both = functional.softmax(paddle.concat([scores, own_by_chat[chat]], -1))
                weights, own = both.split([length, len(chain)], -1)
                own_weights.append(own)
            else:
                weights = functional.softmax(scores)
            mixed = weights.reshape([kv_heads, -1, length]) @ values
            outputs.append(mixed.reshape([kv_heads, group, -1, dim]))

        attended = paddle.concat(outputs, 2)
        if chain:
            by_depth = paddle.concat(own_weights, 2).split(len(chain), -1)
            for weight, (_, values) in zip(by_depth, chain, strict=True):
                attended = attended + weight * values.unsqueeze(1)
        return attended.transpose([2, 0, 1, 3]).flatten(1)

    def _finish(self, x: paddle.Tensor, attended: paddle.Tensor) -> paddle.Tensor:
        x = x + attended @ self.parameters["output"]
        gate, up = (self._norm(x, "mlp_norm") @ self.parameters["gate_up"]).split(2, -1)
        return self._norm(x + (functional.silu(gate) * up) @ self.parameters["down"], "norm")
