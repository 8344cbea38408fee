"""Chooses the size of the KV pool, once the weights are loaded."""

from collections.abc import Mapping

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.host import mebibytes
from fastdeploy_mtp.ipc.messages import KVCapacity, WorkerId
from fastdeploy_mtp.loader.plan import LoadPlan


def count_blocks(plan: LoadPlan, capacities: Mapping[WorkerId, KVCapacity]) -> int:
    """All workers have the same blocks, so the one with the least room decides."""
    config, limits = plan.config, plan.limits
    worker, room = min(
        capacities.items(), key=lambda pair: pair[1].available_bytes / pair[1].block_bytes
    )
    available, block_bytes = room.available_bytes, room.block_bytes
    usable = config.max_num_seqs * -(-limits.context // config.block_size)
    affordable = int(available * config.gpu_memory_utilization) // block_bytes
    num_blocks = config.num_gpu_blocks_override or max(1, min(usable, affordable))
    if num_blocks * block_bytes > available:
        where = f" for {worker}" * (len(capacities) > 1)
        raise InputError(
            f"{num_blocks:,} KV blocks need {mebibytes(num_blocks * block_bytes)}{where}, but "
            f"{mebibytes(available)} is available. Lower num_gpu_blocks_override or free some "
            "memory"
        )
    return num_blocks
