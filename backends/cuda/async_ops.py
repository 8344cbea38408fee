"""The adapter with the ops that let the host run ahead of the card."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fastdeploy_mtp.backend import Readback
from fastdeploy_mtp.ipc.messages import Clipping

from .adapter import Buffer, CudaBackend


class AsyncCudaBackend(CudaBackend):
    def read_later(self, wanted: Sequence[tuple[Buffer, int]]) -> Callable[[], Readback]:
        read = self._link.read_later([(self._tally, 1), *wanted])

        def readback() -> Readback:
            tally, *arrays = read()
            return Readback(arrays, Clipping(*tally[0].tolist()))

        return readback

    def count_accepted(self, size: int, spans: Buffer, next_tokens: Buffer, shifts: Buffer) -> None:
        self._run_op("count_accepted", size, [shifts], [spans, next_tokens])

    def copy_shifted(
        self, size: int, copies: Buffer, shifts: Buffer, source: Buffer, out: Buffer
    ) -> None:
        self._run_op("copy_shifted", size, [out], [copies, shifts, source], out.dtype.itemsize // 4)

    def shift_rows(self, size: int, rows: Any, shifts: Buffer, block_size: int) -> None:
        moved, tables = [rows.positions, rows.slots, rows.key_ranges], rows.block_tables
        inputs = [shifts, rows.table_of_row, tables]
        self._run_op("shift_rows", size, moved, inputs, tables.shape[1], block_size)

    def _run_op(
        self, name: str, threads: int, outputs: list[Buffer], inputs: list[Buffer], *sizes: int
    ) -> None:
        fields = [*(each.memory for each in outputs + inputs), *sizes]
        launch = functools.partial(self._framework.run_op, name, threads, fields)
        self._link.enqueue(launch, outputs + inputs, outputs)
