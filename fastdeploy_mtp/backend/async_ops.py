"""What a back end adds if its device works behind the host, so that the host need not wait for it.

The host lays out a step before it has read the one before. It assumes that no draft was accepted
there. A request's *shift* is the number that were, and the device moves its rows on by that much.
Shifts are int32, by the request's index in the block tables.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from fastdeploy_mtp.backend.layers import Rows
from fastdeploy_mtp.backend.memory import Buffer
from fastdeploy_mtp.backend.sampling import Samples, SampleSpec
from fastdeploy_mtp.ipc.messages import Clipping


class Readback(NamedTuple):
    arrays: list[np.ndarray]
    clipping: Clipping


@runtime_checkable
class AsyncOps(Protocol):
    def read_later(self, wanted: Sequence[tuple[Buffer, int]]) -> Callable[[], Readback]:
        """Takes buffers with their numbers of leading rows, which are read as they are now.

        The function waits for that, and not for later ops. At most two may be outstanding.
        """

    def count_accepted(self, size: int, spans: Buffer, next_tokens: Buffer, shifts: Buffer) -> None:
        """spans[i] is a chain's first row and its number of rows, which may be 0."""

    def copy_shifted(
        self, size: int, copies: Buffer, shifts: Buffer, source: Buffer, out: Buffer
    ) -> None:
        """For each (to, start, table) in `copies`: out[to] = source[start + shifts[table]].

        `source` and `out` count as flat, and are both int32 or both int64.
        """

    def shift_rows(self, size: int, rows: Rows, shifts: Buffer, block_size: int) -> None:
        """Moves on their positions, their slots and the ends of their ranges of keys."""

    def sample_with_keys(
        self,
        logits: Buffer,
        specs: Sequence[SampleSpec],
        out: Samples,
        token_of_column: Buffer | None,
        noise_keys: Buffer | None,
    ) -> None:
        """sample(), or with `token_of_column` rank_drafts(). The int64 keys replace the specs'."""
