"""The cpu back end with the CUDA ops that let the host run ahead, whose threads run as a loop.

Whole engines run on it far sooner than under Triton's interpreter.
"""

from fastdeploy_mtp import native
from fastdeploy_mtp.backend import Readback
from fastdeploy_mtp_backends.cpu import CpuBackend


def run_op(name, threads, buffers, *sizes):
    first, *others = (each.tensor for each in buffers)
    native.run_op(f"fdmtp_cuda_{name}", first, others, [-1] * len(others) + [*sizes], threads)


class AsyncCpu(CpuBackend):
    num_shifted = 0  # rows that moved

    def read_later(self, wanted):
        readback = Readback([each.read(rows).copy() for each, rows in wanted], self.clipping())
        return lambda: readback

    def count_accepted(self, size, spans, next_tokens, shifts):
        run_op("count_accepted", size, [shifts, spans, next_tokens])

    def copy_shifted(self, size, copies, shifts, source, out):
        run_op("copy_shifted", size, [out, copies, shifts, source], out.array.itemsize // 4)

    def shift_rows(self, size, rows, shifts, block_size):
        self.num_shifted += int((shifts.array[rows.table_of_row.read(size)] > 0).sum())
        moved, tables = [rows.positions, rows.slots, rows.key_ranges], rows.block_tables
        buffers = [*moved, shifts, rows.table_of_row, tables]
        run_op("shift_rows", size, buffers, tables.array.shape[1], block_size)

    def sample_with_keys(self, logits, specs, out, token_of_column, noise_keys):
        if noise_keys:
            keys = noise_keys.read(len(specs)).tolist()
            specs = [spec._replace(noise_key=key) for spec, key in zip(specs, keys, strict=True)]
        self._run_sampler(logits, specs, out, token_of_column)
