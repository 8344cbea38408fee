"""What a front end has asked for and not yet got, from which a new engine can carry on.

Output is exact, so a request that crashed the engine will do so again at the same token. After a
crash, each request of the last step therefore runs alone until it is past that point. A kill from
outside is seldom a request's fault, so there that takes a second kill at the same point.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from fastdeploy_mtp.errors import EngineError
from fastdeploy_mtp.ipc.messages import Admission, Delta, Request

Listener = Callable[[Delta | EngineError], None]
_LONE_KILLS_TO_BLAME = 4  # The kernel kills too, if a request takes all the memory.


@dataclass
class _Open:
    request: Request
    listener: Listener
    outputs: list[int] = field(default_factory=list)
    crashed_at: int | None = None  # the number of outputs at its last crash
    lone_crashes: int = 0  # at that same point


class OpenRequests:
    """Methods that return admissions expect them to be sent."""

    def __init__(self, tokens_per_step: int) -> None:
        # A crash also loses the tokens of the step before, which had not been sent.
        self._tokens_in_doubt = 2 * tokens_per_step
        self._open: dict[int, _Open] = {}
        self.is_holding = False  # If so, the engine has no request but the one on trial.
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
        return [] if self.is_holding else [Admission(each, []) for each in requests]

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

    def note_crash(self, stepping: Sequence[int], was_killed: bool = False) -> int | None:
        """Returns the request to blame: one that ran alone, and had crashed at the same point."""
        self.is_holding, self._on_trial, culprit = True, None, None
        for request_id in filter(self._open.__contains__, stepping):
            entry = self._open[request_id]
            before, entry.crashed_at = entry.crashed_at, len(entry.outputs)
            is_repeated = before is not None and entry.crashed_at - before < self._tokens_in_doubt
            entry.lone_crashes = entry.lone_crashes + (len(stepping) == 1) if is_repeated else 0
            if (is_repeated or not was_killed) and request_id not in self._suspects:
                self._suspects.append(request_id)
            if len(stepping) == 1 and entry.lone_crashes >= (
                _LONE_KILLS_TO_BLAME if was_killed else 1
            ):
                culprit = request_id
        return culprit

    def resume(self) -> list[Admission]:
        """What a running engine should be given next."""
        if not self.is_holding or self._on_trial in self._open:
            return []
        while self._suspects:
            self._on_trial = self._suspects.popleft()
            if entry := self._open.get(self._on_trial):
                sampling = entry.request.sampling
                limit = min(sampling.max_tokens, len(entry.outputs) + self._tokens_in_doubt)
                request = replace(entry.request, sampling=replace(sampling, max_tokens=limit))
                return [Admission(request, entry.outputs)]
        self.is_holding, self._on_trial = False, None
        return [Admission(entry.request, entry.outputs) for entry in self._open.values()]
