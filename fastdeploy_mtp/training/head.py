"""The MTP head in stock Paddle ops, for autograd. models/mtp_head.py serves the same function."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle.nn import functional

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.trained_head import LayerShape, TrainedHead
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.rope import Rope

_INIT_STD = 0.02
_ATTENTION_HEADS = ("copying_qkv", "free_qkv")
_WIDEST_HEAD = 192
# So large that three quarters of a head's elements barely turn, and can match content at any range.
_ROPE_THETA = 1e13


@dataclass(frozen=True)
class Unroll:
    """Chats laid end to end. A chain of drafts starts from each of the `start_rows`."""

    hidden: paddle.Tensor
    aux: paddle.Tensor
    embeddings: paddle.Tensor  # of each row's next token
    positions: np.ndarray
    lengths: list[int]
    start_rows: np.ndarray
    starts_per_chat: list[int]
    later_embeddings: list[paddle.Tensor]  # per further depth, the token that each chain is fed


def choose_aux_layers(model: ModelConfig) -> tuple[int, ...]:
    """Those that end the first half and the third quarter."""
    count = model.num_hidden_layers
    return tuple(sorted({max(0, count // 2 - 1), max(0, 3 * count // 4 - 1)}))


def _head_shape(target: ModelConfig) -> LayerShape:
    """Two wide attention heads: one must carry enough of a token to copy it."""
    size = target.hidden_size
    dim = min(_WIDEST_HEAD, max(2, size // 6 * 2))
    heads = len(_ATTENTION_HEADS)
    return LayerShape(size, target.intermediate_size, heads, heads, dim, target.final_norm.epsilon)


class TrainableHead:
    def __init__(
        self,
        model: ModelConfig,
        output_gain: np.ndarray,
        context: int,
        aux_layers: Sequence[int] = (),
    ) -> None:
        self.aux_layers = tuple(aux_layers)
        self.shape = shape = _head_shape(model)
        self.rope_theta = _ROPE_THETA
        self._rope = Rope(self.rope_theta).table(context, shape.head_dim)
        rng, size = np.random.default_rng(0), shape.hidden_size

        def matrix(inputs: int, outputs: int, std: float = _INIT_STD) -> np.ndarray:
            return rng.normal(0, std, (inputs, outputs))

        initial = {
            # Passing the hidden state through starts the head among the target's own states.
            "projection": matrix(2 * size, size, _INIT_STD / 4) + np.eye(2 * size, size, -size) / 2,
            **{name: matrix(2 * size, 3 * shape.head_dim) for name in _ATTENTION_HEADS},
            "output": matrix(shape.query_size, size, _INIT_STD / 10),
            "gate_up": matrix(size, 2 * shape.intermediate_size),
            "down": matrix(shape.intermediate_size, size, _INIT_STD / 10),
            "norm": output_gain,
        }
        if aux_layers:
            initial["taps"] = np.zeros((len(aux_layers) * size, size))
        # Not trained: it evens out the channels, a few of which are far larger than the rest.
        self.aux_gain = paddle.ones([len(aux_layers) * size])
        self.parameters = {
            name: paddle.to_tensor(value, "float32", stop_gradient=False)
            for name, value in initial.items()
        }

    def export(self) -> dict[str, np.ndarray]:
        """The weights under their stored names, matrices as [outputs, inputs]."""
        own = {name: value.numpy().T for name, value in self.parameters.items()}
        by_head = [np.split(own[name], 3) for name in _ATTENTION_HEADS]
        query, key, value = map(np.concatenate, zip(*by_head, strict=True))
        # Gains ahead of a trained matrix would add nothing.
        unit_gain = np.ones(self.shape.hidden_size)
        gate, up = np.split(own["gate_up"], 2)
        stored = {
            "embedding_norm": unit_gain,
            "hidden_norm": unit_gain,
            "projection": own["projection"],
            "layer.self_attn.q_proj": query,
            "layer.self_attn.k_proj": key,
            "layer.self_attn.v_proj": value,
            "layer.self_attn.o_proj": own["output"],
            "layer.post_attention_layernorm": unit_gain,
            "layer.mlp.gate_proj": gate,
            "layer.mlp.up_proj": up,
            "layer.mlp.down_proj": own["down"],
            "norm": own["norm"],
        }
        for index, layer in enumerate(self.aux_layers):
            part = slice(index * len(unit_gain), (index + 1) * len(unit_gain))
            stored[f"taps.{layer}"] = own["taps"][:, part]
            stored[f"taps.{layer}.norm"] = self.aux_gain.numpy()[part]
        return {f"{name}.weight": weight for name, weight in stored.items()}

    def load(self, stored: TrainedHead) -> None:
        """The reverse of export()."""
        checkpoint, config, own = stored.checkpoint, stored.config, self.export()
        if (config.layer, config.rope_theta) != (self.shape, self.rope_theta):
            raise InputError(f"the head in {checkpoint.folder} has a shape that cannot be trained")

        def read(name: str) -> np.ndarray:
            shape = own[f"{name}.weight"].shape
            tensor = checkpoint.weight if len(shape) == 2 else checkpoint.tensor
            return tensor(f"{name}.weight", *shape).astype(np.float32)

        joined_gain = np.concatenate([read("embedding_norm"), read("hidden_norm")])
        qkv = [np.split(read(f"layer.self_attn.{part}_proj") * joined_gain, 2) for part in "qkv"]
        gate_up = np.concatenate([read(f"layer.mlp.{part}_proj") for part in ("gate", "up")])
        values = {
            "projection": read("projection") * joined_gain,
            **dict(zip(_ATTENTION_HEADS, map(np.concatenate, zip(*qkv, strict=True)), strict=True)),
            "output": read("layer.self_attn.o_proj"),
            "gate_up": gate_up * read("layer.post_attention_layernorm"),
            "down": read("layer.mlp.down_proj"),
            "norm": read("norm"),
        }
        if config.tapped_layers:
            names = [f"taps.{layer}" for layer in config.tapped_layers]
            values["taps"] = np.concatenate(list(map(read, names)), axis=1)
            self.aux_gain.set_value(np.concatenate([read(f"{name}.norm") for name in names]))
        for name, value in values.items():
            self.parameters[name].set_value(np.ascontiguousarray(value.T))

    def unroll(self, batch: Unroll) -> Iterator[paddle.Tensor]:
        """Yields each depth's output states, one row per chain.

        As in serving, a draft sees the committed rows up to its chain's start, and its own chain.
        """
        starts = paddle.to_tensor(batch.start_rows)
        hidden = batch.hidden
        if self.aux_layers:
            hidden = hidden + (batch.aux * self.aux_gain) @ self.parameters["taps"]
        joined = self._join(batch.embeddings, hidden)
        queries, keys, values = self._qkv(joined, batch.positions)
        committed = keys.split(batch.lengths, 1), values.split(batch.lengths, 1)
        attended = _attend(batch, queries.index_select(starts, 1), committed, [])
        hidden = self._finish(joined.index_select(starts), attended)
        yield hidden

        chain: list[tuple[paddle.Tensor, paddle.Tensor]] = []
        for depth, embeddings in enumerate(batch.later_embeddings, 1):
            joined = self._join(embeddings, hidden)
            queries, keys, values = self._qkv(joined, batch.positions[batch.start_rows] + depth)
            chain.append((keys, values))
            hidden = self._finish(joined, _attend(batch, queries, committed, chain))
            yield hidden

    def _norm(self, x: paddle.Tensor) -> paddle.Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.shape.rms_norm_eps)

    def _join(self, embeddings: paddle.Tensor, hidden: paddle.Tensor) -> paddle.Tensor:
        return paddle.concat([self._norm(embeddings), self._norm(hidden)], -1)

    def _qkv(self, joined: paddle.Tensor, positions: np.ndarray) -> list[paddle.Tensor]:
        """Each is [heads, rows, head_dim]."""
        by_head = [(joined @ self.parameters[name]).split(3, -1) for name in _ATTENTION_HEADS]
        queries, keys, values = (paddle.stack(parts) for parts in zip(*by_head, strict=True))
        cos, sin = map(paddle.to_tensor, np.split(self._rope[positions], 2, axis=1))

        def rotate(x: paddle.Tensor) -> paddle.Tensor:
            first, second = x.split(2, -1)
            return paddle.concat([first * cos - second * sin, second * cos + first * sin], -1)

        return [rotate(queries) * self.shape.head_dim**-0.5, rotate(keys), values]

    def _finish(self, joined: paddle.Tensor, attended: paddle.Tensor) -> paddle.Tensor:
        own = self.parameters
        x = joined @ own["projection"] + attended @ own["output"]
        gate, up = (self._norm(x) @ own["gate_up"]).split(2, -1)
        return self._norm(x + (functional.silu(gate) * up) @ own["down"]) * own["norm"]


def _attend(
    batch: Unroll,
    queries: paddle.Tensor,
    committed: tuple[list[paddle.Tensor], list[paddle.Tensor]],
    chain: list[tuple[paddle.Tensor, paddle.Tensor]],
) -> paddle.Tensor:
    """`committed` holds keys and values by chat, and `chain` by depth."""
    counts = batch.starts_per_chat
    own_scores = [(queries * keys).sum(-1, keepdim=True) for keys, _ in chain]
    own_by_chat = paddle.concat(own_scores, -1).split(counts, 1) if chain else []
    start_positions = np.split(batch.positions[batch.start_rows], np.cumsum(counts)[:-1])

    outputs, own_weights = [], []
    by_chat = zip(queries.split(counts, 1), *committed, strict=True)
    for chat, (query, keys, values) in enumerate(by_chat):
        is_later = np.arange(keys.shape[1]) > start_positions[chat][:, None]
        mask = paddle.to_tensor(is_later * np.float32(-1e9))
        scores = paddle.matmul(query, keys, transpose_y=True) + mask
        if chain:
            both = functional.softmax(paddle.concat([scores, own_by_chat[chat]], -1))
            weights, own = both.split([keys.shape[1], len(chain)], -1)
            own_weights.append(own)
        else:
            weights = functional.softmax(scores)
        outputs.append(weights @ values)

    attended = paddle.concat(outputs, 1)
    if chain:
        by_depth = paddle.concat(own_weights, 1).split(len(chain), -1)
        for weight, (_, values) in zip(by_depth, chain, strict=True):
            attended = attended + weight * values
    return attended.transpose([1, 0, 2]).flatten(1)
