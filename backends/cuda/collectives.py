"""The adapter with tensor parallelism, for which its memory must be Paddle's."""

import functools

import paddle

from fastdeploy_mtp.backend import Rendezvous

from .. import ranks
from .adapter import Buffer
from .async_ops import AsyncCudaBackend
from .kernels import rowwise
from .passes import Launch, buckets_up_to


class CollectiveCudaBackend(AsyncCudaBackend):
    def join_ranks(self, rendezvous: Rendezvous) -> None:
        ranks.join(rendezvous)
        self._num_ranks, self._floats_of = rendezvous.size, functools.cache(_floats_of)
        ranks.ordered_sum(paddle.zeros([1]))  # The first use connects, which a capture cannot do.

    def all_reduce(self, count: Buffer, x: Buffer) -> None:
        """A gather, and then a kernel that adds in order. A graph holds both."""
        (most, width), size = x.shape, self._num_ranks
        parts = self._scratch("parts of ranks", (size * most, width), "float32")
        views = {
            rows: (self._floats_of(x, rows), self._floats_of(parts, size * rows))
            for rows in (min(bucket, most) for bucket in buckets_up_to(most))
        }
        gather = Launch(lambda rows: ranks.gather(*views[rows]), count, [count, x, parts], [], most)
        self._submit(gather._replace(is_collective=True))
        self._kernel(rowwise.add_parts, count, parts, size, x, changes=[x])


def _floats_of(buffer: Buffer, rows: int) -> paddle.Tensor:
    return buffer.memory[: rows * buffer.row_bytes].view("float32")
