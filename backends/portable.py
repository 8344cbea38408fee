"""The whole protocol in stock Paddle ops: the reference that other back ends are tested against.

It computes in float32, since Paddle has no 16-bit product on CPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle.nn import functional

from fastdeploy_mtp import host
from fastdeploy_mtp.backend import (
    NO_PARENT,
    REJECTED,
    CacheShape,
    KvScales,
    MaskInputs,
    Norm,
    Rows,
    Samples,
    SampleSpec,
)
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.messages import Clipping
from fastdeploy_mtp.quantization.weights import quantize_int8

from . import portable_ops
from .portable_cache import Cache

# The protocol hands back only buffers that this back end made.
Buffer = Any


class TensorBuffer:
    def __init__(self, tensor: paddle.Tensor) -> None:
        self.tensor = tensor

    def write(self, values: Sequence[Any] | np.ndarray) -> None:
        if len(values):
            self.assign(paddle.to_tensor(np.asarray(values), self.tensor.dtype))

    def write_row(self, row: int, values: Sequence[int] | np.ndarray) -> None:
        self.tensor[row, : len(values)] = paddle.to_tensor(np.asarray(values), self.tensor.dtype)

    def read(self, rows: int) -> np.ndarray:
        return self.tensor[:rows].numpy()

    def assign(self, rows: paddle.Tensor) -> None:
        self.tensor[: rows.shape[0]] = rows


@dataclass(frozen=True)
class Weights:
    values: paddle.Tensor  # [outputs, inputs], int8 if there are scales
    scales: paddle.Tensor | None
    bias: paddle.Tensor | None
    gated: bool


def _size(count: Buffer) -> int:
    return int(count.tensor[0])


def _normalize(x: paddle.Tensor, norm: Norm) -> paddle.Tensor:
    gain: Buffer = norm.gain
    return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * gain.tensor


def _leading(buffer: Buffer, rows: int) -> paddle.Tensor:
    return buffer.tensor[:rows]


class PortableBackend:
    exact = False

    def __init__(self, config: EngineConfig) -> None:
        if config.cpu_isa:
            raise InputError("cpu_isa applies only to the cpu backend")
        paddle.base.core.set_num_threads(config.num_threads or host.usable_cores())
        self.description = f"portable ({paddle.get_device()})"
        self.weight_bytes = self.buffer_bytes = 0
        self._clipping = Clipping()

    def available_memory(self) -> int:
        if paddle.get_device() == "cpu":
            return host.available_memory()
        return paddle.device.get_device_properties().total_memory - paddle.device.memory_reserved()

    def buffer(self, shape: Sequence[int], dtype: str) -> TensorBuffer:
        self.buffer_bytes += math.prod(shape) * np.dtype(dtype).itemsize
        return TensorBuffer(paddle.zeros(shape, dtype))

    def matrix(
        self, weight: np.ndarray, *, int8: bool, gated: bool = False, bias: np.ndarray | None = None
    ) -> Weights:
        biases = None if bias is None else paddle.to_tensor(bias.astype(np.float32))
        self.weight_bytes += weight.size * (1 if int8 else 4)
        if int8:
            values, scales = map(paddle.to_tensor, quantize_int8(weight))
            return Weights(values, scales, biases, gated)
        rounded = weight.astype(ml_dtypes.bfloat16).astype(np.float32)
        return Weights(paddle.to_tensor(rounded), None, biases, gated)

    def kv_block_bytes(self, shape: CacheShape, quant_type: str | None = None) -> int:
        return shape.block_size * 2 * shape.kv_heads * shape.head_dim * (1 if quant_type else 4)

    def kv_cache(self, shape: CacheShape, num_blocks: int, scales: KvScales | None = None) -> Cache:
        return Cache(shape, num_blocks, scales)

    def read_kv(self, cache: Cache, slots: np.ndarray) -> np.ndarray:
        return cache.read(paddle.to_tensor(slots)).numpy()

    def clipping(self) -> Clipping:
        return self._clipping

    def reset_clipping(self) -> None:
        self._clipping = Clipping()

    def record(self, run_pass: Callable[[], None]) -> Callable[[], None]:
        return run_pass

    def embed(self, count: Buffer, table: Weights, token_ids: Buffer, out: Buffer) -> None:
        if not (size := _size(count)):
            return
        ids = _leading(token_ids, size)
        rows = paddle.gather(table.values, ids).astype("float32")
        out.assign(rows if table.scales is None else rows * table.scales.gather(ids).unsqueeze(1))

    def linear(
        self,
        count: Buffer,
        x: Buffer,
        matrix: Weights,
        out: Buffer,
        *,
        norm: Norm | None = None,
        accumulate: bool = False,
    ) -> None:
        if not (size := _size(count)):
            return
        rows = _normalize(_leading(x, size), norm) if norm else _leading(x, size)
        if matrix.scales is None:
            result = paddle.matmul(rows, matrix.values, transpose_y=True)
        else:
            result = paddle.matmul(rows, matrix.values.astype("float32"), transpose_y=True)
            result *= matrix.scales
        if matrix.bias is not None:
            result += matrix.bias
        if matrix.gated:
            gate, up = result.split(2, -1)
            result = functional.silu(gate) * up
        out.assign(result + _leading(out, size) if accumulate else result)

    def rms_norm(self, count: Buffer, x: Buffer, norm: Norm, out: Buffer) -> None:
        if size := _size(count):
            out.assign(_normalize(_leading(x, size), norm))

    def gather_rows(self, count: Buffer, x: Buffer, indices: Buffer, out: Buffer) -> None:
        if size := _size(count):
            out.assign(x.tensor.gather(_leading(indices, size)))

    def rope_and_cache(self, rows: Rows, qkv: Buffer, rope_table: Buffer, cache: Cache) -> None:
        if not (size := _size(rows.count)):
            return
        kv_heads = cache.shape.kv_heads
        heads = _leading(qkv, size).reshape([size, -1, cache.shape.head_dim])
        angles = rope_table.tensor.gather(_leading(rows.positions, size)).unsqueeze(1)
        cos, sin = angles.split(2, -1)
        first, second = heads[:, :-kv_heads].split(2, -1)
        rotated = paddle.concat([first * cos - second * sin, second * cos + first * sin], -1)
        heads = paddle.concat([rotated, heads[:, -kv_heads:]], 1)
        qkv.assign(heads.reshape([size, -1]))
        keys_and_values = heads[:, -2 * kv_heads :].reshape([size, 2, kv_heads, -1])
        self._clipping += cache.write(_leading(rows.slots, size), keys_and_values)

    def attention(self, rows: Rows, qkv: Buffer, cache: Cache, out: Buffer) -> None:
        if not (size := _size(rows.count)):
            return
        shape = cache.shape
        queries = _leading(qkv, size).reshape([size, -1, shape.head_dim])[:, : -2 * shape.kv_heads]
        parts = [
            portable_ops.attend(queries[run], cache.read(paddle.to_tensor(slots)), visible)
            for run, slots, visible in portable_ops.visible_slots(rows, size, shape.block_size)
        ]
        out.assign(paddle.concat(parts))

    def move_kv(self, count: Buffer, cache: Cache, sources: Buffer, destinations: Buffer) -> None:
        if size := _size(count):
            cache.move(_leading(sources, size), _leading(destinations, size))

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
            states = _normalize(hidden.tensor.gather(_leading(hidden_rows, size)), hidden_norm)
            tokens = _normalize(_leading(embeddings, size), embedding_norm)
            out.assign(paddle.concat([tokens, states], -1))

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
        key_ranges.assign(portable_ops.update_attn_mask_offsets(*[each.tensor for each in buffers]))

    def sample(self, logits: Buffer, specs: Sequence[SampleSpec], out: Samples) -> None:
        for row, spec in enumerate(specs):
            chosen, logprobs = portable_ops.sample(logits.tensor[row], spec)
            out.token_ids.write_row(row, chosen)
            if len(logprobs):
                out.logprobs.write_row(row, logprobs)

    def rank_drafts(
        self, logits: Buffer, specs: Sequence[SampleSpec], out: Samples, token_of_column: Buffer
    ) -> None:
        token_ids, width = token_of_column.tensor.numpy(), out.token_ids.read(1).shape[1]
        for row, spec in enumerate(specs):
            scores = portable_ops.noisy_scores(logits.tensor[row], token_ids, spec)
            scores *= spec.temperature or 1
            best = scores.argsort(descending=True, stable=True)[:width].numpy()
            out.token_ids.write_row(row, token_ids[best])
            out.logprobs.write_row(row, (scores - scores.logsumexp()).numpy()[best])

    def verify_drafts(
        self, count: Buffer, sampled_rows: Buffer, samples: Samples, rows: Rows, next_tokens: Buffer
    ) -> None:
        size, num_sampled = _size(rows.count), _size(count)
        token_ids, parents = rows.token_ids.read(size), rows.parents.read(size)
        tokens, sampled = next_tokens.read(size), samples.token_ids.read(num_sampled)[:, 0]
        for row, token in zip(sampled_rows.read(num_sampled), sampled, strict=True):
            stands = parents[row] == NO_PARENT or tokens[parents[row]] == token_ids[row]
            tokens[row] = token if stands else REJECTED
        next_tokens.write(tokens)
