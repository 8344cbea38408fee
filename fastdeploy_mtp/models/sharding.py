"""Tensor parallelism: which attention heads and MLP channels each rank holds."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fastdeploy_mtp.backend import Buffer
from fastdeploy_mtp.errors import InputError

# Cuts fall between the products' groups of inputs, unless that would make the parts uneven.
_GROUP, _GROUPS_PER_PART = 64, 4


class Heads(NamedTuple):
    queries: range
    keys: range


def _share(total: int, index: int, count: int) -> range:
    """The first get the smaller parts, since the very first worker has other work."""
    return range(total * index // count, total * (index + 1) // count)


def channels(heads: range, width: int) -> slice:
    return slice(heads.start * width, heads.stop * width)


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def heads(self, num_heads: int, kv_heads: int) -> Heads:
        """With more ranks than KV heads, several hold the same one and share out its queries."""
        group = num_heads // kv_heads
        if self.size <= kv_heads:
            keys = _share(kv_heads, self.rank, self.size)
            return Heads(range(keys.start * group, keys.stop * group), keys)
        holders = [_share(self.size, key, kv_heads) for key in range(kv_heads)]
        key = next(key for key, ranks in enumerate(holders) if self.rank in ranks)
        own = _share(group, holders[key].index(self.rank), len(holders[key]))
        return Heads(range(key * group + own.start, key * group + own.stop), range(key, key + 1))

    def inner(self, size: int) -> slice:
        """Of an MLP's or an expert's channels."""
        unit = _GROUP if size >= _GROUP * _GROUPS_PER_PART * self.size else 1
        units = _share(-(-size // unit), self.rank, self.size)
        return slice(units.start * unit, min(size, units.stop * unit))

    def inner_size(self, size: int) -> int:
        return len(range(size)[self.inner(size)])


def check_enough(ranks: int, count: int, what: str) -> None:
    if ranks > count:
        raise InputError(f"tensor_parallel_size {ranks} is above the model's {count} {what}")


class Ranks(Protocol):
    """The tensor-parallel group that this worker belongs to."""

    shard: Shard

    def all_reduce(self, count: Buffer, x: Buffer) -> None:
        """Replaces x by its sum over the ranks. It may be part of a recorded pass."""
