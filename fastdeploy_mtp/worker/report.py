"""What a worker tells the engine and the user once it is ready."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence

from fastdeploy_mtp.backend.blocks import BLOCK_TYPES
from fastdeploy_mtp.host import mebibytes
from fastdeploy_mtp.ipc.messages import Ready
from fastdeploy_mtp.loader.draft_models import known_draft_model, size_warnings
from fastdeploy_mtp.loader.hub import hub_name
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.quantization.settings import BF16
from fastdeploy_mtp.worker.model_runner import ModelRunner

_TYPE_NAMES = {"UINT4": "4-bit", "UINT8": "8-bit", "MXFP4_PAIRS": "MXFP4", "F8_E4M3": "FP8"}


def report_ready(
    plan: LoadPlan,
    runner: ModelRunner,
    kv_bytes: int,
    weight_bytes: Sequence[int],
    notes: Sequence[str] = (),
) -> Ready:
    """`kv_bytes` is summed over the workers, and `weight_bytes` has an entry for each."""
    config, scales, backend = plan.config, plan.scales, runner.backend
    warnings = [
        *scales.warnings,
        *plan.files.head_warnings(),
        *plan.files.image_warnings,
        *size_warnings(plan.files),
        *_widening(plan),
    ]
    pool_tokens = runner.pools.blocks * config.block_size
    max_model_len = min(plan.limits.context, pool_tokens)
    if config.max_model_len and max_model_len < config.max_model_len:
        warnings.append(
            f"The KV pool holds only {max_model_len} tokens, so max_model_len is lowered to that."
        )
    cache = f"{scales.quant_type or 'unquantised'} KV cache"
    cache += f" with scales from {scales.source}" if scales.quant_type else ""
    weights = f"{plan.files.describe_adapter()}{_weights(plan)}"
    parts = backend.description, weights, cache, _speculation(plan, runner), *notes
    parts += tuple(_long_rope(plan))
    if runner.encoder:
        parts += (f"up to {config.max_images} images a prompt",)
    summary = (
        f"{', '.join(parts)}. Memory: weights {' + '.join(map(mebibytes, weight_bytes))}, buffers "
        f"{mebibytes(backend.buffer_bytes)}, KV pool {mebibytes(kv_bytes)} for "
        f"{pool_tokens:,} tokens"
    )
    if runner.pools.states:
        summary += f" and {runner.pools.states} recurrent states"
    max_drafts = config.speculative_config.max_drafts if runner.drafter else 0
    return Ready(
        runner.pools,
        max_model_len,
        max_drafts,
        scales.quant_type,
        kv_bytes,
        summary,
        warnings,
        bool(runner.encoder),
        plan.options,
    )


def _weights(plan: LoadPlan) -> str:
    if plan.config.has_dummy_weights:
        return f"random {plan.precision}"
    sizes: Counter[str] = Counter()
    for tensor in plan.files.checkpoint.tensors.values():
        if tensor.dtype in BLOCK_TYPES or (tensor.dtype == "F8_E4M3" and plan.keeps_fp8):
            sizes[_TYPE_NAMES.get(tensor.dtype, tensor.dtype)] += tensor.size
    if not sizes:
        return str(plan.precision)
    names = " and ".join(name for name, _ in sizes.most_common())
    return f"{names} weights as published, and otherwise {plan.precision}"


def _widening(plan: LoadPlan) -> Iterator[str]:
    tensors = plan.files.checkpoint.tensors.values()
    if widened := [each for each in tensors if each.is_quantized and each.dtype not in BLOCK_TYPES]:
        yield (
            f"The {' and '.join(sorted({each.dtype for each in widened}))} weights have no kernels "
            f"of their own, and were widened to 8 bits. They take "
            f"{mebibytes(sum(each.size for each in widened))}."
        )
    named = plan.files.checkpoint.tensors
    gates = [name for name in named if name.endswith(".gate_proj.weight")]
    pairs = [(named[name], named.get(name.replace(".gate_proj.", ".up_proj."))) for name in gates]
    if sizes := [2 * a.size for a, b in pairs if b and a.block_format != b.block_format]:
        yield (
            f"{len(sizes)} MLPs have gate and up projections of different formats, which were "
            f"widened to 8 bits. They take {mebibytes(sum(sizes))}."
        )
    if merged := [each for each in tensors if each.was_quantized and not each.is_quantized]:
        yield (
            f"The adapter changes {len(merged)} of the base's quantised matrices. Those lose their "
            f"codes, and are served as {plan.precision}."
            + " Quantization wint8 would halve their memory."
            * (plan.precision == BF16)
        )


def _long_rope(plan: LoadPlan) -> Iterator[str]:
    for rope in {cache.rotary.rope for cache in plan.files.config.kv_caches}:
        if rope and rope.takes_long_factors(plan.limits.max_model_len):
            yield (
                "longrope's long factors at every position (a max_model_len of at most "
                f"{rope.original_max_position_embeddings} takes the short ones)"
            )


def _speculation(plan: LoadPlan, runner: ModelRunner) -> str:
    if not runner.drafter:
        return "no speculation"
    speculative, files = plan.config.speculative_config, plan.files
    text = f"up to {speculative.max_drafts} drafts a step from {' and '.join(runner.drafter.names)}"
    if files.head:
        return f"{text} ({files.describe_head()})"
    if folder := files.draft_model:
        return f"{text} ({hub_name(folder) or folder})"
    if speculative.uses_head and (name := known_draft_model(files)):
        flag = f"--speculative-config '{json.dumps({'model': name})}'"
        return f"{text} (for more speed, let a small model draft: {flag})"
    if speculative.uses_head:
        return f"{text} (`fastdeploy-mtp train-mtp` makes an MTP head for this model)"
    return text
