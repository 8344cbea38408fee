"""How a step reaches the target's layers, and the simple case of one worker that holds them all."""

from collections.abc import Sequence
from typing import Protocol

from fastdeploy_mtp.backend import Backend, KVCache, Rows
from fastdeploy_mtp.ipc.messages import Clipping, Traffic
from fastdeploy_mtp.ipc.stage_messages import Move
from fastdeploy_mtp.models.decoder import Decoder
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.worker.batch import Batch


class Layers(Protocol):
    """The target's layers, wherever they are. Batches finish in the order in which they began."""

    caches: Sequence[KVCache]  # this worker's
    traffic: Traffic

    def begin(self, batch: Batch) -> None:
        """The target's rows describe the batch."""

    def finish(self, batch: Batch) -> None:
        """Leaves the residual and taps in the model, and what is left of the batch in the rows."""

    def move_kv(self, moves: Sequence[Move]) -> None: ...

    def clipping(self) -> Clipping: ...

    def reset_counts(self) -> None: ...


class KvMover:
    def __init__(self, backend: Backend, caches: Sequence[KVCache], limits: Limits) -> None:
        self._most = limits.sampled_rows
        self._count = count = backend.buffer((1,), "int32")
        self._slots = [backend.buffer((self._most,), "int32") for _ in range(2)]

        def move() -> None:
            for cache in caches:
                backend.move_kv(count, cache, *self._slots)

        self._move = backend.record(move)

    def __call__(self, moves: Sequence[Move]) -> None:
        for start in range(0, len(moves), self._most):
            part = moves[start : start + self._most]
            self._count.write([len(part)])
            for buffer, slots in zip(self._slots, zip(*part, strict=True), strict=True):
                buffer.write(slots)
            self._move()


class OwnLayers:
    traffic = Traffic()

    def __init__(
        self,
        backend: Backend,
        model: Decoder,
        rows: Rows,
        caches: Sequence[KVCache],
        limits: Limits,
    ) -> None:
        def forward() -> None:
            model.embed(rows)
            model.stack.forward(rows, caches)

        self.caches = caches
        self._backend = backend
        self._forward, self._move = backend.record(forward), KvMover(backend, caches, limits)

    def begin(self, batch: Batch) -> None:
        self._forward()

    def finish(self, batch: Batch) -> None:
        """Nothing has come between."""

    def move_kv(self, moves: Sequence[Move]) -> None:
        self._move(moves)

    def clipping(self) -> Clipping:
        return self._backend.clipping()

    def reset_counts(self) -> None:
        self._backend.reset_clipping()
