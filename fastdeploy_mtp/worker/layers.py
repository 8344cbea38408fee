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
        """Leaves what is left of the batch in the rows, and its states in the model."""

    def issue_rest(self) -> None:
        """The ops that still follow finish(). They are recorded in one pass with the logits."""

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
        self.caches = caches
        self._backend, self._model, self._rows = backend, model, rows
        self._move = KvMover(backend, caches, limits)

    def begin(self, batch: Batch) -> None:
        """There is nothing to overlap with."""

    def finish(self, batch: Batch) -> None:
        """The rows are as they were."""

    def issue_rest(self) -> None:
        self._model.embed(self._rows)
        self._model.stack.forward(self._rows, self.caches)

    def move_kv(self, moves: Sequence[Move]) -> None:
        self._move(moves)

    def clipping(self) -> Clipping:
        return self._backend.clipping()

    def reset_counts(self) -> None:
        self._backend.reset_clipping()
