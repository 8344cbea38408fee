"""The engine's record of one request."""

import hashlib
import time
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count

from fastdeploy_mtp.ipc.messages import (
    NO_STATE,
    Admission,
    FinishReason,
    Request,
    Run,
    TokenLogprobs,
)

_arrivals = count()


def allowed_cuts(last_visible: Sequence[int]) -> list[int]:
    """The prompt lengths at which no token has yet to see a later one, 0 included."""
    reach = accumulate(last_visible, max)
    return [0] + [position + 1 for position, seen in enumerate(reach) if seen == position]


@dataclass
class BlockTable:
    ids: list[int] = field(default_factory=list)
    first_held: int = 0  # The blocks before it have left the window, and were given back.


class RequestState:
    def __init__(self, request: Request, outputs: Sequence[int], block_size: int) -> None:
        self.request = request
        self.token_ids = [*request.prompt_token_ids, *outputs]
        self.num_computed = 0
        self.under_way: list[Run] = []  # planned and not yet committed, oldest first
        self.has_ended = False  # It keeps its blocks only for the runs that are under way.
        self.must_leave = False  # It is preempted as soon as no run is under way.
        self.is_paused = False
        self.times_passed = 0  # by later requests, while it waited for blocks
        self.group_id = request.request_id if request.group_id is None else request.group_id
        self.num_cached_tokens = 0
        self.blocks, self.window_blocks = BlockTable(), BlockTable()
        self.source_state = self.recurrent_state = NO_STATE  # as in Run
        self.likely_hits: list[int] = []  # the lengths at which later requests may well go on
        self.snapshot_lengths: list[int] = []  # those at which its state is still to be kept
        self.arrived = time.monotonic()
        self.rank = request.sampling.priority, next(_arrivals)  # its place in a queue
        self.seconds_queued = 0.0
        self.prompt_logprobs: list[TokenLogprobs] = []
        self._block_size = block_size
        self._block_keys: list[bytes] = []
        self._cuts = allowed_cuts(request.attention_mask_offset or ())

    @property
    def num_outputs(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_token_ids)

    @property
    def num_planned(self) -> int:
        """Where its next run starts, if the one under way accepts no draft."""
        return self.num_computed + sum(run.num_tokens for run in self.under_way)

    @property
    def num_uncomputed(self) -> int:
        return len(self.token_ids) - self.num_computed

    @property
    def awaits_token(self) -> bool:
        return self.num_planned >= len(self.token_ids)

    @property
    def is_decoding(self) -> bool:
        is_at_end = self.num_planned == len(self.token_ids) - 1
        return self.awaits_token or (is_at_end and self.num_outputs > 0)

    @property
    def tokens_left(self) -> int:
        """The most that its next run can give."""
        return self.request.sampling.max_tokens - self.num_outputs - self.awaits_token

    def longest_after(self, drafts: int) -> int:
        """The most slots that its next run can need, if it decodes with these drafts."""
        awaited = sum(1 + run.max_drafts for run in self.under_way) * self.awaits_token
        limit = len(self.request.prompt_token_ids) + self.request.sampling.max_tokens
        return min(len(self.token_ids) + awaited + drafts, limit)

    @property
    def is_scoring_prompt(self) -> bool:
        return self.request.sampling.num_prompt_logprobs is not None and not self.num_outputs

    def admission(self) -> Admission:
        outputs = self.token_ids[len(self.request.prompt_token_ids) :]
        return Admission(self.request.with_pixels({}), outputs)

    def cut_at_or_before(self, length: int) -> int:
        """No chunk or prefix hit may end inside a bidirectional block."""
        if length >= self._cuts[-1]:
            return length
        return self._cuts[bisect_right(self._cuts, length) - 1]

    def cut_at_or_after(self, length: int) -> int:
        return length if length >= self._cuts[-1] else self._cuts[bisect_left(self._cuts, length)]

    def block_key(self, index: int) -> bytes | None:
        """A hash of all that the block's KV depends on, or None while some of that is unknown.

        That is everything up to the end of any bidirectional block that crosses its end, and one
        token more, which the MTP head's last row reads. An image token brings in its image.
        """
        keys = self._block_keys
        while len(keys) <= index:
            start = len(keys) * self._block_size
            end = self.cut_at_or_after(start + self._block_size)
            if end >= len(self.token_ids):
                return None
            offsets = (self.request.attention_mask_offset or [])[start:end]
            contents = [
                *self.token_ids[start : end + 1],
                *offsets,
                *range(start + len(offsets), end),
            ]
            parent = keys[-1] if keys else self.request.salt_digest
            images = [
                each.key for each in self.request.images if start < each.end and each.offset <= end
            ]
            parts = parent, array("i", contents).tobytes(), *images
            keys.append(hashlib.sha256(b"".join(parts)).digest())
        return keys[index]

    def prefix_key(self, length: int) -> bytes | None:
        """That of the block which ends at `length`."""
        return self.block_key(length // self._block_size - 1)

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        sampling = self.request.sampling
        if token_id in sampling.stop_token_ids:
            return "stop"
        return "length" if self.num_outputs >= sampling.max_tokens else None
