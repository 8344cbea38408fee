"""Everything that passes between the processes."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from fastdeploy_mtp.config import CPU_DEFAULTS, DeviceOptions, EngineConfig
from fastdeploy_mtp.errors import EngineError, InputError, KilledError, LinkError

FinishReason = Literal["stop", "length", "tool_calls", "error"]
Source = str  # where a token came from: "target", "grammar" or a proposer's name
NO_STATE = -1  # in place of the number of a recurrent state


class Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Grammar(Message):
    definition: str  # in llguidance's form
    eos_token_ids: list[int]


class ThinkingLimit(Message):
    start_token_id: int
    end_token_id: int
    starts_open: bool  # The prompt ends inside a thought.
    max_tokens: int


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
    num_prompt_logprobs: int | None = None
    banned: list[list[int]] = msgspec.field(default_factory=list)  # runs of tokens
    grammar: Grammar | None = None
    thinking_limit: ThinkingLimit | None = None
    allowed: bytes | None = None  # a bit for each token id, lowest first
    prediction: list[int] = msgspec.field(default_factory=list)  # what the output may well be
    priority: int = 0  # Lower ones go first.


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


class Traffic(msgspec.Struct, frozen=True, array_like=True):
    """What has passed between pipeline stages."""

    sent_bytes: int = 0
    pruned_drafts: int = 0


# Starting and failing


class Start(Message):
    config: EngineConfig
    expects_arrivals: bool = False  # A request may come at any time, and wait for the step to end.


class Pools(Message):
    """How much cache there is for each kind of layer. Every worker has the same."""

    blocks: int  # for layers that see every token, and for the MTP head
    window_blocks: int = 0  # for layers that see only the last `window` tokens
    states: int = 0  # for recurrent layers
    window: int | None = None


class Ready(Message):
    pools: Pools
    max_model_len: int
    max_drafts: int
    kv_cache_quant_type: str | None
    kv_bytes: int
    summary: str
    warnings: list[str]
    takes_images: bool = False
    options: DeviceOptions = CPU_DEFAULTS

    @property
    def num_blocks(self) -> int:
        return self.pools.blocks


class Failure(Message):
    reason: str
    kind: Literal["input", "engine", "link", "killed"] = "engine"

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, InputError):
            return cls(str(error), "input")
        if isinstance(error, KilledError):
            return cls(str(error), "killed")
        return cls(str(error), "link" if isinstance(error, LinkError) else "engine")

    def exception(self) -> Exception:
        kinds = {"input": InputError, "link": LinkError, "killed": KilledError}
        return kinds.get(self.kind, EngineError)(self.reason)


# Front end and engine


class ImageInput(Message):
    """Pixels that the encoder reads together: an image, or one tile of it."""

    key: bytes  # a digest of the pixels, their shape and the request's cache salt
    offset: int  # Its embeddings replace `length` placeholder tokens of the prompt, from here on.
    length: int
    height: int
    width: int
    pixels: bytes = b""  # RGB. They are large, so a message holds them only if they are needed.

    @property
    def end(self) -> int:
        return self.offset + self.length


class Request(Message):
    request_id: int
    prompt_token_ids: list[int]
    sampling: Sampling
    attention_mask_offset: list[int] | None = None
    cache_salt: str = ""
    images: list[ImageInput] = msgspec.field(default_factory=list)  # in order
    # The choices and prompts of one call share it, and count as one when the engine is shared out.
    group_id: int | None = None

    def with_pixels(self, pixels: Mapping[bytes, bytes]) -> "Request":
        """Images whose keys are not given are left without."""
        images = [replace(each, pixels=pixels.get(each.key, b"")) for each in self.images]
        return replace(self, images=images) if images else self

    @property
    def salt_digest(self) -> bytes:
        return hashlib.sha256(self.cache_salt.encode()).digest()


class Admission(Message):
    request: Request
    output_token_ids: list[int]  # not empty after a preemption or a restart


class Submit(Message):
    admissions: list[Admission]
    pixels: dict[bytes, bytes] = msgspec.field(default_factory=dict)  # by key

    @classmethod
    def of(cls, admissions: list[Admission]) -> "Submit":
        """The choices of a request share their images, which are sent once."""
        pixels = {image.key: image.pixels for each in admissions for image in each.request.images}
        return cls([replace(a, request=a.request.with_pixels({})) for a in admissions], pixels)


class Abort(Message):
    request_ids: list[int]


class Pause(Message):
    request_ids: list[int]
    is_paused: bool


class Inspect(Message):
    """Asks for Stats, after emptying the prefix and suffix caches if told to."""

    reset_caches: bool = False


class Stats(Message):
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    preemptions: int = 0
    # Since the start
    clipping: Clipping = Clipping()
    traffic: Traffic = Traffic()
    encoded_images: int = 0  # Each tile counts.


class Delta(Message):
    """What one step added to a request. Its first tokens were drafts, from `accepted`."""

    request_id: int
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    num_drafted: int
    accepted: list[Source]
    num_cached_tokens: int
    finish_reason: FinishReason | None
    seconds_queued: float = 0.0
    prompt_logprobs: list[TokenLogprobs] | None = None  # from the second token; in the first delta
    error: Failure | None = None


class Progress(Message):
    """Sent between any two steps, so that silence means a hang."""

    deltas: list[Delta]
    stats: Stats
    stepping: list[int]  # the requests in the steps that are under way


# Engine and worker


class Run(Message):
    """The tokens to compute for one request, and how many drafts it has room for after them."""

    request_id: int
    start: int
    num_tokens: int
    max_drafts: int
    block_ids: list[int]
    # An entry that has left the window names some other request's block.
    window_block_ids: list[int] = msgspec.field(default_factory=list)
    source_state: int = NO_STATE  # what the tokens before `start` left
    state: int = NO_STATE  # where these leave theirs
    # It computes a token that the step before had yet to sample when this one was planned. So
    # `start` is too low by the drafts which that step accepts, and the request may have ended.
    is_ahead: bool = False


class StepPlan(Message):
    released: list[int]
    admitted: list[Admission]
    runs: list[Run]
    reset_caches: bool = False
    preempted: list[int] = msgspec.field(default_factory=list)  # of the released; they will return
    # The keys of images whose embeddings the worker can drop, or which it can stop encoding.
    freed_images: list[bytes] = msgspec.field(default_factory=list)
    image_to_encode: ImageInput | None = None  # It is encoded over as many steps as it takes.


class RunResult(Message):
    """The accepted drafts and the token after them; no tokens for a chunk in mid-prompt."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    num_drafted: int = 0
    accepted: list[Source] = msgspec.field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] | None = None
    postponed: bool = False  # Nothing was computed, and the tokens must be scheduled again.
    error: str | None = None


