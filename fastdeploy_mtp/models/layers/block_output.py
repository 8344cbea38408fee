"""How a block's result reaches the residual stream."""

from fastdeploy_mtp.backend import Buffer, Matrix, Norm
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace


class BlockOutput:
    """The result is summed over the tensor-parallel ranks, normalised, and then added.

    With one rank and no norm, the block's last product adds it in passing.
    """

    def __init__(
        self,
        load: WeightLoader,
        space: Workspace,
        norm: Norm | None = None,
        into: Buffer | None = None,
    ) -> None:
        self._backend, self._ranks, self._norm = load.backend, load.ranks, norm
        self._into = self._sum = space.residual if into is None else into
        self._is_direct = not (load.ranks or norm)
        self._ones = space.column(1)
        if not self._is_direct:
            self._sum = space.shared("block result", load.hidden_size)
            self._zeros = load.backend.buffer((1, load.hidden_size), "float32")
            self._row_zero = space.row_zero()
        if norm:
            self._normed = space.shared("normed block result", load.hidden_size)

    def add_product(self, count: Buffer, x: Buffer, matrix: Matrix) -> None:
        self._backend.linear(count, x, matrix, self._sum, accumulate=self._is_direct)
        self.end_sum(count)

    def begin_sum(self, count: Buffer) -> Buffer:
        """For a result that is made in parts: the buffer to add them to, before end_sum()."""
        if not self._is_direct:
            self.clear(count, self._sum)
        return self._sum

    def end_sum(self, count: Buffer) -> None:
        if self._ranks:
            self._ranks.all_reduce(count, self._sum)
        if not self._is_direct:
            self.add_whole(count, self._sum)

    def add_whole(self, count: Buffer, result: Buffer) -> None:
        """For a result that every rank has in full."""
        if self._norm:
            self._backend.rms_norm(count, result, self._norm, self._normed)
            result = self._normed
        self._backend.add_weighted(count, result, self._ones, self._into)

    def clear(self, count: Buffer, buffer: Buffer) -> None:
        self._backend.gather_rows(count, self._zeros, self._row_zero, buffer)
