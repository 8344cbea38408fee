"""Turns an engine's options into a warmed-up step runner."""

import functools
from collections.abc import Mapping, Sequence

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.messages import Ready
from fastdeploy_mtp.ipc.stage_messages import LEADER, Allocate, MeasureRoom, Place, Room
from fastdeploy_mtp.models.rows import Limits, make_rows
from fastdeploy_mtp.speculative.drafter import Drafter
from fastdeploy_mtp.speculative.mtp import MtpProposer, WaitingRows
from fastdeploy_mtp.speculative.proposer import Proposer
from fastdeploy_mtp.speculative.suffix import SuffixProposer
from fastdeploy_mtp.worker.blueprint import Blueprint
from fastdeploy_mtp.worker.grammar import Matchers
from fastdeploy_mtp.worker.holding import Holding, mebibytes
from fastdeploy_mtp.worker.layers import Layers, OwnLayers
from fastdeploy_mtp.worker.runner import StepRunner
from fastdeploy_mtp.worker.split.ring import Ring
from fastdeploy_mtp.worker.split.stage import Stage, share_head_passes
from fastdeploy_mtp.worker.split.team import Team
from fastdeploy_mtp.worker.split.wiring import Wiring
from fastdeploy_mtp.worker.target import Target
from fastdeploy_mtp.worker.warm_up import measure_costs, run_every_size, warm_up


def load_runner(
    config: EngineConfig, tapped_layers: Sequence[int] = (), team: Team | None = None
) -> tuple[StepRunner, Ready]:
    """`tapped_layers` are for what is yet to be trained. A split model needs a `team`."""
    assert bool(team) == (config.num_workers > 1)
    blueprint = Blueprint(config, tapped_layers)
    files, scales = blueprint.files, blueprint.scales
    wiring = team.start() if team else None
    held = Holding(blueprint, wiring)
    if team:
        team.begin_loading(functools.cache(held.identity))
    held.load()
    loaded = team.reports() if team else {}
    rooms: dict[Place, Room] = {LEADER: held.room()} | (team.ask(MeasureRoom()) if team else {})
    num_blocks = _count_blocks(config, blueprint.limits, rooms)
    if team:
        team.ask(Allocate(num_blocks))
    runner = _make_runner(blueprint, held, num_blocks, team, wiring)

    warnings = [*scales.warnings, *files.head_warnings()]
    pool_tokens = num_blocks * config.block_size
    max_model_len = min(blueprint.limits.context, pool_tokens)
    if config.max_model_len and max_model_len < config.max_model_len:
        warnings.append(
            f"The KV pool holds only {max_model_len} tokens, so max_model_len is lowered to that."
        )
    weight_bytes = [held.backend.weight_bytes, *(each.weight_bytes for each in loaded.values())]
    kv_bytes = num_blocks * sum(room.block_bytes for room in rooms.values())
    summary = (
        f"{held.backend.description}, {_describe(blueprint, team)}. Memory: weights "
        f"{' + '.join(map(mebibytes, weight_bytes))}, buffers "
        f"{mebibytes(held.backend.buffer_bytes)}, KV pool {mebibytes(kv_bytes)} for "
        f"{pool_tokens:,} tokens"
    )
    max_drafts = config.speculative_config.max_drafts
    return runner, Ready(
        num_blocks, max_model_len, max_drafts, scales.quant_type, kv_bytes, summary, warnings
    )


def _describe(blueprint: Blueprint, team: Team | None) -> str:
    files, scales, config = blueprint.files, blueprint.scales, blueprint.config
    speculative = config.speculative_config
    sources = " and ".join(["MTP"] * bool(files.head) + ["suffix"] * speculative.uses_suffix)
    speculation = (
        f"up to {speculative.max_drafts} {sources} drafts" if sources else "no speculation"
    )
    if files.head:
        speculation += f" ({files.describe_head()})"
    elif speculative.method == "auto":
        speculation += " (`fastdeploy-mtp train-mtp` makes a head for this model)"
    cache = f"{scales.quant_type or 'unquantised'} KV cache"
    cache += f" with scales from {scales.source}" if scales.quant_type else ""
    parts = [str(blueprint.precision), cache, speculation]
    if len(blueprint.stages) > 1:
        parts.append(f"stages of {' + '.join(str(len(each)) for each in blueprint.stages)} layers")
    if blueprint.probes:
        parts.append(f"pruning after {' and '.join(str(i + 1) for i in blueprint.probes)} layers")
    if config.tensor_parallel_size > 1:
        parts.append(f"{config.tensor_parallel_size} ranks to a layer")
    if team and team.hosts[LEADER]:
        parts.append(f"on {' + '.join(map(str, team.hosts.values()))}")
    return ", ".join(parts)


def _count_blocks(config: EngineConfig, limits: Limits, rooms: Mapping[Place, Room]) -> int:
    place, room = min(rooms.items(), key=lambda pair: pair[1].available_bytes / pair[1].block_bytes)
    available, block_bytes = room.available_bytes, room.block_bytes
    usable = config.max_num_seqs * -(-limits.context // config.block_size)
    affordable = int(available * config.gpu_memory_utilization) // block_bytes
    num_blocks = config.num_gpu_blocks_override or max(1, min(usable, affordable))
    if num_blocks * block_bytes > available:
        where = f" for {place}" * (len(rooms) > 1)
        raise InputError(
            f"{num_blocks:,} KV blocks need {mebibytes(num_blocks * block_bytes)}{where}, but "
            f"{mebibytes(available)} is available. Lower num_gpu_blocks_override or free some "
            "memory"
        )
    return num_blocks


def _make_runner(
    blueprint: Blueprint, held: Holding, num_blocks: int, team: Team | None, wiring: Wiring | None
) -> StepRunner:
    backend, model, limits = held.backend, held.model, blueprint.limits
    speculative = blueprint.config.speculative_config
    assert model
    (caches, head_cache), rows = held.allocate(num_blocks), make_rows(backend, limits)
    layers: Layers
    if team and wiring:
        stage = Stage(backend, model.stack, limits, caches, wiring, blueprint.probe_at(LEADER))
        layers = Ring(backend, model, rows, caches, stage, team, wiring, bool(blueprint.probes))
    else:
        layers = OwnLayers(backend, model, rows, caches, limits)
    target = Target(backend, model, rows, layers, limits, reject_drafts=speculative.benchmark_mode)
    proposers: list[Proposer] = [SuffixProposer(speculative)] if speculative.uses_suffix else []
    mtp = None
    if held.head:
        if held.ranks and wiring and held.head.layer.shard.size > 1:
            share_head_passes(held.head.layer, held.ranks, wiring, target, limits)
        waiting = WaitingRows(rows, model.hidden, model.taps, target.next_tokens)
        mtp = MtpProposer(
            backend, held.head, limits, head_cache, waiting, speculative.num_model_steps
        )
        proposers.append(mtp)
    drafter = Drafter(proposers, speculative.prune_below) if proposers else None
    matchers = Matchers(blueprint.files.folder, model.config.vocab_size, limits.sequences)
    runner = StepRunner(backend, target, drafter, limits, matchers)
    if backend.checks_first_runs:
        run_every_size(runner, num_blocks * limits.block_size)
    warm_up(runner, speculative.max_drafts)
    if drafter and speculative.adaptive:
        drafter.costs = measure_costs(runner, mtp)
        if mtp:
            mtp.on_pass = drafter.costs.observe_head
    layers.reset_counts()
    return runner
