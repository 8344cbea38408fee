"""What a request returns. Names follow FastDeploy's."""

from dataclasses import dataclass, field

from fastdeploy_mtp.chat.conversation import ToolCall
from fastdeploy_mtp.chat.events import Event
from fastdeploy_mtp.ipc.messages import FinishReason, Source, TokenLogprobs


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_reason: str | None = None  # the stop string that ended it


@dataclass
class RequestMetrics:
    """Times are seconds: `arrival_time` since the epoch, the others since arrival."""

    arrival_time: float
    first_token_time: float | None = None
    last_token_time: float | None = None
    num_output_tokens: int = 0
    num_steps: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    time_in_queue: float = 0.0
    num_reasoning_tokens: int = 0

    @property
    def decode_tokens_per_second(self) -> float:
        """The rate after the first token, which leaves the prefill out."""
        seconds = (self.last_token_time or 0.0) - (self.first_token_time or 0.0)
        return (self.num_output_tokens - 1) / seconds if seconds > 0 else 0.0

    @property
    def tokens_per_step(self) -> float:
        """Over the steps after the first token; 1 without speculation."""
        return (self.num_output_tokens - 1) / (self.num_steps - 1) if self.num_steps > 1 else 1.0


@dataclass
class RequestOutput:
    """One choice for one prompt. In a stream, `outputs` holds only what is new."""

    request_id: str
    prompt_index: int
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: CompletionOutput
    metrics: RequestMetrics
    num_cached_tokens: int = 0
    # For each token, the text that it released and where it came from.
    sources: list[tuple[str, Source]] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # in a stream's first piece
    error_code: int = 200  # an HTTP status
    error_msg: str | None = None
    # The output in the order in which it was written, for the server's APIs
    events: list[Event] = field(default_factory=list, repr=False, compare=False)

    @property
    def finished(self) -> bool:
        return self.outputs.finish_reason is not None


class Collector:
    """Joins a stream's pieces, so that whole answers cannot differ from streamed ones."""

    def __init__(self) -> None:
        self._results: dict[tuple[int, int], RequestOutput] = {}

    def add(self, piece: RequestOutput) -> None:
        whole = self._results.setdefault((piece.prompt_index, piece.outputs.index), piece)
        if whole is piece:
            return
        whole.metrics = piece.metrics
        whole.sources += piece.sources
        whole.events += piece.events
        whole.error_code, whole.error_msg = piece.error_code, piece.error_msg
        whole.outputs.tool_calls += piece.outputs.tool_calls
        if thought := piece.outputs.reasoning_content:
            whole.outputs.reasoning_content = (whole.outputs.reasoning_content or "") + thought
        whole.outputs.text += piece.outputs.text
        whole.outputs.token_ids += piece.outputs.token_ids
        whole.outputs.finish_reason = piece.outputs.finish_reason
        whole.outputs.stop_reason = piece.outputs.stop_reason
        if whole.outputs.logprobs is not None:
            whole.outputs.logprobs += piece.outputs.logprobs or []

    def results(self) -> list[RequestOutput]:
        """In order of prompt, then choice."""
        return [self._results[key] for key in sorted(self._results)]
