"""Times the kernels against the memory's bandwidth, and against torch's at 16 bits with no paging.

Targets: decode attention at 80% of the bandwidth, and products of 1 to 16 rows at 0.9x cuBLAS.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

from benchmarks.backends import shapes
from benchmarks.backends.card.on_torch import IS_REHEARSAL, create_backend
from fastdeploy_mtp.backend import Buffer, CacheShape, Norm, Rows, Samples, SampleSpec
from fastdeploy_mtp.config import FP8, INT8
from fastdeploy_mtp.conformance.kv_cache import random_scales
from fastdeploy_mtp.conformance.support import KINDS, floats, ints
from fastdeploy_mtp.models.rows import Limits, make_rows
from fastdeploy_mtp_backends.cuda import adapter
from fastdeploy_mtp_backends.cuda.adapter import CudaBackend

_, HIDDEN, INNER, HEADS, KV_HEADS, VOCABULARY = shapes.TINY if IS_REHEARSAL else shapes.EIGHT_B
DIM, BLOCK = HIDDEN // HEADS, 64
# A pass reads at least these bytes, which no L2 cache holds.
UNCACHED_BYTES, REPEATS, ROUNDS = (64, 1, 1) if IS_REHEARSAL else (400 << 20, 20, 6)
CONTEXTS = [(2, 64)] if IS_REHEARSAL else [(32, 4096), (1, 32768)]  # streams and tokens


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
    if IS_REHEARSAL:
        return run_pass
    run_pass()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_pass()
    return lambda _owner=run_pass: [graph.replay() for _ in range(REPEATS)]


def seconds(*runs: Callable[[], object]) -> list[float]:
    """The runs take turns. The first round also warms them up."""
    best = [np.inf] * len(runs)
    for _, (index, run) in itertools.product(range(ROUNDS), enumerate(runs)):
        started = time.perf_counter()
        run()
        (torch.cpu if IS_REHEARSAL else torch.cuda).synchronize()
        best[index] = min(best[index], (time.perf_counter() - started) / REPEATS)
    return best


def bandwidth() -> float:
    source = torch.zeros(UNCACHED_BYTES, device="cpu" if IS_REHEARSAL else "cuda")
    target = torch.empty_like(source)
    read, copy = seconds(torch_graph(source.sum), torch_graph(lambda: target.copy_(source)))
    return max(source.nbytes / read, 2 * source.nbytes / copy)


def products(backend: CudaBackend, outputs: int, inputs: int, bits: int) -> Iterator[Case]:
    weight = np.random.default_rng(0).standard_normal((outputs, inputs), np.float32)
    copies = range(-(-UNCACHED_BYTES // weight.size))
    with mock.patch.object(adapter, "pack", return_value=adapter.pack(weight, bits, False, None)):
        ours = [backend.matrix(weight, bits=bits) for _ in copies]
    theirs = [torch.randn(outputs, inputs, dtype=torch.bfloat16) for _ in copies]

    def case(rows: int) -> Case:
        count, x = ints(backend, [rows]), floats(backend, np.resize(weight, (rows, inputs)))
        out = backend.buffer((rows, outputs), "float32")
        rounded = torch.randn(rows, inputs, dtype=torch.bfloat16)
        return Case(
            f"{KINDS[bits]} product, {rows} x {inputs} x {outputs}",
            len(copies) * weight.size * bits // 8,
            our_graph(backend, lambda w: backend.linear(count, x, w, out), ours, out),
            torch_graph(lambda: [functional.linear(rounded, w) for w in theirs]),
            least_ratio=0.9 * (rows <= 16),
        )

    return map(case, (1, 4, 16, 128, 512))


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
    for kind, temperature in {"narrow": 0.5, "wide": 2.0}.items():
        run = functools.partial(sample, [SampleSpec(temperature, top_p=0.9)])
        yield Case(f"sampling with a {kind} top_p, 1 row", scores[0].nbytes, run, None)


def cases(backend: CudaBackend) -> Iterator[Case]:
    """Those with targets come first, in case the time runs out."""
    for size, kv_type in itertools.product(CONTEXTS, (None, INT8, FP8)):
        yield attention(backend, *size, kv_type)
    sizes = [(HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)]
    for bits, size in itertools.product(KINDS, sizes):
        yield from products(backend, *size, bits)
    yield from light_kernels(backend)


def speeds() -> Iterator[dict[str, Any]]:
    backend, peak = create_backend(), bandwidth()
    yield {"name": "bandwidth", "gigabytes_per_second": peak / 1e9}
    for case in cases(backend):
        ours, *theirs = seconds(*filter(None, [case.ours, case.theirs]))
        share, ratio = case.bytes_read / ours / peak, theirs[0] / ours if theirs else None
        is_met = share >= case.least_bandwidth and (ratio or 0) >= case.least_ratio
        figures = {"microseconds": ours * 1e6, "share_of_bandwidth": share, "over_torch": ratio}
        yield {"name": case.name, "ok": is_met or IS_REHEARSAL, **figures}
