"""Turns an engine's options into a warmed-up step runner."""

from collections.abc import Sequence

from fastdeploy_mtp.backend import Backend, KvScales, create_backend
from fastdeploy_mtp.config import EngineConfig, SpeculativeConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.messages import Ready
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.decoder import Decoder
from fastdeploy_mtp.models.mtp_head import MtpHead
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.quantization.settings import resolve_quantization
from fastdeploy_mtp.speculative.drafter import Drafter
from fastdeploy_mtp.speculative.mtp import MtpProposer, WaitingRows
from fastdeploy_mtp.speculative.proposer import Proposer
from fastdeploy_mtp.speculative.suffix import SuffixProposer
from fastdeploy_mtp.worker.grammar import Matchers
from fastdeploy_mtp.worker.kv_setup import CacheScales, find_scales
from fastdeploy_mtp.worker.model_files import ModelFiles
from fastdeploy_mtp.worker.runner import StepRunner
from fastdeploy_mtp.worker.target import Target
from fastdeploy_mtp.worker.warm_up import measure_costs, run_every_size, warm_up
from fastdeploy_mtp.worker.weights import load_weights, mebibytes


def load_runner(
    config: EngineConfig, tapped_layers: Sequence[int] = ()
) -> tuple[StepRunner, Ready]:
    """`tapped_layers` are for a head that is yet to be trained."""
    files = ModelFiles(config)
    quantization = resolve_quantization(config, files.config.quantization)
    scales = find_scales(config, quantization, files)
    speculative = config.speculative_config
    max_drafts = speculative.max_drafts
    limits = _limits(config, files.config, max_drafts)

    backend = create_backend(config)
    model, head = load_weights(backend, files, limits, quantization.wint8, tapped_layers)
    shapes = [model.cache_shape] * files.config.num_hidden_layers
    shapes += [head.cache_shape] if head else []
    block_bytes = sum(backend.kv_block_bytes(shape, scales.quant_type) for shape in shapes)
    num_blocks = _count_blocks(config, limits, block_bytes, backend.available_memory())
    matchers = Matchers(files.folder, files.config.vocab_size, limits.sequences)
    runner = _make_runner(backend, model, head, limits, num_blocks, scales, speculative, matchers)

    warnings = [*scales.warnings, *files.head_warnings()]
    pool_tokens = num_blocks * config.block_size
    max_model_len = min(limits.context, pool_tokens)
    if config.max_model_len and max_model_len < config.max_model_len:
        warnings.append(
            f"The KV pool holds only {max_model_len} tokens, so max_model_len is lowered to that."
        )
    sources = " and ".join(["MTP"] * bool(head) + ["suffix"] * speculative.uses_suffix)
    speculation = f"up to {max_drafts} {sources} drafts" if sources else "no speculation"
    if files.head:
        speculation += f" ({files.describe_head()})"
    elif speculative.method == "auto":
        speculation += " (`fastdeploy-mtp train-mtp` makes a head for this model)"
    cache = f"{scales.quant_type or 'unquantised'} KV cache"
    cache += f" with scales from {scales.source}" if scales.quant_type else ""
    kv_bytes = num_blocks * block_bytes
    summary = (
        f"{backend.description}, {'wint8' if quantization.wint8 else 'bf16'} weights, {cache}, "
        f"{speculation}. Memory: weights {mebibytes(backend.weight_bytes)}, buffers "
        f"{mebibytes(backend.buffer_bytes)}, KV pool {mebibytes(kv_bytes)} for "
        f"{pool_tokens:,} tokens"
    )
    return runner, Ready(
        num_blocks, max_model_len, max_drafts, scales.quant_type, kv_bytes, summary, warnings
    )


def choose_context(config: EngineConfig, model: ModelConfig) -> int:
    context = config.max_model_len or model.max_position_embeddings
    if context > model.max_position_embeddings:
        raise InputError(
            f"max_model_len {context} is above the model's max_position_embeddings, "
            f"{model.max_position_embeddings}"
        )
    return context


def _limits(config: EngineConfig, model: ModelConfig, max_drafts: int) -> Limits:
    rows, context = config.max_num_batched_tokens, choose_context(config, model)
    sequences = min(config.max_num_seqs, rows)
    sampled_rows = min(rows, sequences * (1 + max_drafts))
    return Limits(rows, sampled_rows, sequences, context, config.block_size)


def _count_blocks(config: EngineConfig, limits: Limits, block_bytes: int, available: int) -> int:
    usable = config.max_num_seqs * -(-limits.context // config.block_size)
    affordable = int(available * config.gpu_memory_utilization) // block_bytes
    num_blocks = config.num_gpu_blocks_override or max(1, min(usable, affordable))
    if num_blocks * block_bytes > available:
        raise InputError(
            f"{num_blocks:,} KV blocks need {mebibytes(num_blocks * block_bytes)}, but "
            f"{mebibytes(available)} is available. Lower num_gpu_blocks_override or free some "
            "memory"
        )
    return num_blocks


def _make_runner(
    backend: Backend,
    model: Decoder,
    head: MtpHead | None,
    limits: Limits,
    num_blocks: int,
    scales: CacheScales,
    speculative: SpeculativeConfig,
    matchers: Matchers,
) -> StepRunner:
    layers: Sequence[KvScales | None] = scales.layers or [None] * model.config.num_hidden_layers
    caches = [backend.kv_cache(model.cache_shape, num_blocks, each) for each in layers]
    target = Target(backend, model, limits, caches, reject_drafts=speculative.benchmark_mode)
    proposers: list[Proposer] = [SuffixProposer(speculative)] if speculative.uses_suffix else []
    mtp = None
    if head:
        cache = backend.kv_cache(head.cache_shape, num_blocks, scales.head)
        waiting = WaitingRows(target.rows, model.hidden, model.taps, target.next_tokens)
        mtp = MtpProposer(backend, head, limits, cache, waiting, speculative.num_model_steps)
        proposers.append(mtp)
    drafter = Drafter(proposers) if proposers else None
    runner = StepRunner(backend, target, drafter, limits, matchers)
    if backend.checks_first_runs:
        run_every_size(runner, num_blocks * limits.block_size)
    warm_up(runner, speculative.max_drafts)
    if drafter and speculative.adaptive:
        drafter.costs = measure_costs(runner, mtp)
        if mtp:
            mtp.on_pass = drafter.costs.observe_head
    backend.reset_clipping()
    return runner
