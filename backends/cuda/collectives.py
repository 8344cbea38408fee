"""The adapter with tensor parallelism, for which its memory must be Paddle's."""

from fastdeploy_mtp.backend import Rendezvous

from .. import ranks
from .adapter import Buffer, CudaBackend


class CollectiveCudaBackend(CudaBackend):
    def join_ranks(self, rendezvous: Rendezvous) -> None:
        ranks.join(rendezvous)

    def sum_over_ranks(self, rows: int, x: Buffer) -> None:
        def add_up() -> None:
            size = rows * x.row_bytes
            total = ranks.ordered_sum(x.memory[:size].view("float32"))
            self._device.copy(x.address, total.data_ptr(), size)

        self._link.enqueue(add_up, [x], [x])
        self._link.flush()  # The others wait for this rank, which may never read a result.
