"""Decides which image the worker encodes next, and which images' embeddings it keeps."""

import functools
from collections import OrderedDict
from collections.abc import Iterable, Iterator

from fastdeploy_mtp.engine.request import RequestState
from fastdeploy_mtp.ipc.messages import ImageInput, StepPlan

# Embeddings that no request is waiting to use are kept up to this many, for later questions.
CACHED_TOKENS = 8192


class EncoderCacheManager:
    """The worker encodes one image at a time, a little in each step."""

    def __init__(self) -> None:
        self.num_started = 0
        self._encoded: OrderedDict[bytes, int] = OrderedDict()  # lengths, the longest unused first
        self._encoding: ImageInput | None = None

    def ready_length(self, state: RequestState) -> int:
        """How far it can be computed. An MTP head also reads the token after the last."""
        for image in _still_needed(state):
            if image.key not in self._encoded:
                return state.cut_at_or_before(max(0, image.offset - 1))
            self._encoded.move_to_end(image.key)
        return len(state.token_ids)

    def first_to_admit(
        self, waiting: Iterable[RequestState], running: Iterable[RequestState]
    ) -> RequestState | None:
        """One request at a time waits for the encoder in a seat. More would keep text out, and
        would all be admitted before the prefix that they may share is there."""
        is_busy = functools.cache(lambda: any(map(self._lacks_image, running)))
        return next((each for each in waiting if not (self._lacks_image(each) and is_busy())), None)

    def encoding_for(self, running: Iterable[RequestState]) -> Iterator[int]:
        """The ids of the requests whose image is under way."""
        if image := self._encoding:
            for state in running:
                if any(each.key == image.key for each in _still_needed(state)):
                    yield state.request.request_id

    def schedule(self, running: Iterable[RequestState], plan: StepPlan) -> None:
        needed = {image.key: image for state in running for image in _still_needed(state)}
        if self._encoding and self._encoding.key not in needed:
            plan.freed_images.append(self._encoding.key)
            self._encoding = None
        if not self._encoding:
            missing = (image for key, image in needed.items() if key not in self._encoded)
            self._encoding = plan.image_to_encode = next(missing, None)
            self.num_started += bool(self._encoding)
        if plan.image_to_encode or plan.reset_caches:
            unused = {key: size for key, size in self._encoded.items() if key not in needed}
            excess = sum(unused.values()) - (0 if plan.reset_caches else CACHED_TOKENS)
            for key, size in unused.items():
                if excess > 0:
                    excess -= size
                    del self._encoded[key]
                    plan.freed_images.append(key)

    def commit(self, num_ended: int) -> None:
        """A pipeline's results come late, so they count the images that the worker is done with."""
        if self._encoding and num_ended == self.num_started:
            self._encoded[self._encoding.key] = self._encoding.length
            self._encoding = None

    def _lacks_image(self, state: RequestState) -> bool:
        return any(image.key not in self._encoded for image in _still_needed(state))


def _still_needed(state: RequestState) -> Iterator[ImageInput]:
    return (image for image in state.request.images if image.end > state.num_computed)
