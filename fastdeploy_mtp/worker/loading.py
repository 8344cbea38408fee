"""Turns an engine's options into a warmed-up step runner."""

from pathlib import Path

from fastdeploy_mtp.backend import create_backend
from fastdeploy_mtp.config import EngineConfig, SpeculativeConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.messages import Ready
from fastdeploy_mtp.models.checkpoint import Checkpoint
from fastdeploy_mtp.models.config import ModelConfig, read_model_config
from fastdeploy_mtp.models.files import locate
from fastdeploy_mtp.models.head_files import find_bundled_head
from fastdeploy_mtp.models.layers import Limits
from fastdeploy_mtp.models.llama import Llama, read_embeddings
from fastdeploy_mtp.models.mtp_head import MtpHead
from fastdeploy_mtp.worker.runner import StepRunner

_MEGABYTE = 2**20


def load_runner(config: EngineConfig) -> tuple[StepRunner, Ready]:
    folder = locate(config.model)
    model_config = read_model_config(folder)
    checkpoint = Checkpoint(folder)
    fingerprint = checkpoint.fingerprint()
    speculative = config.speculative_config
    head_folder = _find_head(speculative, fingerprint)
    max_drafts = speculative.num_speculative_tokens if head_folder else 0
    limits = _limits(config, model_config, max_drafts)

    backend = create_backend(config)
    model = Llama(backend, checkpoint, model_config, limits, int8=config.quantization == "wint8")
    block_bytes = model_config.num_hidden_layers * backend.kv_block_bytes(model.cache_shape)
    head, warnings = None, []
    if head_folder:
        _, lm_head = read_embeddings(checkpoint, model_config)
        head = MtpHead(backend, head_folder, model.embedding, lm_head, limits)
        block_bytes += backend.kv_block_bytes(head.cache_shape)
        if head.config.base_fingerprint != fingerprint:
            warnings.append(
                f"The head in {head_folder} was trained for other weights "
                f"({head.config.base_model}). Output is unchanged, but may be slower."
            )

    num_blocks = _count_blocks(config, limits, block_bytes, backend.available_memory())
    max_model_len = min(limits.context, num_blocks * config.block_size)
    if config.max_model_len and max_model_len < config.max_model_len:
        warnings.append(
            f"The KV pool holds only {max_model_len} tokens, so max_model_len is lowered to that."
        )
    runner = StepRunner(backend, model, head, limits, num_blocks, speculative.adaptive)
    runner.warm_up(max_drafts)
    speculation = f"MTP with up to {max_drafts} drafts" if head else "no speculation"
    if not head and speculative.method == "auto":
        speculation += " (`fastdeploy-mtp train-mtp` makes a head for this model)"
    summary = (
        f"{backend.description}, {config.quantization or 'bf16'} weights, {speculation}, "
        f"KV pool of {num_blocks * config.block_size:,} tokens "
        f"({num_blocks * block_bytes // _MEGABYTE:,} MiB)"
    )
    return runner, Ready(num_blocks, max_model_len, max_drafts, summary, warnings)


def _find_head(speculative: SpeculativeConfig, fingerprint: str) -> Path | None:
    if speculative.method == "none":
        return None
    folder = locate(speculative.model) if speculative.model else find_bundled_head(fingerprint)
    if folder is None and speculative.method == "mtp":
        raise InputError(
            "no MTP head is bundled for these weights. Make one with `fastdeploy-mtp train-mtp "
            '--model MODEL --output DIR`, and name DIR as "model" in speculative_config'
        )
    return folder


def _limits(config: EngineConfig, model: ModelConfig, max_drafts: int) -> Limits:
    context = config.max_model_len or model.max_position_embeddings
    if context > model.max_position_embeddings:
        raise InputError(
            f"max_model_len {context} is above the model's max_position_embeddings, "
            f"{model.max_position_embeddings}"
        )
    rows = config.max_num_batched_tokens
    sequences = min(config.max_num_seqs, rows)
    sampled_rows = min(rows, sequences * (1 + max_drafts))
    return Limits(rows, sampled_rows, sequences, context, config.block_size)


def _count_blocks(config: EngineConfig, limits: Limits, block_bytes: int, available: int) -> int:
    usable = config.max_num_seqs * -(-limits.context // config.block_size)
    affordable = int(available * config.gpu_memory_utilization) // block_bytes
    num_blocks = config.num_gpu_blocks_override or max(1, min(usable, affordable))
    if num_blocks * block_bytes > available:
        raise InputError(
            f"{num_blocks:,} KV blocks need {num_blocks * block_bytes // _MEGABYTE:,} MiB, but "
            f"{available // _MEGABYTE:,} MiB is available. Lower num_gpu_blocks_override or "
            "free some memory"
        )
    return num_blocks
