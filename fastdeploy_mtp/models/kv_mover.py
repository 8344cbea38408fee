"""Carries out Moves, after which the caches hold a pass's accepted drafts."""

from collections.abc import Callable, Sequence

from fastdeploy_mtp.backend import NO_PARENT, Backend, StateRows
from fastdeploy_mtp.ipc.messages import Moves
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.stack import LayerStack


class KVMover:
    def __init__(self, backend: Backend, stack: LayerStack, limits: Limits) -> None:
        self._most = limits.sampled_tokens
        self._count = count = backend.buffer((1,), "int32")
        # As long as a pass's, since an op may run past `count` to the end of its other buffers.
        sources, destinations, parents = (
            backend.buffer((limits.tokens,), "int32") for _ in range(3)
        )
        self._ends = sources, destinations
        parents.write([NO_PARENT] * limits.tokens)

        def move(is_windowed: bool) -> None:
            for cache in stack.caches:
                if cache.is_windowed == is_windowed:
                    backend.move_kv(count, cache.blocks, sources, destinations)

        def replay() -> None:
            for layer in stack.recurrent_layers:
                layer.replay(StateRows(count, parents, destinations, destinations), sources)

        self._move_full = backend.record(lambda: move(is_windowed=False))
        self._move_windowed = backend.record(lambda: move(is_windowed=True))
        self._replay = backend.record(replay)

    def __call__(self, moves: Moves) -> None:
        self._run(self._move_full, moves.slots)
        self._run(self._move_windowed, moves.window_slots)
        self._run(self._replay, moves.drafts)

    def _run(self, recorded: Callable[[], None], pairs: Sequence[tuple[int, int]]) -> None:
        for start in range(0, len(pairs), self._most):
            part = pairs[start : start + self._most]
            self._count.write([len(part)])
            for buffer, numbers in zip(self._ends, zip(*part, strict=True), strict=True):
                buffer.write(numbers)
            recorded()
