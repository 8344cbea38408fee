"""Compiles every Triton kernel for one GPU, as the real adapter launches it for a large model.

Run as a program, since Triton chooses between compiling and interpreting when it is imported.
It prints a line of JSON for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
import types

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from fastdeploy_mtp.backend import (
    Activation,
    CacheShape,
    Latent,
    Norm,
    Routing,
    Samples,
    SampleSpec,
    StateRows,
    StateShape,
)
from fastdeploy_mtp.config import FP8, INT8
from fastdeploy_mtp.conformance.blocks import random_blocks
from fastdeploy_mtp.conformance.kv_cache import random_scales
from fastdeploy_mtp.models.rows import Limits, make_rows
from fastdeploy_mtp.sampling.logit_edits import only
from fastdeploy_mtp_backends.cuda.adapter import CudaBackend
from fastdeploy_mtp_backends.cuda.device import assemble_for_cuda_12
from fastdeploy_mtp_backends.cuda.kernels import rowwise

HIDDEN, HEADS, KV_HEADS, DIM = 4096, 32, 8, 128


class NoGpu:
    """A framework and a device that do nothing."""

    name, processors = "none", 108

    def allocate(self, size):
        return types.SimpleNamespace(data_ptr=lambda: 256)

    def pinned(self, size):
        return np.empty(size, np.uint8)

    def capture(self, launch, load):
        return launch() or launch

    run_op = copy = synchronize = lambda *_: None


def use_every_op(backend):
    def floats(width):
        return backend.buffer((128, width), "float32")

    rows = make_rows(backend, Limits(128, 128, 8, 4096, 64))
    count, x = rows.count, floats(HIDDEN)
    norm = Norm(backend.buffer((HIDDEN,), "float32"), 1e-5)
    matrices = []
    for bits, gated in [(16, None), (8, Activation.SILU), (4, None)]:
        matrix = backend.matrix(np.zeros((256, HIDDEN), np.float32), bits=bits, gated=gated)
        backend.linear(count, x, matrix, floats(matrix.outputs), norm=norm if gated else None)
        matrices.append(matrix)
        if bits > 4:
            backend.embed(count, matrix, rows.token_ids, x)
    for name in ("Q5_K", "Q6_K", "IQ4_XS", "UINT4", "E4M3"):
        blocks = random_blocks(np.random.default_rng(0), name, 256, HIDDEN, name == "UINT4")
        backend.linear(count, x, matrix := backend.matrix(blocks, bits=16), floats(256))
        backend.embed(count, matrix, rows.token_ids, x)
    backend.gather_rows(count, x, rows.slots, x)
    backend.mtp_norm_concat(count, x, norm, x, rows.slots, norm, floats(2 * HIDDEN))
    # The last is a trained head's.
    shapes = [(HEADS, KV_HEADS, DIM)] * 2 + [(HEADS, KV_HEADS, 64), (2, 2, 192)]
    for kv_type, (heads, kv_heads, dim) in zip([None, INT8, FP8, None], shapes, strict=True):
        scales = kv_type and random_scales(np.random.default_rng(0), kv_type, kv_heads, dim)
        cache = backend.kv_cache(CacheShape(kv_heads, dim, 64), 1, scales)
        qkv = floats((heads + 2 * kv_heads) * dim)
        backend.rope_and_cache(rows, qkv, floats(dim), cache)
        backend.attention(rows, qkv, cache, floats(heads * dim))
        backend.move_kv(count, cache, rows.slots, rows.slots)
    use_deepseeks_ops(backend, rows, floats)
    use_ops_of_qwen_gemma_and_gpt_oss(backend, rows, floats)
    samples = Samples(backend.buffer((128, 21), "int32"), floats(21))
    specs = [SampleSpec(1.0, top_p=0.9, num_logprobs=1, edits=only(1))]
    backend.sample(floats(151_936), specs, samples)
    backend.rank_drafts(floats(8192), specs, samples, rows.token_ids)
    backend._kernel(rowwise.add_parts, count, x, 4, x, changes=[x])
    wide = backend.buffer((512, 256), "float32")
    backend.linear(count, backend.buffer((512, HIDDEN), "float32"), matrices[0], wide)


def use_deepseeks_ops(backend, rows, floats):
    count, chosen, weights = rows.count, backend.buffer((128, 8), "int32"), floats(8)
    bias = backend.buffer((256,), "float32")
    backend.route(count, floats(256), bias, Routing(True, True, 2.5, 8, 4), chosen, weights)
    for bits in (8, 4):
        stack = backend.matrix_stack(
            np.zeros((8, 256, HIDDEN), "f4"), 8, bits=bits, gated=Activation.SILU
        )
        backend.grouped_linear(count, floats(HIDDEN), stack, chosen, floats(8 * 128))
    backend.add_weighted(count, floats(8 * HIDDEN), weights, floats(HIDDEN))
    backend.norm_heads(count, floats(576), Norm(backend.buffer((1, 512), "float32"), 1e-6), 64)
    cache = backend.kv_cache(CacheShape(1, 576, 64, Latent(512, 0.1)), 1)
    backend.rotate(rows, floats(128 * 192), floats(64), 192)
    backend.attention(rows, floats(128 * 576), cache, floats(128 * 512))


def use_ops_of_qwen_gemma_and_gpt_oss(backend, rows, floats):
    count, x, shape = rows.count, floats(HIDDEN), StateShape(16, 32, 128, 128, 4)
    states, qkv = backend.state_cache(shape, 2), floats(shape.channels)
    state_rows = StateRows(count, rows.parents, rows.slots, rows.slots)
    backend.causal_conv(state_rows, qkv, floats(shape.channels), states, floats(shape.channels))
    backend.gated_delta_rule(state_rows, qkv, floats(64), floats(32), states, x)
    backend.scatter_rows(count, x, rows.slots, x)
    backend.gate(count, x, Activation.GELU_TANH, x, x)
    backend.scale_rows(count, x, floats(1), HIDDEN)
    backend.soft_cap(count, floats(262_144), 30.0)
    backend.layer_norm(count, x, Norm(floats(HIDDEN), 1e-6), floats(HIDDEN), x)
    backend.clamp(count, x, floats(HIDDEN), x)
    for approximate in (False, True):
        backend.gelu(count, x, approximate)
    for heads, kv_heads, dim, has_sinks in [
        (16, 4, 256, False),
        (16, 2, 512, False),
        (64, 8, 64, True),
    ]:
        cache = backend.kv_cache(CacheShape(kv_heads, dim, 64), 1)
        sinks = backend.buffer((heads,), "float32") if has_sinks else None
        backend.attention(rows, floats(heads * dim), cache, floats(heads * dim), sinks)
    expert = random_blocks(np.random.default_rng(0), "MXFP4_PAIRS", 256, 2880)
    options = {"bits": 16, "gated": Activation.SWIGLU_OAI, "biases": np.zeros((4, 256))}
    stack, chosen = (
        backend.matrix_stack([expert] * 4, 4, **options),
        backend.buffer((128, 4), "int32"),
    )
    backend.grouped_linear(count, floats(2880), stack, chosen, floats(4 * 128))


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "products": sorted(
            set(re.findall(r"\b(?:wg)?mma\.[\w.]*?m\d+n\d+k\d+", kernel.asm["ptx"]))
        ),
        "prefetches": "cp.async" in kernel.asm["ptx"],
    }


def main(architecture):
    driver = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    assemble_for_cuda_12()
    kernels, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    backend = CudaBackend(NoGpu(), NoGpu())
    backend.record(lambda: use_every_op(backend))
    assert not {"paddle", "torch"} & sys.modules.keys()
    for kernel in kernels.values():
        print(json.dumps(describe(kernel)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
