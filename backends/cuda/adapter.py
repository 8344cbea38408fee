"""The CUDA back end: Triton kernels for the heavy work, and custom_ops/cuda for the bookkeeping."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from fastdeploy_mtp.backend import (
    Activation,
    CacheShape,
    KvScales,
    MaskInputs,
    Norm,
    Routing,
    Rows,
    Samples,
    SampleSpec,
    StateRows,
    StateShape,
    Weight,
)
from fastdeploy_mtp.config import FP8, MAX_SPECULATIVE_TOKENS, DeviceOptions
from fastdeploy_mtp.ipc.messages import Clipping

from ..sampler_inputs import SamplerInputs
from .device import Device, Framework
from .kernels import activation as elementwise
from .kernels import attention, experts, product, recurrent, rowwise, sampler, vision
from .kernels.attention import Cache, Plan
from .kernels.weights import TILE, Weights, pack
from .link import DeviceBuffer, Link
from .passes import Launch, RecordedPass

# The protocol hands back only buffers that this back end made.
Buffer = Any

_RESERVED_BYTES = 1 << 30  # for graphs, compiled kernels and sampling, which follow the KV pool
_PROGRAMS_PER_PROCESSOR = 4
# Attention has room to give every split of this many full contexts a program of its own.
_SPREAD_CONTEXTS, _LEAST_PARTIALS = 32, 4096
_MOST_PARTIAL_BYTES = 512 << 20


class CudaBackend:
    arithmetic = "cuda"
    exact = True
    checks_first_runs = True
    float_bytes = 2
    # Logits take 4 bytes for each token of a step and of the vocabulary, which limits the tokens.
    defaults = DeviceOptions(256, 2048, 0.9, async_scheduling=True)

    def __init__(self, framework: Framework, device: Device) -> None:
        self.description = f"cuda ({device.name})"
        self.weight_bytes = self.buffer_bytes = 0
        self._device, self._framework, self._link = device, framework, Link(framework, device)
        self._scratch = functools.cache(lambda role, shape, dtype: self.buffer(shape, dtype))
        self._tally = self.buffer((1, 2), "int64")
        self._sampler_inputs = SamplerInputs(self)
        self.has_one_tile = False
        """Whether all products use the same tile, whatever their rows. See tile_check.py."""
        self._recording: list[Launch] | None = None
        self._planned: object = None  # what the recording's last attention plan was for

    def available_memory(self) -> int:
        return max(0, self._device.free_memory() - _RESERVED_BYTES)

    def buffer(self, shape: Sequence[int], dtype: Any) -> DeviceBuffer:
        buffer = DeviceBuffer(self._link, shape, dtype)
        self.buffer_bytes += buffer.size
        return buffer

    def _constant(self, values: np.ndarray) -> DeviceBuffer:
        buffer = DeviceBuffer(self._link, values.shape, values.dtype)
        buffer.write(values)
        return buffer

    def matrix(
        self,
        weight: Weight,
        *,
        bits: int,
        gated: Activation | None = None,
        bias: np.ndarray | None = None,
    ) -> Weights:
        packed = pack(weight, bits, bool(gated), bias)
        arrays = [self._constant(each) for each in packed if each is not None]
        self.weight_bytes += sum(each.size for each in arrays)
        return Weights.of(arrays, weight, bits, gated)

    def matrix_stack(
        self,
        weights: Iterable[Weight],
        size: int,
        *,
        bits: int,
        gated: Activation | None = None,
        biases: np.ndarray | None = None,
    ) -> Weights:
        for index, weight in enumerate(weights):
            bias = None if biases is None else biases[index]
            packed = [each for each in pack(weight, bits, bool(gated), bias) if each is not None]
            if index == 0:
                arrays = [DeviceBuffer(self._link, (size, *a.shape), a.dtype) for a in packed]
            for array, own in zip(arrays, packed, strict=True):
                array.write_row(index, own)
        self.weight_bytes += sum(each.size for each in arrays)
        return Weights.of(arrays, weight, bits, gated)

    def kv_block_bytes(self, shape: CacheShape, quant_type: str | None = None) -> int:
        return shape.block_size * math.prod(shape.slot) * (1 if quant_type else 2)

    def kv_cache(self, shape: CacheShape, num_blocks: int, scales: KvScales | None = None) -> Cache:
        size = num_blocks * shape.block_size, *shape.slot
        slots = DeviceBuffer(self._link, size, "uint8" if scales else "float16")
        if not scales:
            return Cache(slots, None, False, shape)
        table = self._constant(np.stack([scales.steps, scales.zero_points]))
        return Cache(slots, table, scales.quant_type == FP8, shape)

    def read_kv(self, cache: Any, slots: np.ndarray) -> np.ndarray:
        stored = self._link.download(cache.slots.address, (slots.max() + 1) * cache.slots.row_bytes)
        stored = stored.view(cache.slots.dtype).reshape(-1, *cache.slots.shape[1:])[slots]
        if not cache.scales:
            return stored.astype(np.float32)
        codes = stored.view(ml_dtypes.float8_e4m3fn) if cache.is_fp8 else stored - np.float32(128)
        steps, zero_points = cache.scales.read(2)
        return (codes.astype(np.float32) - zero_points) * steps

    def state_bytes(self, shape: StateShape) -> int:
        return 4 * shape.size

    def state_cache(self, shape: StateShape, num_states: int) -> recurrent.States:
        inputs, matrices = (
            DeviceBuffer(self._link, (num_states, *sizes), "float32")
            for sizes in [
                (shape.conv_taps - 1, shape.channels),
                (shape.value_heads, shape.key_dim, shape.value_dim),
            ]
        )
        return recurrent.States(inputs, matrices, shape)

    def clipping(self) -> Clipping:
        return Clipping(*self._tally.read(1)[0].tolist())

    def reset_clipping(self) -> None:
        self._tally.write([[0, 0]])

    def record(self, run_pass: Callable[[], None]) -> Callable[[], None]:
        return RecordedPass(self._link, self._launches_of(run_pass))

    def reserve(self, run_pass: Callable[[], None]) -> None:
        self._launches_of(run_pass)

    def end_warm_up(self) -> None:
        self._link.checks_graphs = False

    def _launches_of(self, run_pass: Callable[[], None]) -> list[Launch]:
        launches = self._recording = []
        try:
            run_pass()
        finally:
            self._recording = self._planned = None
        return launches

    def _submit(self, launch: Launch) -> None:
        if self._recording is not None:
            self._recording.append(launch)
        else:
            rows = min(max(1, launch.row_count.bound), launch.most_rows)
            self._link.enqueue(functools.partial(launch.start, rows), launch.uses, launch.changes)

    def _kernel(
        self,
        launcher: Callable[..., None],
        *arguments: Any,
        changes: Sequence[Buffer],
        moves_into: tuple[Buffer, Buffer] | None = None,
    ) -> None:
        """The first argument is the count, and the first of `changes` has a row for each row."""
        uses = list(_buffers_in(arguments))
        most_rows = changes[0].shape[0]
        self._submit(
            Launch(
                lambda rows: launcher(rows, *arguments),
                uses[0],
                uses,
                changes,
                most_rows,
                moves_into,
            )
        )

    def _op(
        self,
        name: str,
        count: Buffer,
        threads: Callable[[int], int],
        fields: Sequence[Buffer | int],
        changes: Sequence[Buffer],
        most_rows: int = 1,
    ) -> None:
        words = [field if isinstance(field, int) else field.memory for field in fields]

        def start(rows: int) -> None:
            self._framework.run_op(name, threads(rows), words)

        self._submit(Launch(start, count, list(_buffers_in(fields)), changes, most_rows))

    def embed(self, count: Buffer, table: Weights, token_ids: Buffer, out: Buffer) -> None:
        self._kernel(product.embed, count, table, token_ids, out, changes=[out])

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
        # A norm inside the product would be summed in an order that depends on the tile.
        rows, inputs = x.shape
        shape = rows, inputs + -inputs % TILE
        rounded = self._scratch(("rounded", inputs), shape, ml_dtypes.bfloat16)
        gain = (norm.gain, norm.epsilon) if norm else ()
        self._kernel(rowwise.copy_rows, count, x, rounded, *gain, changes=[rounded])
        if matrix.order is not None:
            shape, unordered = (rows, matrix.order.shape[0]), rounded
            rounded = self._scratch("reordered", shape, ml_dtypes.bfloat16)
            self._kernel(
                rowwise.gather_columns, count, unordered, matrix.order, rounded, changes=[rounded]
            )
        workspace = self._scratch("parts", product.WORKSPACE_SHAPE, "float32")
        arrivals = self._scratch("arrivals", product.ARRIVALS_SHAPE, "int32")
        arguments = count, rounded, matrix, out, workspace, arrivals, accumulate, first_column
        self._kernel(product.multiply, *arguments, self.has_one_tile, changes=[out])

    def grouped_linear(
        self, count: Buffer, x: Buffer, stack: Weights, chosen: Buffer, out: Buffer
    ) -> None:
        members = self._scratch("members", (stack.tiles.shape[0], x.shape[0]), "int32")
        sizes = self._scratch("num_members", stack.tiles.shape[:1], "int32")
        arguments = count, x, stack, chosen, members, sizes, out, self.has_one_tile
        self._kernel(experts.multiply, *arguments, changes=[out])

    def route(
        self,
        count: Buffer,
        logits: Buffer,
        bias: Buffer,
        routing: Routing,
        chosen: Buffer,
        weights: Buffer,
    ) -> None:
        results = [chosen, weights]
        self._kernel(experts.route, count, logits, bias, routing, *results, changes=results)

    def add_weighted(self, count: Buffer, parts: Buffer, weights: Buffer, out: Buffer) -> None:
        self._kernel(experts.add_weighted, count, parts, weights, out, changes=[out])

    def norm_heads(self, count: Buffer, x: Buffer, norm: Norm, first_column: int = 0) -> None:
        arguments = count, x, norm.gain, norm.epsilon, first_column
        self._kernel(rowwise.norm_heads, *arguments, changes=[x])

    def rms_norm(self, count: Buffer, x: Buffer, norm: Norm, out: Buffer) -> None:
        self._kernel(rowwise.copy_rows, count, x, out, norm.gain, norm.epsilon, changes=[out])

    def gather_rows(self, count: Buffer, x: Buffer, indices: Buffer, out: Buffer) -> None:
        self._kernel(rowwise.copy_rows, count, x, out, None, 0.0, indices, changes=[out])

    def scatter_rows(self, count: Buffer, x: Buffer, indices: Buffer, out: Buffer) -> None:
        self._kernel(rowwise.scatter_rows, count, x, indices, out, changes=[x, out])

    def gate(
        self,
        count: Buffer,
        gates: Buffer,
        activation: Activation,
        x: Buffer,
        out: Buffer,
        first_column: int = 0,
    ) -> None:
        self._kernel(
            elementwise.gate, count, gates, activation, x, out, first_column, changes=[out]
        )

    def scale_rows(self, count: Buffer, x: Buffer, factors: Buffer, width: int) -> None:
        self._kernel(elementwise.scale_rows, count, x, factors, width, changes=[x])

    def soft_cap(self, count: Buffer, x: Buffer, cap: float) -> None:
        self._kernel(elementwise.soft_cap, count, x, cap, changes=[x])

    def layer_norm(self, count: Buffer, x: Buffer, norm: Norm, bias: Buffer, out: Buffer) -> None:
        arguments = count, x, norm.gain, bias, out, norm.epsilon
        self._kernel(vision.layer_norm, *arguments, changes=[out])

    def gelu(self, count: Buffer, x: Buffer, approximate: bool) -> None:
        self._kernel(vision.gelu, count, x, approximate, changes=[x])

    def clamp(self, count: Buffer, x: Buffer, bounds: Buffer, out: Buffer) -> None:
        self._kernel(vision.clamp, count, x, bounds, out, changes=[out])

    def causal_conv(
        self, rows: StateRows, x: Buffer, weights: Buffer, cache: recurrent.States, out: Buffer
    ) -> None:
        arguments, updated = (tuple(rows), x, weights, cache, out), (cache.inputs, rows.states)
        self._kernel(recurrent.causal_conv, *arguments, changes=[out], moves_into=updated)

    def gated_delta_rule(
        self,
        rows: StateRows,
        qkv: Buffer,
        gates: Buffer,
        rates: Buffer,
        cache: recurrent.States,
        out: Buffer,
    ) -> None:
        arguments, updated = (
            (tuple(rows), qkv, gates, rates, cache, out),
            (cache.matrices, rows.states),
        )
        self._kernel(recurrent.gated_delta_rule, *arguments, changes=[out], moves_into=updated)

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
        self.rms_norm(count, embeddings, embedding_norm, out)
        second = hidden_norm.gain, hidden_norm.epsilon, hidden_rows, embeddings.shape[1]
        self._kernel(rowwise.copy_rows, count, hidden, out, *second, changes=[out])

    def rotate(self, rows: Rows, x: Buffer, rope_table: Buffer, head_dim: int) -> None:
        self._kernel(rowwise.rope, rows.count, x, rope_table, rows.positions, head_dim, changes=[x])

    def rope_and_cache(self, rows: Rows, qkv: Buffer, rope_table: Buffer, cache: Any) -> None:
        arguments = rows.count, qkv, rope_table, rows.positions, cache.shape.head_dim
        self._kernel(rowwise.rope, *arguments, rows.slots, cache.slots, changes=[qkv])
        if cache.scales:
            width, tally = math.prod(cache.slots.shape[1:]), self._tally
            buffers = [cache.slots, tally, rows.count, rows.slots, qkv, cache.scales]
            fields = [*buffers, qkv.shape[1], width, 2 if cache.is_fp8 else 1]
            self._op("write_c8", rows.count, lambda n: n * width, fields, [tally], qkv.shape[0])

    def attention(
        self, rows: Rows, qkv: Buffer, cache: Cache, out: Buffer, sinks: Buffer = None
    ) -> None:
        plan = self._plan_attention(rows, cache.shape, heads=out.shape[1] // cache.shape.value_dim)
        layout = rows.key_ranges, rows.positions, rows.table_of_row, rows.block_tables
        programs = _PROGRAMS_PER_PROCESSOR * self._device.processors
        arguments = rows.count, plan, qkv, layout, cache, sinks, out, programs
        self._kernel(attention.attend, *arguments, changes=[out])

    def _plan_attention(self, rows: Any, shape: CacheShape, heads: int) -> Plan:
        most_rows, table_width = rows.positions.shape[0], rows.block_tables.shape[1]
        splits = -(-table_width * shape.block_size // attention.SPLIT_KEYS)
        wanted = min(most_rows * splits, max(_SPREAD_CONTEXTS * splits, _LEAST_PARTIALS))
        capacity = max(most_rows, min(wanted, _MOST_PARTIAL_BYTES // (4 * heads * shape.value_dim)))
        plan: Any = Plan(
            self._scratch("num_tasks", (1,), "int32"),
            self._scratch("tasks", (capacity, attention.TASK_FIELDS), "int32"),
            self._scratch("partials_of_row", (most_rows, 2), "int32"),
            self._scratch("first_displaced", (most_rows,), "int32"),
            self._scratch("paths", (most_rows, MAX_SPECULATIVE_TOKENS), "int32"),
            self._scratch("sums", (capacity, heads, shape.value_dim), "float32"),
            self._scratch("softmaxes", (capacity, heads, 2), "float32"),
        )
        group_rows = attention.rows_per_task(heads, shape)
        if self._planned == (rows, plan, group_rows):
            return plan  # All layers of a pass share it.
        if self._recording is not None:
            self._planned = rows, plan, group_rows
        tree = [rows.count, rows.parents, rows.positions, rows.slots]
        tables = [rows.table_of_row, rows.block_tables]
        sizes = [MAX_SPECULATIVE_TOKENS, table_width, shape.block_size]
        fields = [plan.first_displaced, plan.paths, *tree, *tables, *sizes]
        self._op("trace_ancestors", rows.count, lambda n: n, fields, [], most_rows)
        inputs = [rows.count, rows.key_ranges, rows.table_of_row, plan.first_displaced]
        fields = [*plan[:3], *inputs, group_rows, attention.SPLIT_KEYS, capacity]
        self._op("plan_attention", rows.count, lambda _: 1, fields, [])
        return plan

    def move_kv(self, count: Buffer, cache: Any, sources: Buffer, destinations: Buffer) -> None:
        uses = count, cache.slots, sources, destinations
        moved = cache.slots, destinations
        self._submit(Launch(lambda _: rowwise.move_slots(*uses), count, uses, [], 1, moved))

    def build_mtp_rows(
        self,
        target: Any,
        next_tokens: Buffer,
        num_drafting: Buffer,
        drafting_rows: Buffer,
        head: Any,
        hidden_rows: Buffer,
    ) -> None:
        outputs = [head.count, hidden_rows, head.token_ids, head.positions, head.slots]
        inputs = [target.count, next_tokens, target.positions, target.slots]
        fields = [*outputs, *inputs, num_drafting, drafting_rows]
        head.count.bound, self._planned = target.count.bound, None
        self._op("build_mtp_rows", target.count, lambda _: 1, fields, outputs)

    def update_attn_mask_offsets(self, inputs: MaskInputs, key_ranges: Buffer) -> None:
        buffers: Sequence[Buffer] = inputs
        *lengths, full, cursors, is_blocked, states, rollback = buffers[1:]
        wide = [full, full.shape[1], cursors, is_blocked, states, states.shape[1], rollback]
        fields, changes = [key_ranges, *lengths, *wide], [key_ranges, cursors, states, rollback]
        self._op("clear", cursors, lambda _: key_ranges.shape[0], [key_ranges], [key_ranges])
        slots = lengths[0].shape[0]
        self._op("update_attn_mask_offsets", cursors, lambda _: slots, fields, changes)

    def sample(self, logits: Buffer, specs: Sequence[SampleSpec], out: Samples) -> None:
        self.sample_with_keys(logits, specs, out, None, None)

    def rank_drafts(
        self, logits: Buffer, specs: Sequence[SampleSpec], out: Samples, token_of_column: Buffer
    ) -> None:
        self.sample_with_keys(logits, specs, out, token_of_column, None)

    def sample_with_keys(
        self,
        logits: Buffer,
        specs: Sequence[SampleSpec],
        out: Samples,
        token_of_column: Buffer,
        noise_keys: Buffer,
    ) -> None:
        inputs: Any = self._sampler_inputs
        inputs.load(specs)
        saved = self._scratch("unedited", inputs.edit_columns.shape, "float32")
        edits, keys = (inputs.edit_columns, inputs.edits, saved), noise_keys or inputs.ints
        recipes = sampler.Recipes(inputs.floats, inputs.ints, inputs.masks, keys, edits)
        space = [self._scratch(*each) for each in sampler.work_space(*logits.shape)]
        results = [out.token_ids, out.logprobs]
        arguments = inputs.count, logits, token_of_column, recipes, specs, space, *results
        self._kernel(sampler.sample, *arguments, changes=results)

    def verify_drafts(
        self, count: Buffer, sampled_rows: Buffer, samples: Any, rows: Rows, next_tokens: Buffer
    ) -> None:
        inputs = [count, sampled_rows, samples.token_ids, rows.token_ids, rows.parents]
        fields = [next_tokens, *inputs, samples.token_ids.shape[1]]
        self._op("verify_drafts", count, lambda n: n, fields, [next_tokens], sampled_rows.shape[0])


def _buffers_in(values: Sequence[Any]) -> Iterator[DeviceBuffer]:
    for value in values:
        if isinstance(value, DeviceBuffer):
            yield value
        elif isinstance(value, tuple):
            yield from _buffers_in(value)
