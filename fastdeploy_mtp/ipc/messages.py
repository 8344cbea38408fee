"""Everything that passes between the processes."""

import hashlib
from dataclasses import dataclass
from typing import Literal

import msgspec

from fastdeploy_mtp.config import EngineConfig

FinishReason = Literal["stop", "length"]
Source = Literal["target", "mtp", "suffix"]


class Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Sampling(Message):
    """SamplingParams with its defaults filled in. The stop ids include EOS unless it is ignored."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = msgspec.field(default_factory=dict)
    seed: int = 0
    choice: int = 0
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    num_logprobs: int | None = None
    speculative: bool = True


@dataclass(frozen=True)
class TokenLogprobs:
    """A token's log-probability under the model, and the likeliest (token id, logprob) pairs."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]


class Clipping(msgspec.Struct, frozen=True, array_like=True):
    """Values written to 8-bit caches, and those of them that lay outside the scales' range."""

    written: int = 0
    clipped: int = 0

    def __add__(self, other: "Clipping") -> "Clipping":
        return Clipping(self.written + other.written, self.clipped + other.clipped)

    @property
    def rate(self) -> float:
        return self.clipped / self.written if self.written else 0.0


# Starting and failing


class Start(Message):
    config: EngineConfig


class Ready(Message):
    num_blocks: int
    max_model_len: int
    max_drafts: int
    kv_cache_quant_type: str | None
    kv_bytes: int
    summary: str
    warnings: list[str]


class Failure(Message):
    reason: str
    bad_input: bool = False


# Front end and engine


class Request(Message):
    request_id: int
    prompt_token_ids: list[int]
    sampling: Sampling
    attention_mask_offset: list[int] | None = None
    cache_salt: str = ""

    @property
    def salt_digest(self) -> bytes:
        return hashlib.sha256(self.cache_salt.encode()).digest()


class Submit(Message):
    requests: list[Request]


class Abort(Message):
    request_ids: list[int]


class Inspect(Message):
    """Asks for Stats, after emptying the prefix and suffix caches if told to."""

    reset_caches: bool = False


class Stats(Message):
    running: int
    waiting: int
    used_blocks: int
    preemptions: int
    clipping: Clipping  # since the start


class Delta(Message):
    """What one step added to a request. Its first tokens were drafts, from `accepted`."""

    request_id: int
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    num_drafted: int
    accepted: list[Source]
    num_cached_tokens: int
    finish_reason: FinishReason | None


class Deltas(Message):
    deltas: list[Delta]
    clipping: Clipping  # since the start


# Engine and worker


class Admission(Message):
    request: Request
    output_token_ids: list[int]  # not empty after a preemption


class Run(Message):
    """The rows owed to a request, and the spare rows and slots that it may fill with drafts."""

    request_id: int
    start: int
    num_tokens: int
    max_drafts: int
    block_ids: list[int]


class StepPlan(Message):
    released: list[int]
    admitted: list[Admission]
    runs: list[Run]
    reset_caches: bool = False


class RunResult(Message):
    """The accepted drafts and the token after them; no tokens for a chunk in mid-prompt."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    num_drafted: int = 0
    accepted: list[Source] = msgspec.field(default_factory=list)


class StepResult(Message):
    results: list[RunResult]  # one for each of the plan's runs
    clipping: Clipping = Clipping()  # since the start
