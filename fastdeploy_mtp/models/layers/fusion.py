"""The projection `fc`, with which a published drafter joins several of the target's states."""

from collections.abc import Mapping, Sequence

from fastdeploy_mtp.backend import Buffer, Norm
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.rows import Limits


class StateFusion:
    def __init__(
        self,
        load: WeightLoader,
        layers: Sequence[int],
        width: int,
        limits: Limits,
        norms: Sequence[Norm | None] = (),
    ) -> None:
        """Each state has a matrix of its own, as their sizes differ too much to share 8 bits."""
        self._backend, parts = load.backend, [Projection("fc", load.hidden_size)]
        columns = (slice(at * width, (at + 1) * width) for at in range(len(layers)))
        matrices = [load.matrix(parts, len(layers) * width, kept_inputs=each) for each in columns]
        self._parts = list(zip(layers, matrices, norms or [None] * len(layers), strict=True))
        self._fused = load.backend.buffer((limits.tokens, load.hidden_size), "float32")

    def forward(self, count: Buffer, aux: Mapping[int, Buffer]) -> Buffer:
        for at, (layer, matrix, norm) in enumerate(self._parts):
            self._backend.linear(
                count, aux[layer], matrix, self._fused, norm=norm, accumulate=at > 0
            )
        return self._fused
