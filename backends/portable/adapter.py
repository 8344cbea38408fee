"""The portable back end's ops."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.nn import functional

from fastdeploy_mtp import host
from fastdeploy_mtp.backend import (
    REJECTED,
    Activation,
    CacheShape,
    KvScales,
    MaskInputs,
    Norm,
    Rendezvous,
    Routing,
    Rows,
    Samples,
    SampleSpec,
    StateRows,
    StateShape,
    Weight,
)
from fastdeploy_mtp.config import CPU_DEFAULTS, EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.messages import Clipping

from .. import ranks
from . import attention, bookkeeping, recurrent
from .buffers import IntBuffer, TensorBuffer
from .cache import Cache, PutRows, assign_rows
from .experts import Stack, sort_into_blocks
from .routing import route
from .sampler import noisy_scores
from .uploads import upload
from .weights import Weights, pack

# The protocol hands back only buffers that this back end made.
Buffer = Any


def _size(count: Buffer) -> int:
    return int(count.array[0])


def _normalize(x: paddle.Tensor, norm: Norm) -> paddle.Tensor:
    gain: Buffer = norm.gain
    return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * gain.tensor


def _rotate(heads: paddle.Tensor, table: Buffer, positions: Buffer) -> paddle.Tensor:
    """Takes [rows, heads, head_dim]."""
    cos, sin = table.tensor.gather(positions.leading(len(heads))).unsqueeze(1).split(2, -1)
    width = table.shape[1]
    first, second = heads[..., :width].split(2, -1)
    still = [heads[..., width:]] if width < heads.shape[2] else []
    return paddle.concat([first * cos - second * sin, second * cos + first * sin, *still], -1)


def _activate(activation: Activation, gate: paddle.Tensor, up: paddle.Tensor) -> paddle.Tensor:
    match activation:
        case Activation.SILU:
            return functional.silu(gate) * up
        case Activation.GELU_TANH:
            return functional.gelu(gate, approximate=True) * up
        case Activation.SWIGLU_OAI:
            gate = gate.clip(max=7)
            return gate * functional.sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1)
    return functional.sigmoid(gate) * up


def _gather(x: Buffer, indices: Buffer, size: int) -> paddle.Tensor:
    return x.leading(int(indices.read(size).max()) + 1).gather(indices.leading(size))


class PortableBackend:
    """A subclass may set the types, and override open_device, available_memory and multiply."""

    exact = False
    checks_first_runs = False
    defaults = CPU_DEFAULTS
    product_dtype = "float32"  # Paddle has no 16-bit product on CPU.
    cache_dtype = "float32"

    def __init__(self, config: EngineConfig) -> None:
        widening = ", widening weights to fp32" * (self.product_dtype == "float32")
        self.description = f"{config.backend} ({self.open_device(config)}{widening})"
        self.arithmetic = config.backend
        self.weight_bytes = self.buffer_bytes = 0
        self.float_bytes = np.dtype(self.product_dtype).itemsize
        self.put_rows: PutRows = assign_rows
        self._uploaded: weakref.WeakSet[IntBuffer] = weakref.WeakSet()
        self._plans: dict[tuple[str, Buffer], tuple[object, Any]] = {}
        self.reset_clipping()

    def open_device(self, config: EngineConfig) -> str:
        """Makes a device current, and names it."""
        if config.cpu_isa:
            raise InputError("cpu_isa applies only to the cpu backend")
        paddle.base.core.set_num_threads(config.num_threads or host.usable_cores())
        kind, has_index, _ = paddle.get_device().partition(":")
        if has_index and host.seat.device:
            paddle.set_device(f"{kind}:{host.seat.device}")
        return paddle.get_device()

    def available_memory(self) -> int:
        if paddle.get_device() == "cpu":
            return host.available_memory()
        return paddle.device.get_device_properties().total_memory - paddle.device.memory_reserved()

    def multiply(self, rows: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
        return paddle.matmul(rows, weights, transpose_y=True)

    def multiply_batches(self, rows: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
        """Both have one more axis in front. A subclass's multiply() need not take that."""
        if type(self).multiply is PortableBackend.multiply:
            return self.multiply(rows, weights)
        return paddle.stack([self.multiply(rows[at], weights[at]) for at in range(len(rows))])

    def true_float_products(self) -> contextlib.AbstractContextManager[None]:
        """Around attention, for a device whose fp32 products are coarser unless it is told."""
        return contextlib.nullcontext()

    def _planned(
        self, kind: str, buffers: Sequence[Buffer], sizes: object, make: Callable[[], Any]
    ) -> Any:
        """What all layers of a pass share. It is made again once one of the buffers changes."""
        key, place = (sizes, [(each, each.version) for each in buffers]), (kind, buffers[0])
        if place not in self._plans or self._plans[place][0] != key:
            self._plans[place] = key, make()
        return self._plans[place][1]

    def _plan_states(self, rows: StateRows, cache: recurrent.States) -> recurrent.Plan:
        size, buffers = _size(rows.count), (rows.parents, rows.sources, rows.states)
        parents, sources, states = (each.read(size) for each in buffers)
        sizes = size, cache.size, cache.shape.conv_taps
        return self._planned(
            "states", buffers, sizes, lambda: recurrent.Plan(parents, sources, states, cache)
        )

    def buffer(self, shape: Sequence[int], dtype: str) -> IntBuffer | TensorBuffer:
        self.buffer_bytes += math.prod(shape) * np.dtype(dtype).itemsize
        return (
            TensorBuffer(shape) if dtype == "float32" else IntBuffer(shape, dtype, self._uploaded)
        )

    def matrix(
        self,
        weight: Weight,
        *,
        bits: int,
        gated: Activation | None = None,
        bias: np.ndarray | None = None,
    ) -> Weights:
        matrix = pack(weight, bits, gated, bias, self.product_dtype)
        self.weight_bytes += matrix.num_bytes
        return matrix

    def matrix_stack(
        self,
        weights: Iterable[Weight],
        size: int,
        *,
        bits: int,
        gated: Activation | None = None,
        biases: np.ndarray | None = None,
    ) -> Stack:
        pairs = zip(weights, [None] * size if biases is None else biases, strict=True)
        return Stack.of([self.matrix(w, bits=bits, gated=gated, bias=bias) for w, bias in pairs])

    def kv_block_bytes(self, shape: CacheShape, quant_type: str | None = None) -> int:
        value_bytes = 1 if quant_type else np.dtype(self.cache_dtype).itemsize
        return shape.block_size * math.prod(shape.slot) * value_bytes

    def kv_cache(self, shape: CacheShape, num_blocks: int, scales: KvScales | None = None) -> Cache:
        return Cache(shape, num_blocks, scales, self.cache_dtype, self.put_rows)

    def read_kv(self, cache: Cache, slots: np.ndarray) -> np.ndarray:
        return cache.read(paddle.to_tensor(slots)).numpy()

    def state_bytes(self, shape: StateShape) -> int:
        return 4 * shape.size

    def state_cache(self, shape: StateShape, num_states: int) -> recurrent.States:
        return recurrent.States(shape, num_states, self.put_rows)

    def clipping(self) -> Clipping:
        return Clipping(self._written, int(self._clipped) if self._written else 0)

    def reset_clipping(self) -> None:
        self._written, self._clipped = 0, paddle.zeros([], "int64")

    def join_ranks(self, rendezvous: Rendezvous) -> None:
        ranks.join(rendezvous)

    def sum_over_ranks(self, rows: int, x: Buffer) -> None:
        x.tensor = ranks.ordered_sum(x.leading(rows))

    def record(self, run_pass: Callable[[], None]) -> Callable[[], None]:
        return run_pass

    def embed(self, count: Buffer, table: Weights, token_ids: Buffer, out: Buffer) -> None:
        if not (size := _size(count)):
            return
        ids = token_ids.leading(size)
        rows = table.widened("float32", ids)
        out.tensor = rows if table.scales is None else rows * table.scales.gather(ids).unsqueeze(1)

    def linear(
        self,
        count: Buffer,
        x: Buffer,
        matrix: Weights,
        out: Buffer,
        *,
        norm: Norm | None = None,
        accumulate: bool = False,
        first_column: int = 0,
    ) -> None:
        if not (size := _size(count)):
            return
        rows = _normalize(x.leading(size), norm) if norm else x.leading(size)
        result = self._apply(matrix, rows)
        if not accumulate and result.shape[1] == out.shape[1]:
            out.tensor = result
            return
        before, end = out.leading(size), first_column + result.shape[1]
        result = result + before[:, first_column:end] if accumulate else result
        parts = before[:, :first_column], result, before[:, end:]
        out.tensor = paddle.concat([each for each in parts if each.shape[1]], 1)

    def _apply(self, matrix: Weights, rows: paddle.Tensor) -> paddle.Tensor:
        """Both may be batches."""
        dtype, multiply = (
            self.product_dtype,
            self.multiply_batches if rows.ndim > 2 else self.multiply,
        )
        result = multiply(rows.astype(dtype), matrix.widened(dtype)).astype("float32")
        if matrix.scales is not None:
            result *= matrix.scales.unsqueeze(-2)
        if matrix.bias is not None:
            result += matrix.bias.unsqueeze(-2)
        return _activate(matrix.gated, *result.split(2, -1)) if matrix.gated else result

    def grouped_linear(
        self, count: Buffer, x: Buffer, stack: Stack, chosen: Buffer, out: Buffer
    ) -> None:
        if not (size := _size(count)):
            return
        choices, inputs = chosen.leading(size), stack.whole.inputs
        rows = x.leading(size).reshape([size, -1, inputs]).expand([*choices.shape, inputs])
        blocks = sort_into_blocks(choices.flatten(), rows.reshape([-1, inputs]), len(stack))
        results = paddle.concat([self._apply(*each) for each in stack.batches(blocks)]).flatten(
            0, 1
        )
        if blocks.place_of_pair is not None:
            results = results.gather(blocks.place_of_pair)
        out.tensor = results.reshape([size, -1])

    def route(
        self,
        count: Buffer,
        logits: Buffer,
        bias: Buffer,
        routing: Routing,
        chosen: Buffer,
        weights: Buffer,
    ) -> None:
        if size := _size(count):
            per_row = weights.shape[1]
            experts, weights.tensor = route(logits.leading(size), bias.tensor, routing, per_row)
            chosen.hold(experts)

    def add_weighted(self, count: Buffer, parts: Buffer, weights: Buffer, out: Buffer) -> None:
        if size := _size(count):
            by_part = parts.leading(size).reshape([size, weights.shape[1], -1])
            out.tensor = out.leading(size) + (by_part * weights.leading(size).unsqueeze(2)).sum(1)

    def norm_heads(self, count: Buffer, x: Buffer, norm: Norm, first_column: int = 0) -> None:
        if not (size := _size(count)):
            return
        gain: Buffer = norm.gain
        rows, end = x.leading(size), first_column + math.prod(gain.shape)
        heads = _normalize(rows[:, first_column:end].reshape([size, *gain.shape]), norm)
        parts = [rows[:, :first_column], heads.reshape([size, -1]), rows[:, end:]]
        x.tensor = paddle.concat([part for part in parts if part.shape[1]], 1)

    def rms_norm(self, count: Buffer, x: Buffer, norm: Norm, out: Buffer) -> None:
        if size := _size(count):
            out.tensor = _normalize(x.leading(size), norm)

    def gather_rows(self, count: Buffer, x: Buffer, indices: Buffer, out: Buffer) -> None:
        if size := _size(count):
            out.tensor = _gather(x, indices, size)

    def scatter_rows(self, count: Buffer, x: Buffer, indices: Buffer, out: Buffer) -> None:
        places = indices.read(size := _size(count))
        if len(rows := np.flatnonzero(places >= 0)):
            whole = out.leading(max(len(out.tensor), int(places.max()) + 1))
            ends = self._planned("scatter", [indices], size, lambda: upload([rows, places[rows]]))
            out.tensor = paddle.scatter(whole, ends[1], x.leading(size).gather(ends[0]))

    def gate(
        self,
        count: Buffer,
        gates: Buffer,
        activation: Activation,
        x: Buffer,
        out: Buffer,
        first_column: int = 0,
    ) -> None:
        if size := _size(count):
            up = x.leading(size)[:, first_column : first_column + gates.shape[1]]
            out.tensor = _activate(activation, gates.leading(size), up)

    def scale_rows(self, count: Buffer, x: Buffer, factors: Buffer, width: int) -> None:
        if size := _size(count):
            rows = x.leading(size)
            scaled = rows[:, :width] * factors.leading(size)
            x.tensor = paddle.concat([scaled, rows[:, width:]], 1) if width < x.shape[1] else scaled

    def soft_cap(self, count: Buffer, x: Buffer, cap: float) -> None:
        if size := _size(count):
            x.tensor = (x.leading(size) * (1 / cap)).tanh() * cap

    def layer_norm(self, count: Buffer, x: Buffer, norm: Norm, bias: Buffer, out: Buffer) -> None:
        if size := _size(count):
            rows = x.leading(size)
            out.tensor = _normalize(rows - rows.mean(-1, keepdim=True), norm) + bias.tensor

    def gelu(self, count: Buffer, x: Buffer, approximate: bool) -> None:
        if size := _size(count):
            x.tensor = paddle.nn.functional.gelu(x.leading(size), approximate)

    def clamp(self, count: Buffer, x: Buffer, bounds: Buffer, out: Buffer) -> None:
        if size := _size(count):
            out.tensor = x.leading(size).maximum(bounds.tensor[0]).minimum(bounds.tensor[1])

    def causal_conv(
        self, rows: StateRows, x: Buffer, weights: Buffer, cache: recurrent.States, out: Buffer
    ) -> None:
        if size := _size(rows.count):
            plan = self._plan_states(rows, cache)
            out.tensor = recurrent.causal_conv(plan, x.leading(size), weights.tensor, cache)

    def gated_delta_rule(
        self,
        rows: StateRows,
        qkv: Buffer,
        gates: Buffer,
        rates: Buffer,
        cache: recurrent.States,
        out: Buffer,
    ) -> None:
        if size := _size(rows.count):
            inputs = qkv.leading(size), gates.leading(size), rates.tensor
            with self.true_float_products():
                out.tensor = recurrent.gated_delta_rule(
                    self._plan_states(rows, cache), *inputs, cache
                )

    def rotate(self, rows: Rows, x: Buffer, rope_table: Buffer, head_dim: int) -> None:
        if size := _size(rows.count):
            heads = x.leading(size).reshape([size, -1, head_dim])
            x.tensor = _rotate(heads, rope_table, rows.positions).reshape([size, -1])

    def rope_and_cache(self, rows: Any, qkv: Buffer, rope_table: Buffer, cache: Cache) -> None:
        if not (size := _size(rows.count)):
            return
        parts, kv_heads, dim = cache.shape.slot
        heads = qkv.leading(size).reshape([size, -1, dim])
        if cache.shape.latent:
            heads = _rotate(heads, rope_table, rows.positions)
        else:
            rotated = _rotate(heads[:, :-kv_heads], rope_table, rows.positions)
            heads = paddle.concat([rotated, heads[:, -kv_heads:]], 1)
        qkv.tensor = heads.reshape([size, -1])
        keys_and_values = heads[:, -parts * kv_heads :].reshape([size, parts, kv_heads, dim])
        if (clipped := cache.write(rows.slots.leading(size), keys_and_values)) is not None:
            self._written += math.prod(keys_and_values.shape)
            self._clipped += clipped

    def attention(
        self, rows: Rows, qkv: Buffer, cache: Cache, out: Buffer, sinks: Buffer = None
    ) -> None:
        if not (size := _size(rows.count)):
            return
        shape, heads = cache.shape, out.shape[1] // cache.shape.value_dim
        buffers: list[Buffer] = [getattr(rows, name) for name in attention.Layout._fields]
        layout = attention.Layout(*(each.array for each in buffers))
        sizes = size, shape.block_size, heads
        plan = self._planned("attention", buffers, sizes, lambda: attention.Plan(layout, *sizes))
        queries = qkv.leading(size).reshape([size, -1, shape.head_dim])[:, :heads]
        with self.true_float_products():
            out.tensor = attention.attend(queries, cache, plan, sinks and sinks.tensor)

    def move_kv(self, count: Buffer, cache: Cache, sources: Buffer, destinations: Buffer) -> None:
        if size := _size(count):
            cache.move(sources.leading(size), destinations.leading(size))

    def mtp_norm_concat(
        self,
        count: Buffer,
        embeddings: Buffer,
        embedding_norm: Norm,
        hidden: Buffer,
        hidden_rows: Buffer,
        hidden_norm: Norm,
        out: Buffer,
    ) -> None:
        if size := _size(count):
            states = _normalize(_gather(hidden, hidden_rows, size), hidden_norm)
            tokens = _normalize(embeddings.leading(size), embedding_norm)
            out.tensor = paddle.concat([tokens, states], -1)

    def build_mtp_rows(
        self,
        target: Rows,
        next_tokens: Buffer,
        num_drafting: Buffer,
        drafting_rows: Buffer,
        head: Rows,
        hidden_rows: Buffer,
    ) -> None:
        size = _size(target.count)
        tokens, drafting = next_tokens.read(size), drafting_rows.read(_size(num_drafting))
        order = np.concatenate(
            [drafting, np.setdiff1d(np.flatnonzero(tokens != REJECTED), drafting)]
        )
        head.count.write([len(order)])
        hidden_rows.write(order)
        head.token_ids.write(tokens[order])
        head.positions.write(target.positions.read(size)[order])
        head.slots.write(target.slots.read(size)[order])

    def update_attn_mask_offsets(self, inputs: MaskInputs, key_ranges: Buffer) -> None:
        buffers: Sequence[Buffer] = inputs
        key_ranges.write(bookkeeping.update_attn_mask_offsets(*[each.array for each in buffers]))

    def sample(self, logits: Buffer, specs: Sequence[SampleSpec], out: Any) -> None:
        rows, columns = logits.leading(len(specs)), logits.shape[1]
        scores = noisy_scores(rows, np.arange(columns), paddle.arange(columns), specs)
        chosen = scores.argmax(-1, keepdim=True)
        wanted = min(columns, max(spec.num_logprobs for spec in specs))
        if wanted > 0:
            chosen = paddle.concat([chosen, rows.topk(wanted)[1]], 1)
        if wanted >= 0:
            out.logprobs.tensor = functional.log_softmax(rows).take_along_axis(chosen, 1)
        spare = out.token_ids.array.shape[1] - chosen.shape[1]
        out.token_ids.write(np.pad(chosen.numpy(), ((0, 0), (0, spare))))

    def rank_drafts(
        self, logits: Buffer, specs: Sequence[SampleSpec], out: Any, token_of_column: Buffer
    ) -> None:
        token_ids, width = token_of_column.array, out.token_ids.read(1).shape[1]
        tokens = token_of_column.leading(len(token_ids))
        scores = noisy_scores(logits.leading(len(specs)), token_ids, tokens, specs)
        best, columns = scores.topk(min(width, len(token_ids)))
        logprobs = best - scores.logsumexp(-1, keepdim=True)
        if spare := width - best.shape[1]:
            logprobs = paddle.concat([logprobs, paddle.full([len(specs), spare], -np.inf)], 1)
        out.token_ids.write(token_ids[np.pad(columns.numpy(), ((0, 0), (0, spare)))])
        out.logprobs.tensor = logprobs

    def verify_drafts(
        self, count: Buffer, sampled_rows: Buffer, samples: Samples, rows: Rows, next_tokens: Buffer
    ) -> None:
        size, num_sampled = _size(rows.count), _size(count)
        tokens = next_tokens.read(size)
        tokens[sampled_rows.read(num_sampled)] = samples.token_ids.read(num_sampled)[:, 0]
        bookkeeping.verify_drafts(tokens, rows.token_ids.read(size), rows.parents.read(size))
        next_tokens.write(tokens)
