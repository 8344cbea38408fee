"""Checks and times the CUDA kernels on a GPU, with torch in place of Paddle and nothing installed.

Run `python -m benchmarks.backends.gpu_kernels` in the checkout.
It needs nvcc, torch, triton, cuda-bindings,
msgspec and ml-dtypes. Targets: decode attention at 80% of the memory bandwidth, and products of
1 to 16 rows at 0.9x cuBLAS.
"""

import ctypes
import functools
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from backends.cuda.adapter import CudaBackend
from backends.cuda.device import Gpu, Memory
from fastdeploy_mtp import conformance
from fastdeploy_mtp.backend import Buffer, CacheShape, Norm, Rows, Samples, SampleSpec
from fastdeploy_mtp.config import FP8, INT8
from fastdeploy_mtp.conformance.kv_cache import random_scales
from fastdeploy_mtp.conformance.support import KINDS, floats, ints
from fastdeploy_mtp.models.rows import Limits, make_rows

# The shapes of an 8B Llama.
HIDDEN, INNER, HEADS, KV_HEADS, DIM, VOCABULARY = 4096, 14336, 32, 8, 128, 128_256
BLOCK = 64
UNCACHED_BYTES = 400 << 20  # A pass reads this much at least, which no L2 cache holds.
REPEATS = 20


class TorchFramework:
    def __init__(self, stream: int) -> None:
        self._stream = ctypes.c_void_p(stream)
        source = Path(__file__).parents[2] / "custom_ops/cuda/launch.cu"
        flags = ["-std=c++17", "-O3", "-fmad=false", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["nvcc", *flags, source, "-o", f"{folder}/ops.so"], check=True)
            self._library = ctypes.CDLL(f"{folder}/ops.so")

    def allocate(self, size: int) -> Memory:
        return torch.zeros(max(size, 1), dtype=torch.uint8)

    def run_op(self, name: str, threads: int, fields: Sequence[Memory | int]) -> None:
        words = np.array([each if isinstance(each, int) else each.data_ptr() for each in fields])
        launch = getattr(self._library, f"fdmtp_launch_{name}")
        launch.restype = ctypes.c_char_p
        if error := launch(words.tobytes(), ctypes.c_int64(threads), self._stream):
            raise RuntimeError(f"{name}: {error.decode()}")


class Case(NamedTuple):
    name: str
    bytes_read: int
    ours: Callable[[], object]  # ends with a read, and so waits for the GPU
    theirs: Callable[[], object] | None
    least_bandwidth: float = 0
    least_ratio: float = 0


def our_graph(
    backend: CudaBackend, op: Callable[[Any], None], operands: Sequence[Any], out: Buffer
) -> Any:
    def run_pass() -> None:
        for each in operands:
            op(each)

    replay = backend.record(run_pass)
    return lambda: ([replay() for _ in range(REPEATS)], out.read(1))


def torch_graph(run_pass: Callable[[], object]) -> Any:
    run_pass()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_pass()
    return lambda _owner=run_pass: [graph.replay() for _ in range(REPEATS)]


def seconds(*runs: Callable[[], object]) -> list[float]:
    """The runs take turns. The first round also warms them up."""
    best = [np.inf] * len(runs)
    for _, (index, run) in itertools.product(range(6), enumerate(runs)):
        started = time.perf_counter()
        run()
        torch.cuda.synchronize()
        best[index] = min(best[index], (time.perf_counter() - started) / REPEATS)
    return best


def bandwidth() -> float:
    source = torch.zeros(UNCACHED_BYTES, dtype=torch.float32)
    target = torch.empty_like(source)
    read, copy = seconds(torch_graph(source.sum), torch_graph(lambda: target.copy_(source)))
    return max(source.nbytes / read, 2 * source.nbytes / copy)


