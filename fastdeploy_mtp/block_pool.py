"""KV blocks or recurrent states: who holds them, and which hold a prefix worth keeping."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        # A stack, so that memory already touched is reused first.
        self._empty = list(reversed(range(num_blocks)))
        self._idle_cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of_key: dict[bytes, int] = {}
        self._key_of_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle_cached)

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_free

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle_cached.popitem(last=False)
            del self._block_of_key[self._key_of_block.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._idle_cached.pop(block, None)
            self._holders[block] += 1

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        # The end of a prefix is evicted before its start, without which it is useless.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._key_of_block:
                self._idle_cached[block] = None
                self._idle_cached.move_to_end(block, last=not evict_first)
            else:
                self._empty.append(block)

    def count_idle(self, blocks: Sequence[int]) -> int:
        return sum(block in self._idle_cached for block in blocks)

    def find(self, key: bytes) -> int | None:
        return self._block_of_key.get(key)

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._block_of_key:
            self._block_of_key[key] = block
            self._key_of_block[block] = key

    def forget_prefixes(self) -> None:
        self._empty += self._idle_cached
        self._idle_cached.clear()
        self._block_of_key.clear()
        self._key_of_block.clear()
