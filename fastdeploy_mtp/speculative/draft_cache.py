"""What a draft model's KV cache and recurrent states hold of each request.

It has a pool of its own, as it may be far behind the target or count other tokens. A request that
never drafts never enters it.
"""

import hashlib
import itertools
import operator
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from fastdeploy_mtp.block_pool import BlockPool
from fastdeploy_mtp.models.draft_model import DRAFT_SLOTS, STATES_PER_REQUEST, DraftModel

Path = tuple[int, ...]  # drafted tokens, from the last real one on
_LONGEST_PATH = DRAFT_SLOTS // 2


@dataclass(eq=False, slots=True)
class DraftSequence:
    salt: bytes
    first: int = 0  # The tokens before this one are too old for the context.
    token_ids: list[int] = field(default_factory=list)
    num_computed: int = 0
    block_ids: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)  # of those that others may share
    states: list[int] = field(default_factory=list)
    # The drafts whose KV is in the cache, by their distance from the last real token's slot.
    offsets: dict[Path, int] = field(default_factory=dict)
    trunk: Path = ()  # These lie where they would as real tokens, so the next step can keep them.

    def has_room_for(self, path: Path) -> bool:
        missing = sum(path[:end] not in self.offsets for end in range(1, len(path) + 1))
        aside = len(self.offsets) - len(self.trunk)
        return len(path) <= _LONGEST_PATH and aside + missing <= DRAFT_SLOTS - _LONGEST_PATH

    def place(self, path: Path) -> None:
        """Its parent must have been placed."""
        if path[:-1] == self.trunk:
            self.offsets[path], self.trunk = len(path), path
        else:
            self.offsets[path] = _LONGEST_PATH + 1 + len(self.offsets) - len(self.trunk)


class DraftCache:
    def __init__(self, model: DraftModel) -> None:
        limits = model.limits
        self._block_size, self._has_states = limits.block_size, limits.has_states
        self._blocks = BlockPool(model.num_blocks)
        self._states = BlockPool(STATES_PER_REQUEST * limits.sequences * limits.has_states)
        self._caches_prefixes = model.caches_prefixes and not limits.has_states
        self._stride = (limits.context - DRAFT_SLOTS) // 2

    def follow(self, sequence: DraftSequence, token_ids: Sequence[int], likely: Path) -> None:
        """Begins a step with all the real tokens so far, and those that every draft begins with."""
        # It starts again at fixed lengths, so that requests with a common prefix do so alike.
        first = max(0, len(token_ids) // self._stride - 1) * self._stride
        if first != sequence.first:
            self.free(sequence)
            sequence.first = first
        new = token_ids[first + len(sequence.token_ids) :]
        if first and not sequence.token_ids:
            new = [token_ids[0], *new[1:]]  # Many models are lost without their first token.
        kept = () if self._has_states else sequence.trunk
        matches = map(operator.eq, kept, itertools.chain(new, likely))
        right = sum(itertools.takewhile(bool, matches))
        sequence.num_computed += min(right, len(new))
        sequence.token_ids += new
        sequence.trunk = trunk = kept[len(new) : right]
        sequence.offsets = {trunk[:end]: end for end in range(1, len(trunk) + 1)}
        if self._caches_prefixes and not sequence.num_computed:
            self._take_prefix(sequence)

    def reserve(self, sequence: DraftSequence) -> bool:
        """Says whether its tokens and drafts now have room."""
        length = len(sequence.token_ids)
        missing = -(-(length + DRAFT_SLOTS) // self._block_size) - len(sequence.block_ids)
        states = STATES_PER_REQUEST * self._has_states - len(sequence.states)
        if not length or missing > self._blocks.num_free or states > self._states.num_free:
            return False
        sequence.block_ids += [self._blocks.allocate() for _ in range(missing)]
        sequence.states += [self._states.allocate() for _ in range(states)]
        return True

    def publish(self, sequence: DraftSequence) -> None:
        """Offers its whole blocks to other requests."""
        whole = sequence.num_computed // self._block_size if self._caches_prefixes else 0
        for block in sequence.block_ids[len(sequence.block_keys) : whole]:
            sequence.block_keys.append(key := self._next_key(sequence))
            self._blocks.publish(block, key)

    def free(self, sequence: DraftSequence) -> None:
        self._blocks.release(sequence.block_ids)
        self._states.release(sequence.states)
        sequence.token_ids, sequence.block_ids, sequence.block_keys = [], [], []
        sequence.states, sequence.num_computed, sequence.trunk = [], 0, ()

    def forget_prefixes(self) -> None:
        self._blocks.forget_prefixes()

    def _take_prefix(self, sequence: DraftSequence) -> None:
        self._blocks.release(sequence.block_ids)  # It may have had room, and then no turn.
        sequence.block_ids = []
        for _ in range((len(sequence.token_ids) - 1) // self._block_size):
            if (block := self._blocks.find(key := self._next_key(sequence))) is None:
                break
            sequence.block_ids.append(block)
            sequence.block_keys.append(key)
        self._blocks.share(sequence.block_ids)
        sequence.num_computed = len(sequence.block_ids) * self._block_size

    def _next_key(self, sequence: DraftSequence) -> bytes:
        keys, start = sequence.block_keys, len(sequence.block_keys) * self._block_size
        contents = array("i", sequence.token_ids[start : start + self._block_size]).tobytes()
        return hashlib.sha256((keys[-1] if keys else sequence.salt) + contents).digest()
