"""Limits a step's prompt tokens by measured time, so that no one waits long for a step to end."""

import math

from fastdeploy_mtp.ipc.messages import StepPlan

_SHARED_SECONDS, _LONE_SECONDS = 0.25, 0.45
# A slow model's steps are longer: prompts must not lose much of each to reading the weights.
_SHARED_DECODING_STEPS, _LONE_DECODING_STEPS = 4, 10
_LEAST_SHARED_TOKENS, _LEAST_LONE_TOKENS = 16, 32
_KEYS_PER_TOKEN = 2048  # Attention over about this many costs as much as the rest of a token.


def work_per_token(position: int) -> float:
    return 1 + position / _KEYS_PER_TOKEN


class StepPacer:
    def __init__(self, expects_arrivals: bool) -> None:
        """A server keeps even a lone prompt's steps short, for whoever comes next."""
        self._expects_arrivals = expects_arrivals
        self._seconds_per_work = math.inf
        self._decoding_seconds = 0.0

    def work_allowed(self, is_shared: bool) -> float:
        """For the next step's prompts, in units of work_per_token()."""
        decoding = self._decoding_seconds
        if is_shared:
            seconds = max(_SHARED_SECONDS, _SHARED_DECODING_STEPS * decoding) - decoding
            return max(_LEAST_SHARED_TOKENS, seconds / self._seconds_per_work)
        if not self._expects_arrivals:
            return math.inf
        seconds = max(_LONE_SECONDS, _LONE_DECODING_STEPS * decoding)
        return max(_LEAST_LONE_TOKENS, seconds / self._seconds_per_work)

    def observe(self, plan: StepPlan, seconds: float) -> None:
        chunks = [run for run in plan.runs if run.num_tokens > 1]
        work = sum(run.num_tokens * work_per_token(run.start) for run in chunks)
        if plan.runs and not chunks:
            # One step that was held up must not lengthen those that follow.
            before = self._decoding_seconds or seconds
            self._decoding_seconds = (before + min(seconds, 2 * before)) / 2
        elif work >= _LEAST_SHARED_TOKENS / 2:
            decoding = self._decoding_seconds * (len(chunks) < len(plan.runs))
            rate = max(seconds - decoding, seconds / 2) / work
            before = rate if math.isinf(self._seconds_per_work) else self._seconds_per_work
            self._seconds_per_work = max(rate, (before + rate) / 2)