def products(backend: CudaBackend, outputs: int, inputs: int, bits: int) -> Iterator[Case]:
    weight = np.random.default_rng(0).standard_normal((outputs, inputs), np.float32)
    copies = range(-(-UNCACHED_BYTES // weight.size))
    ours = [backend.matrix(weight, bits=bits) for _ in copies]
    theirs = [torch.randn(outputs, inputs, dtype=torch.bfloat16) for _ in copies]

    def case(rows: int) -> Case:
        count, x = ints(backend, [rows]), floats(backend, weight[:rows])
        out = backend.buffer((rows, outputs), "float32")
        rounded = torch.randn(rows, inputs, dtype=torch.bfloat16)
        return Case(
            f"{KINDS[bits]} product, {rows} x {inputs} x {outputs}",
            len(copies) * weight.size * bits // 8,
            our_graph(backend, lambda w: backend.linear(count, x, w, out), ours, out),
            torch_graph(lambda: [functional.linear(rounded, w) for w in theirs]),
            least_ratio=0.9 * (rows <= 16),
        )

    return map(case, (1, 4, 16, 512))


def decoding_rows(backend: CudaBackend, streams: int, context: int) -> Rows:
    rows = make_rows(backend, Limits(streams, streams, streams, context, BLOCK))
    tables = np.random.default_rng(0).permutation(streams * context // BLOCK).reshape(streams, -1)
    rows.count.write([streams])
    rows.block_tables.write(tables)
    rows.table_of_row.write(range(streams))
    rows.positions.write([context - 1] * streams)
    rows.slots.write(tables[:, -1] * BLOCK + BLOCK - 1)
    rows.key_ranges.write([0, context] * streams)
    return rows


def attention(backend: CudaBackend, streams: int, context: int, kv_type: str | None) -> Case:
    rng, shape = np.random.default_rng(0), CacheShape(KV_HEADS, DIM, BLOCK)
    rows, blocks = decoding_rows(backend, streams, context), streams * context // BLOCK
    size = blocks * backend.kv_block_bytes(shape, kv_type)
    layers = range(max(4, UNCACHED_BYTES // size))
    scales = random_scales(rng, kv_type, KV_HEADS, DIM) if kv_type else None
    caches = [backend.kv_cache(shape, blocks, scales) for _ in layers]
    qkv = floats(backend, rng.normal(size=(streams, (HEADS + 2 * KV_HEADS) * DIM)))
    out = backend.buffer((streams, HEADS * DIM), "float32")
    queries = torch.randn(streams, HEADS, 1, DIM, dtype=torch.float16)
    stored = [torch.randn(2, streams, KV_HEADS, context, DIM, dtype=torch.float16) for _ in layers]
    attend = functools.partial(functional.scaled_dot_product_attention, queries, enable_gqa=True)
    return Case(
        f"{kv_type or 'fp16'} decode attention, {streams} x {context}",
        len(layers) * size,
        our_graph(backend, lambda cache: backend.attention(rows, qkv, cache, out), caches, out),
        torch_graph(lambda: [attend(*each) for each in stored]),
        least_bandwidth=0.8,
    )


def light_kernels(backend: CudaBackend, streams: int = 32) -> Iterator[Case]:
    rng, rows = np.random.default_rng(0), decoding_rows(backend, streams, BLOCK)
    x, states = floats(backend, rng.normal(size=(streams, HIDDEN))), torch.randn(streams, HIDDEN)
    norm = Norm(floats(backend, np.ones(HIDDEN)), 1e-5)
    ours = our_graph(backend, lambda out: backend.rms_norm(rows.count, x, norm, out), [x], x)
    theirs = torch_graph(lambda: functional.rms_norm(states, [HIDDEN], states[0]))
    yield Case(f"norm, {streams} rows", states.nbytes, ours, theirs)

    qkv = backend.buffer((streams, (HEADS + 2 * KV_HEADS) * DIM), "float32")
    table = backend.buffer((BLOCK, DIM), "float32")
    for kv_type in (None, INT8):
        scales = random_scales(rng, kv_type, KV_HEADS, DIM) if kv_type else None
        cache = backend.kv_cache(CacheShape(KV_HEADS, DIM, BLOCK), streams, scales)
        store = functools.partial(backend.rope_and_cache, rows, qkv, table)
        name = f"RoPE and {kv_type or 'fp16'} write, {streams} rows"
        yield Case(name, qkv.size, our_graph(backend, store, [cache], qkv), None)

    logits = floats(backend, rng.normal(0, 3, (streams, VOCABULARY)))
    scores = 3 * torch.randn(streams, VOCABULARY)
    out = Samples(backend.buffer((streams, 1), "int32"), backend.buffer((streams, 1), "float32"))

    def sample(specs: list[SampleSpec]) -> None:
        for _ in range(REPEATS):
            backend.sample(logits, specs, out)
            out.token_ids.read(1)

    def multinomial() -> None:
        for _ in range(REPEATS):
            torch.multinomial(scores.softmax(-1), 1).cpu()

    plain = [SampleSpec(temperature=1.0)] * streams
    yield Case(f"sampling, {streams} rows", scores.nbytes, lambda: sample(plain), multinomial)
    nucleus = [SampleSpec(temperature=1.0, top_p=0.9)]
    yield Case("sampling with top_p, 1 row", scores[0].nbytes, lambda: sample(nucleus), None)


def cases(backend: CudaBackend) -> Iterator[Case]:
    shapes = [(HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)]
    for shape, bits in itertools.product(shapes, KINDS):
        yield from products(backend, *shape, bits)
    for size, kv_type in itertools.product([(32, 4096), (1, 32768)], (None, INT8, FP8)):
        yield attention(backend, *size, kv_type)
    yield from light_kernels(backend)


def print_speeds(backend: CudaBackend) -> bool:
    peak, missed = bandwidth(), False
    print(f"\nBandwidth: {peak / 1e9:.0f} GB/s. torch runs at 16 bits, with no paging.")
    print(f"{'':<46} {'us a pass':>10} {'bandwidth':>10} {'over torch':>11}")
    for case in cases(backend):
        ours, *theirs = seconds(*filter(None, [case.ours, case.theirs]))
        share, ratio = case.bytes_read / ours / peak, theirs[0] / ours if theirs else np.nan
        misses = share < case.least_bandwidth or ratio < case.least_ratio
        figures = f"{ours * 1e6:>10.1f} {share:>10.0%} {ratio:>11.2f}"
        print(f"{case.name:<46} {figures}{'  MISSED' * misses}", flush=True)
        missed |= misses
    return not missed


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU")
    torch.set_default_device("cuda")
    stream = torch.cuda.Stream()  # The default one cannot be captured.
    torch.cuda.set_stream(stream)
    framework = TorchFramework(stream.cuda_stream)
    framework.allocate(1)  # This makes torch's context current.
    backend = CudaBackend(framework, Gpu(stream.cuda_stream))
    is_right = conformance.print_table(backend)
    return int(not (print_speeds(backend) and is_right))


if __name__ == "__main__":
    sys.exit(main())
