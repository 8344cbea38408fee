"""Settles how a draft model is loaded, and knows a good one for some models that lack a drafter."""

import dataclasses
from typing import NamedTuple

from fastdeploy_mtp.config import EngineConfig, SpeculativeConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.model_folder import read_config
from fastdeploy_mtp.ipc.messages import KVCapacity, Pools
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.models.draft_model import DRAFT_SLOTS, STATES_PER_REQUEST
from fastdeploy_mtp.models.families import read_model_config, text_settings
from fastdeploy_mtp.models.rows import Limits

# Earlier text seldom changes a small model's guess, but it would have to read all of it.
_DEFAULT_CONTEXT = 4096
_LEAST_TOKENS_A_PASS = 256
_SHARE_OF_KV_MEMORY = 0.2
_LARGEST_SHARE = 0.5


class _Pair(NamedTuple):
    model_type: str
    vocab_sizes: tuple[int, ...]
    fewest_weights: float  # A draft model pays only at about a sixth of the target's size.
    draft_model: str


_PAIRS = [
    _Pair("llama", (49152,), 1e9, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    _Pair("smollm3", (128256,), 1e9, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    _Pair("llama", (128256,), 7e9, "meta-llama/Llama-3.2-1B-Instruct"),
    _Pair("qwen2", (151936, 152064), 3e9, "Qwen/Qwen2.5-0.5B-Instruct"),
    _Pair("qwen3", (151936,), 3.5e9, "Qwen/Qwen3-0.6B"),
    _Pair("gemma3_text", (262144, 262208), 3e9, "google/gemma-3-270m-it"),
]


def known_draft_model(files: ModelFiles) -> str | None:
    model_type = text_settings(read_config(files.folder)).get("model_type")
    for pair in _PAIRS:
        is_family = pair.model_type == model_type and files.config.vocab_size in pair.vocab_sizes
        if is_family and files.checkpoint.size >= pair.fewest_weights:
            return pair.draft_model
    return None


def size_warnings(target: ModelFiles) -> list[str]:
    if not (target.draft_model and target.checkpoint.size):
        return []
    share = Checkpoint.open(target.draft_model).size / target.checkpoint.size
    warning = (
        f"The draft model has {share:.0%} of the model's size, so it will seldom pay. A sixth or "
        "less is best."
    )
    return [warning] * (share > _LARGEST_SHARE)


def draft_pools(limits: Limits, capacity: KVCapacity, target: LoadPlan) -> Pools:
    """With room for one context at least. A request that finds none goes without its drafts."""
    per_context = -(-limits.context // limits.block_size)
    room = _SHARE_OF_KV_MEMORY * target.options.gpu_memory_utilization * capacity.available_bytes
    fitting = int(room) // (capacity.block_bytes + capacity.window_block_bytes)
    blocks = max(per_context, min(fitting, limits.sequences * per_context))
    if of_target := target.config.num_gpu_blocks_override:
        for_drafts = limits.sequences * (-(-DRAFT_SLOTS // limits.block_size) + 1)
        blocks = min(blocks, of_target + for_drafts)
    return Pools(blocks, blocks, STATES_PER_REQUEST * limits.sequences, limits.window)


def plan_draft_model(target: LoadPlan) -> LoadPlan:
    """It is one piece, serves only text, and keeps a 16-bit cache."""
    folder, config = target.files.draft_model, target.config
    assert folder
    precision = config.speculative_config.quantization.lower()
    context = config.speculative_config.max_model_len or _DEFAULT_CONTEXT
    longest = read_model_config(folder).max_position_embeddings
    if longest < 2 * DRAFT_SLOTS:
        raise InputError(f"the draft model {folder} has a context of only {longest} tokens")
    plan = LoadPlan(
        EngineConfig(
            str(folder),
            quantization=None if precision == "bf16" else precision,
            kv_cache_quant_type="none",
            speculative_config=SpeculativeConfig("none"),
            max_model_len=min(longest, max(context, DRAFT_SLOTS) + DRAFT_SLOTS),
            max_num_seqs=target.limits.sequences,
            max_num_batched_tokens=max(_LEAST_TOKENS_A_PASS, target.limits.tokens),
            block_size=config.block_size,
            limit_mm_per_prompt={"image": 0},
        )
    )
    plan.limits = dataclasses.replace(plan.limits, sampled_tokens=target.limits.drafting_tokens)
    return plan
