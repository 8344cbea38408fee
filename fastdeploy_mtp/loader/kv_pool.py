"""Chooses the sizes of the KV and state pools, once the weights are loaded."""

from bisect import bisect_right
from collections.abc import Mapping

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.host import mebibytes
from fastdeploy_mtp.ipc.messages import KVCapacity, Pools, WorkerId
from fastdeploy_mtp.loader.plan import LoadPlan

_LEAST_STATES = 2  # a request's own, and the snapshot that it goes on from
_SPARE_STATES = 8
_WINDOWS_PER_SEAT = 3  # a request's own, and two for prefix hits


def size_pools(plan: LoadPlan, capacities: Mapping[WorkerId, KVCapacity]) -> Pools:
    """Each pool gets the same number of bytes, unless it cannot use that many.

    All workers have the same pools, so the one with the least room decides.
    """
    config, rooms = plan.config, capacities.values()

    def is_too_large(share: int) -> bool:
        pools = _pools_of(share, least_blocks, plan, capacities)
        usable = plan.options.gpu_memory_utilization
        return any(room.bytes_of(pools) > int(room.available_bytes * usable) for room in rooms)

    # A context that was asked for comes before equal shares. The default one must not, since it
    # is often so long that the other pools would serve one request at a time.
    least_blocks = -(-(config.max_model_len or 1) // config.block_size)
    if is_too_large(0):
        least_blocks = 1
    shares = range(sum(room.available_bytes for room in rooms) + 1)
    share = bisect_right(shares, False, key=is_too_large) - 1
    pools = _pools_of(share, least_blocks, plan, capacities)
    for worker, room in capacities.items():
        if (needed := room.bytes_of(pools)) > room.available_bytes:
            where = f" for {worker}" * (len(capacities) > 1)
            raise InputError(
                f"{pools.blocks:,} KV blocks need {mebibytes(needed)}{where}, but "
                f"{mebibytes(room.available_bytes)} is available. Lower num_gpu_blocks_override "
                "or free some memory"
            )
    return pools


def _pools_of(
    share: int, least_blocks: int, plan: LoadPlan, capacities: Mapping[WorkerId, KVCapacity]
) -> Pools:
    config, limits, rooms = plan.config, plan.limits, capacities.values()
    block_bytes = sum(room.block_bytes for room in rooms)
    window_block_bytes = sum(room.window_block_bytes for room in rooms)

    def count(item_bytes: int, least: int, most: int) -> int:
        return min(max(least, share // item_bytes), most) if item_bytes else most

    seats = plan.options.max_num_seqs
    usable = seats * -(-limits.context // config.block_size)
    pools = Pools(config.num_gpu_blocks_override or count(block_bytes, least_blocks, usable))
    if limits.window:
        for_one_request = -(-(limits.window + limits.tokens) // config.block_size) + 1
        if not (block_bytes or config.num_gpu_blocks_override):
            # Every layer has the window. Any context is possible once one window fits.
            fitting = count(window_block_bytes, 1, usable)
            pools.blocks = usable if fitting >= for_one_request else fitting
        in_window = -(-limits.window // config.block_size) + 1
        pools.window, most = (
            limits.window,
            for_one_request + _WINDOWS_PER_SEAT * seats * in_window,
        )
        pools.window_blocks = count(window_block_bytes, for_one_request, min(pools.blocks, most))
    if limits.has_states:
        most = 2 * seats + _SPARE_STATES
        pools.states = count(sum(room.state_bytes for room in rooms), _LEAST_STATES, most)
    return pools
