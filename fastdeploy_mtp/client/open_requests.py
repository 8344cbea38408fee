"""What a front end has asked for and not yet got, from which a new engine can carry on.

Output is exact, so a request that crashed the engine will do so again at the same token. After a
crash, each request of the last step therefore runs alone until it is past that point.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from fastdeploy_mtp.errors import EngineError
from fastdeploy_mtp.ipc.messages import Admission, Delta, Request

Listener = Callable[[Delta | EngineError], None]
_FORGIVEN_AFTER = 256  # tokens


@dataclass
class _Open:
    request: Request
    listener: Listener
    outputs: list[int] = field(default_factory=list)
    crashed_at: int | None = None  # the number of outputs at its last crash


class OpenRequests:
    """Methods that return admissions expect them to be sent."""

    def __init__(self, tokens_per_step: int) -> None:
        self._tokens_per_step = tokens_per_step
        self._open: dict[int, _Open] = {}
        self._is_holding = False  # If so, the engine has no request but the one on trial.
        self._suspects: deque[int] = deque()
        self._on_trial: int | None = None

    def __len__(self) -> int:
        return len(self._open)

    @property
    def image_bytes(self) -> int:
        """A prompt's choices share its images."""
        images = (image for entry in self._open.values() for image in entry.request.images)
        return sum({id(image.pixels): len(image.pixels) for image in images}.values())

    def add(self, requests: Sequence[Request], listener: Listener) -> list[Admission]:
        self._open.update((each.request_id, _Open(each, listener)) for each in requests)
        return [] if self._is_holding else [Admission(each, []) for each in requests]

    def remove(self, request_ids: Iterable[int]) -> list[int]:
        """Returns those that were open."""
        return [each for each in request_ids if self._open.pop(each, None)]

    def deliver(self, delta: Delta) -> None:
        if not (entry := self._open.get(delta.request_id)):
            return
        entry.outputs += delta.token_ids
        if delta.request_id == self._on_trial and delta.finish_reason == "length":
            self._on_trial = None
            if len(entry.outputs) < entry.request.sampling.max_tokens:
                delta.finish_reason = None
        if delta.finish_reason:
            del self._open[delta.request_id]
        entry.listener(delta)

    def fail_all(self, reason: str) -> None:
        listeners = {entry.listener for entry in self._open.values()}
        self._open = {}
        for listener in listeners:
            listener(EngineError(reason))

    def note_crash(self, stepping: Sequence[int]) -> int | None:
        """Returns the request to blame: one that ran alone, and had crashed shortly before."""
        self._is_holding, self._on_trial = True, None
        present = [each for each in stepping if each in self._open]
        self._suspects += [each for each in present if each not in self._suspects]
        culprit = None
        for request_id in present:
            entry = self._open[request_id]
            before, entry.crashed_at = entry.crashed_at, len(entry.outputs)
            if (
                before is not None
                and len(stepping) == 1
                and entry.crashed_at - before < _FORGIVEN_AFTER
            ):
                culprit = request_id
        return culprit

    def resume(self) -> list[Admission]:
        """What a running engine should be given next."""
        if not self._is_holding or self._on_trial in self._open:
            return []
        while self._suspects:
            self._on_trial = self._suspects.popleft()
            if entry := self._open.get(self._on_trial):
                sampling = entry.request.sampling
                limit = min(sampling.max_tokens, len(entry.outputs) + self._tokens_per_step)
                request = replace(entry.request, sampling=replace(sampling, max_tokens=limit))
                return [Admission(request, entry.outputs)]
        self._is_holding, self._on_trial = False, None
        return [Admission(entry.request, entry.outputs) for entry in self._open.values()]
