"""The CPU back end: our vector kernels, called as Paddle custom ops."""

import ctypes
import functools
import math
import mmap
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from fastdeploy_mtp import host, native
from fastdeploy_mtp.backend import (
    Activation,
    Buffer,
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
    filled_buffer,
)
from fastdeploy_mtp.backend.stacked_rows import StackedRows
from fastdeploy_mtp.config import CPU_DEFAULTS, FP8, INT8, EngineConfig, refuse_unknown
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.messages import Clipping
from fastdeploy_mtp.native import run_op

from . import ranks
from .cpu_memory import SharedBuffer, interleaved_nodes, untouched_memory
from .cpu_weights import Packed, WeightPacker
from .sampler_inputs import SamplerInputs

# In the order of enum Isa in custom_ops/cpu/isa.h, which puts the best of an architecture last.
ISAS = ["plain", "avx2", "avx512_bw", "avx512_vnni", "avx512", "neon_dotprod", "neon_i8mm"]
_KV_TYPES = [None, INT8, FP8]  # in the order of enum KvType in custom_ops/common/kv_codec.h
_STATE_STRIP = 32  # as in custom_ops/cpu/kernels/kernels.h
_MAX_THREADS = 1024


def available_isas() -> list[str]:
    return [isa for number, isa in enumerate(ISAS) if native.load().fdmtp_supports_isa(number)]


@dataclass(frozen=True)
class Cache:
    memory: SharedBuffer
    scales: Buffer | None
    shape: CacheShape
    attributes: list[int]


@dataclass(frozen=True)
class States:
    inputs: SharedBuffer
    matrices: SharedBuffer
    shape: StateShape


def _state_sizes(shape: StateShape) -> tuple[int, int]:
    """The floats of one state's convolution inputs, and of its matrices."""
    columns = shape.value_dim + -shape.value_dim % _STATE_STRIP
    return (shape.conv_taps - 1) * shape.channels, shape.value_heads * shape.key_dim * columns


def _cache_attributes(shape: CacheShape, quant_type: str | None) -> list[int]:
    rank = shape.latent.rank if shape.latent else 0
    return [_KV_TYPES.index(quant_type), shape.kv_heads, shape.head_dim, shape.block_size, rank]


def _score_scale(shape: CacheShape) -> float:
    if shape.latent or shape.custom_score_scale:
        return shape.score_scale
    # Rounding once from float64 can differ in the last bit, which would change users' outputs.
    return float(1 / np.sqrt(np.float32(shape.head_dim)))


