"""Sampling recipes as flat buffers: the records of custom_ops/cpu/sampler.h."""

import operator
from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.backend import Backend, SampleSpec


class SamplerInputs:
    """Its buffers are replaced when they become too small."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.count = backend.buffer((1,), "int32")
        self._allocate(1, 1, 1)

    def load(self, specs: Sequence[SampleSpec]) -> None:
        ints, edits, masks, end, mask_end = [], [], [], 0, 0
        for spec in specs:
            first, mask_start = end, -1
            if spec.edits:
                edits.append(spec.edits)
                end += len(spec.edits.columns)
            if spec.allowed:
                masks.append(spec.allowed)
                mask_start, mask_end = mask_end, mask_end + len(spec.allowed)
            ints.append((spec.noise_key, spec.top_k, spec.num_logprobs, first, end, mask_start))
        needed = len(specs), end, mask_end
        if any(map(operator.gt, needed, self._sizes)):
            self._allocate(*map(max, self._sizes, (2 * each for each in needed)))
        self.count.write([len(specs)])
        self.floats.write([(spec.temperature, spec.top_p, spec.min_p) for spec in specs])
        self.ints.write(ints)
        if edits:
            columns, penalties, biases = map(np.concatenate, zip(*edits, strict=True))
            self.edit_columns.write(columns)
            self.edits.write(np.stack([penalties, biases], 1))
        if masks:
            self.masks.write(np.frombuffer(b"".join(masks), np.uint8))

    def _allocate(self, rows: int, edits: int, mask_bytes: int) -> None:
        buffer, self._sizes = self._backend.buffer, (rows, edits, mask_bytes)
        self.floats, self.ints = buffer((rows, 3), "float32"), buffer((rows, 6), "int64")
        self.edit_columns, self.edits = buffer((edits,), "int32"), buffer((edits, 2), "float32")
        self.masks = buffer((mask_bytes,), "uint8")