class StepResult(Message):
    results: list[RunResult]  # one for each of the plan's runs
    # Since the start
    clipping: Clipping = Clipping()
    traffic: Traffic = Traffic()
    encoded_images: int = 0  # Those that were dropped half-way count too.


# Workers


class WorkerId(NamedTuple):
    stage: int = 0
    rank: int = 0

    def __str__(self) -> str:
        if self == ENGINE:
            return "the engine"
        return f"rank {self.rank} of " * bool(self.rank) + f"stage {self.stage}"


DRIVER, ENGINE = WorkerId(), WorkerId(-1)


class KVCapacity(Message):
    """A worker's free memory, and what one item of each pool takes of it."""

    available_bytes: int
    block_bytes: int
    window_block_bytes: int = 0
    state_bytes: int = 0

    def bytes_of(self, pools: Pools) -> int:
        blocks = pools.blocks * self.block_bytes + pools.window_blocks * self.window_block_bytes
        return blocks + pools.states * self.state_bytes


class Moves(Message):
    """What makes the caches hold a pass's accepted drafts as if they had been real tokens."""

    # From a slot, to a slot
    slots: list[tuple[int, int]] = msgspec.field(default_factory=list)
    window_slots: list[tuple[int, int]] = msgspec.field(default_factory=list)
    # From a draft slot, into a recurrent state. Each state takes its drafts in order.
    drafts: list[tuple[int, int]] = msgspec.field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.slots or self.window_slots or self.drafts)

    def extend(self, later: "Moves") -> None:
        self.slots += later.slots
        self.window_slots += later.window_slots
        self.drafts += later.drafts