class CpuBackend:
    exact = True
    checks_first_runs = False
    defaults = CPU_DEFAULTS
    float_bytes = 2

    def __init__(self, config: EngineConfig) -> None:
        self._library = native.load()
        paddle.set_device("cpu")  # Training in this process follows it.
        isa = config.cpu_isa or available_isas()[-1]
        refuse_unknown("cpu_isa", [isa], ISAS)
        if isa not in available_isas():
            raise InputError(
                f"this processor cannot run cpu_isa {isa!r}, only {', '.join(available_isas())}"
            )
        threads = config.num_threads or host.usable_cores()
        if threads > _MAX_THREADS:
            raise InputError(f"num_threads must be at most {_MAX_THREADS}")
        self._library.fdmtp_set_threads(threads)
        self._traits = [isa, f"{threads} thread{'s' * (threads > 1)}"]
        if nodes := interleaved_nodes():
            self._traits.append(f"memory on {len(nodes)} NUMA nodes")
        self.arithmetic = f"cpu ({isa})"
        self._isa = ISAS.index(isa)
        self._packer, self.buffer_bytes = WeightPacker(self._isa, threads), 0
        self._tally = self.buffer((2,), "int64")
        self._sampler = SamplerInputs(self)
        self._replays: dict[tuple[object, ...], Callable[[], None]] = {}

    @property
    def description(self) -> str:
        cache = self._packer.cache
        cached = []
        if cache and cache.files.in_use:
            read = f"{host.mebibytes(cache.bytes_read)} from the " * bool(cache.bytes_read)
            cached = [f"{read}weight cache in {cache.folder}"]
        return f"cpu ({', '.join(self._traits + cached)})"

    def caches_weights(self, bits: int) -> bool:
        return self._packer.cache is not None and bits < 16  # bf16 is as quick to pack as to read.

    def available_memory(self) -> int:
        cache = self._packer.cache
        return max(0, host.available_memory() - (cache.bytes_to_copy if cache else 0))

    def buffer(self, shape: Sequence[int], dtype: str) -> SharedBuffer:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.buffer_bytes += size
        if size < mmap.PAGESIZE:
            return SharedBuffer(np.zeros(shape, dtype))
        return SharedBuffer(untouched_memory(size).view(dtype).reshape(shape))

    @property
    def weight_bytes(self) -> int:
        return self._packer.weight_bytes

    def matrix(
        self,
        weight: Weight | StackedRows,
        *,
        bits: int,
        gated: Activation | None = None,
        bias: np.ndarray | None = None,
    ) -> Packed:
        return self._packer.matrix(weight, bits, gated, bias)

    def matrix_stack(
        self,
        weights: Iterable[Weight | StackedRows],
        size: int,
        *,
        bits: int,
        gated: Activation | None = None,
        biases: np.ndarray | None = None,
    ) -> Packed:
        return self._packer.stack(weights, size, bits, gated, biases)

    def kv_block_bytes(self, shape: CacheShape, quant_type: str | None = None) -> int:
        return self._library.fdmtp_kv_block_bytes(*_cache_attributes(shape, quant_type))

    def kv_cache(self, shape: CacheShape, num_blocks: int, scales: KvScales | None = None) -> Cache:
        quant_type = scales.quant_type if scales else None
        memory = untouched_memory(num_blocks * self.kv_block_bytes(shape, quant_type))
        table = (
            filled_buffer(self, np.stack([scales.steps, scales.zero_points])) if scales else None
        )
        return Cache(SharedBuffer(memory), table, shape, _cache_attributes(shape, quant_type))

    def read_kv(self, cache: Cache, slots: np.ndarray) -> np.ndarray:
        out = np.empty((len(slots), *cache.shape.slot), np.float32)
        wanted = SharedBuffer(np.array(slots, np.int32))
        buffers = [SharedBuffer(out), cache.memory, cache.scales, wanted]
        self._run("fdmtp_read_kv", buffers, cache.attributes)
        return out

    def state_bytes(self, shape: StateShape) -> int:
        return 4 * sum(_state_sizes(shape))

    def state_cache(self, shape: StateShape, num_states: int) -> States:
        inputs, matrices = (
            SharedBuffer(untouched_memory(4 * size * num_states).view(np.float32))
            for size in _state_sizes(shape)
        )
        return States(inputs, matrices, shape)

    def clipping(self) -> Clipping:
        return Clipping(*self._tally.array.tolist())

    def reset_clipping(self) -> None:
        self._tally.write([0, 0])

    def join_ranks(self, rendezvous: Rendezvous) -> None:
        ranks.join(rendezvous)
        self._num_ranks = rendezvous.size

    def sum_over_ranks(self, rows: int, x: Buffer) -> None:
        own = x.read(rows)
        parts = np.empty((self._num_ranks, *own.shape), own.dtype)
        ranks.gather(SharedBuffer(own).tensor, SharedBuffer(parts.reshape(-1, own.shape[1])).tensor)
        x.write(functools.reduce(np.add, parts))

    def record(self, run_pass: Callable[[], None]) -> Callable[[], None]:
        library = self._library
        library.fdmtp_begin_recording()
        try:
            run_pass()
        finally:
            recording = library.fdmtp_end_recording()

        # Holding run_pass keeps alive the buffers that the recording points into.
        def replay(_owner: object = run_pass) -> None:
            library.fdmtp_replay(recording)

        weakref.finalize(replay, library.fdmtp_free_recording, recording)
        return replay

    def _run(self, name: str, buffers: Sequence[Any], *attributes: object) -> None:
        tensors = [buffer and buffer.tensor for buffer in buffers]
        run_op(name, *tensors, self._isa, *attributes)

    def _replay(self, key: tuple[object, ...], record: Callable[[], Callable[[], None]]) -> None:
        """For the ops between passes, when the caches are cold and Paddle's dispatch is slow."""
        if key not in self._replays:
            self._replays[key] = record()
        self._replays[key]()

    def _run_often(self, name: str, buffers: Sequence[Any]) -> None:
        self._replay((name, *buffers), lambda: self.record(lambda: self._run(name, buffers)))

    def embed(self, count: Buffer, table: Packed, token_ids: Buffer, out: Buffer) -> None:
        self._run("fdmtp_embed", [out, count, table.memory, token_ids], table.shape)

    def linear(
        self,
        count: Buffer,
        x: Buffer,
        matrix: Packed,
        out: Buffer,
        *,
        norm: Norm | None = None,
        accumulate: bool = False,
        first_column: int = 0,
    ) -> None:
        gain, epsilon = (norm.gain, norm.epsilon) if norm else (None, 0.0)
        buffers = [out, count, x, matrix.memory, gain]
        self._run("fdmtp_linear", buffers, matrix.shape, epsilon, accumulate, first_column)

    def grouped_linear(
        self, count: Buffer, x: Buffer, stack: Packed, chosen: Buffer, out: Buffer
    ) -> None:
        buffers = [out, count, x, stack.memory, chosen]
        self._run("fdmtp_grouped_linear", buffers, stack.shape, len(stack.memory.array))

    def route(
        self,
        count: Buffer,
        logits: Buffer,
        bias: Buffer,
        routing: Routing,
        chosen: Buffer,
        weights: Buffer,
    ) -> None:
        rule = [routing.groups, routing.chosen_groups, int(routing.sigmoid), int(routing.normalize)]
        self._run("fdmtp_route", [chosen, weights, count, logits, bias], rule, routing.scale)

    def add_weighted(self, count: Buffer, parts: Buffer, weights: Buffer, out: Buffer) -> None:
        self._run("fdmtp_add_weighted", [out, count, parts, weights])

    def norm_heads(self, count: Buffer, x: Buffer, norm: Norm, first_column: int = 0) -> None:
        self._run("fdmtp_norm_heads", [x, count, norm.gain], norm.epsilon, first_column)

    def rms_norm(self, count: Buffer, x: Buffer, norm: Norm, out: Buffer) -> None:
        self._run("fdmtp_rms_norm", [out, count, x, norm.gain], norm.epsilon)

    def gather_rows(self, count: Buffer, x: Buffer, indices: Buffer, out: Buffer) -> None:
        self._run("fdmtp_gather_rows", [out, count, x, indices])

    def scatter_rows(self, count: Buffer, x: Buffer, indices: Buffer, out: Buffer) -> None:
        self._run("fdmtp_scatter_rows", [out, count, x, indices])

    def gate(
        self,
        count: Buffer,
        gates: Buffer,
        activation: Activation,
        x: Buffer,
        out: Buffer,
        first_column: int = 0,
    ) -> None:
        self._run("fdmtp_gate", [out, count, gates, x], activation.value, first_column)

    def scale_rows(self, count: Buffer, x: Buffer, factors: Buffer, width: int) -> None:
        self._run("fdmtp_scale_rows", [x, count, factors], width)

    def soft_cap(self, count: Buffer, x: Buffer, cap: float) -> None:
        self._run("fdmtp_soft_cap", [x, count], float(cap))

    def layer_norm(self, count: Buffer, x: Buffer, norm: Norm, bias: Buffer, out: Buffer) -> None:
        self._run("fdmtp_layer_norm", [out, count, x, norm.gain, bias], norm.epsilon)

    def gelu(self, count: Buffer, x: Buffer, approximate: bool) -> None:
        self._run("fdmtp_gelu", [x, count], approximate)

    def clamp(self, count: Buffer, x: Buffer, bounds: Buffer, out: Buffer) -> None:
        self._run("fdmtp_clamp", [out, count, x, bounds])

    def causal_conv(
        self, rows: StateRows, x: Buffer, weights: Buffer, cache: States, out: Buffer
    ) -> None:
        self._run("fdmtp_causal_conv", [out, *rows, x, weights, cache.inputs])

    def gated_delta_rule(
        self, rows: StateRows, qkv: Buffer, gates: Buffer, rates: Buffer, cache: States, out: Buffer
    ) -> None:
        shape = cache.shape
        sizes = [shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim]
        self._run("fdmtp_gated_delta_rule", [out, *rows, qkv, gates, rates, cache.matrices], sizes)

    def rotate(self, rows: Rows, x: Buffer, rope_table: Buffer, head_dim: int) -> None:
        self._run("fdmtp_rotate", [x, rows.count, rope_table, rows.positions], head_dim)

    def rope_and_cache(self, rows: Rows, qkv: Buffer, rope_table: Buffer, cache: Cache) -> None:
        layout = [rope_table, rows.positions, rows.slots]
        buffers = [qkv, rows.count, cache.memory, cache.scales, *layout, self._tally]
        self._run("fdmtp_rope_and_cache", buffers, cache.attributes)

    def attention(
        self, rows: Rows, qkv: Buffer, cache: Cache, out: Buffer, sinks: Buffer | None = None
    ) -> None:
        layout = [rows.positions, rows.slots, rows.parents, rows.table_of_row, rows.block_tables]
        buffers = [
            out,
            rows.count,
            cache.memory,
            cache.scales,
            qkv,
            rows.key_ranges,
            *layout,
            sinks,
        ]
        self._run("fdmtp_attention", buffers, cache.attributes, _score_scale(cache.shape))

    def move_kv(self, count: Buffer, cache: Cache, sources: Buffer, destinations: Buffer) -> None:
        self._run("fdmtp_move_kv", [cache.memory, count, sources, destinations], cache.attributes)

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
        inputs = [embeddings, embedding_norm.gain, hidden, hidden_rows, hidden_norm.gain]
        epsilons = embedding_norm.epsilon, hidden_norm.epsilon
        self._run("fdmtp_mtp_norm_concat", [out, count, *inputs], *epsilons)

    def build_mtp_rows(
        self,
        target: Rows,
        next_tokens: Buffer,
        num_drafting: Buffer,
        drafting_rows: Buffer,
        head: Rows,
        hidden_rows: Buffer,
    ) -> None:
        outputs = [head.count, hidden_rows, head.token_ids, head.positions, head.slots]
        inputs = [target.count, next_tokens, target.positions, target.slots]
        self._run("fdmtp_build_mtp_rows", [*outputs, *inputs, num_drafting, drafting_rows])

    def update_attn_mask_offsets(self, inputs: MaskInputs, key_ranges: Buffer) -> None:
        self._replay((*inputs, key_ranges), lambda: self._record_mask_op(inputs, key_ranges))

    def _record_mask_op(self, inputs: Any, key_ranges: Buffer) -> Callable[[], None]:
        """Unlike our own ops, this one has FastDeploy's signature, and returns its result."""
        tensors = [buffer.tensor for buffer in inputs]
        results: list[paddle.Tensor] = []
        replay = self.record(
            lambda: results.extend(run_op("fdmtp_update_attn_mask_offsets", *tensors))
        )
        address = ctypes.cast(results[0].data_ptr(), ctypes.POINTER(ctypes.c_int32))
        result = np.ctypeslib.as_array(address, results[0].shape)

        def replay_and_copy() -> None:
            replay()
            key_ranges.write(result)

        return replay_and_copy

    def sample(self, logits: Buffer, specs: Sequence[SampleSpec], out: Samples) -> None:
        self._run_sampler(logits, specs, out, None)

    def rank_drafts(
        self, logits: Buffer, specs: Sequence[SampleSpec], out: Samples, token_of_column: Buffer
    ) -> None:
        self._run_sampler(logits, specs, out, token_of_column)

    def _run_sampler(
        self,
        logits: Buffer,
        specs: Sequence[SampleSpec],
        out: Samples,
        token_of_column: Buffer | None,
    ) -> None:
        inputs = self._sampler
        inputs.load(specs)
        buffers = [out.token_ids, out.logprobs, inputs.count, logits, token_of_column]
        recipes = [inputs.floats, inputs.ints, inputs.edit_columns, inputs.edits, inputs.masks]
        self._run_often("fdmtp_sample", buffers + recipes)

    def verify_drafts(
        self, count: Buffer, sampled_rows: Buffer, samples: Samples, rows: Rows, next_tokens: Buffer
    ) -> None:
        inputs = [count, sampled_rows, samples.token_ids, rows.token_ids, rows.parents]
        self._run_often("fdmtp_verify_drafts", [next_tokens, *inputs])
