"""Writes results in the shapes of the OpenAI API."""

import time
import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from fastdeploy_mtp.chat.conversation import ToolCall
from fastdeploy_mtp.chat.events import ArgumentsDelta, CallBegun
from fastdeploy_mtp.client.outputs import RequestOutput
from fastdeploy_mtp.entrypoints.server.completions.protocol import (
    ChatRequest,
    CompletionRequest,
)
from fastdeploy_mtp.entrypoints.server.errors import Json, Refusal
from fastdeploy_mtp.entrypoints.server.reply import Reply, data_event
from fastdeploy_mtp.ipc.messages import TokenLogprobs
from fastdeploy_mtp.text.tokenizer import Tokenizer

_DONE = "data: [DONE]\n\n"


def usage(results: Collection[RequestOutput]) -> Json:
    first_choices = [result for result in results if result.outputs.index == 0]
    prompt_tokens = sum(len(result.prompt_token_ids) for result in first_choices)
    completion_tokens = sum(result.metrics.num_output_tokens for result in results)
    drafted = sum(result.metrics.num_draft_tokens for result in results)
    accepted = sum(result.metrics.num_accepted_tokens for result in results)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": sum(result.num_cached_tokens for result in first_choices)
        },
        "completion_tokens_details": {
            "reasoning_tokens": sum(result.metrics.num_reasoning_tokens for result in results),
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": drafted - accepted,
        },
    }


def _whole_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


class _ChoicesReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, model_name: str, request: ChatRequest | CompletionRequest, tokenizer: Tokenizer
    ) -> None:
        identity = f"{self.id_prefix}-{request.request_id or uuid.uuid4().hex}"
        self._header = {"id": identity, "created": int(time.time()), "model": model_name}
        self._request = request
        self._tokenizer = tokenizer
        self._latest: dict[str, RequestOutput] = {}  # of each choice that has begun

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        choices = [self._choice(result, streamed=False) for result in results]
        body = {"object": self.whole_object, "choices": choices, "usage": usage(results)}
        return self._header | body

    def advance(self, piece: RequestOutput) -> Iterator[str]:
        choice = self._choice(piece, streamed=True)
        choice["arrival_time"] = piece.metrics.last_token_time
        is_counted = self._request.stream_options.continuous_usage_stats
        header = self._usage_chunk() if is_counted else self._chunk_header()
        for each in self._split(choice):
            yield data_event(header | {"choices": [each]})

    def keep_alive(self) -> Iterator[str]:
        yield ": keep-alive\n\n"

    def end(self) -> Iterator[str]:
        if self._request.stream_options.include_usage:
            yield data_event(self._usage_chunk())
        yield _DONE

    def fail(self, refusal: Refusal) -> Iterator[str]:
        yield from (data_event(refusal.openai_body()), _DONE)

    def _usage_chunk(self) -> Json:
        return self._chunk_header() | {"choices": [], "usage": usage(self._latest.values())}

    def _chunk_header(self) -> Json:
        return self._header | {"object": self.chunk_object}

    def _choice(self, result: RequestOutput, streamed: bool) -> Json:
        is_first = result.request_id not in self._latest
        self._latest[result.request_id] = result
        choice = {
            "index": result.prompt_index * self._request.n + result.outputs.index,
            **self._content(result, streamed, is_first),
            "logprobs": None if result.outputs.logprobs is None else self._logprobs(result),
            "finish_reason": result.outputs.finish_reason,
        }
        if result.outputs.stop_reason:
            choice["stop_reason"] = result.outputs.stop_reason
        return choice | ({"sources": result.sources} if self._request.return_sources else {})

    def _split(self, choice: Json) -> list[Json]:
        return [choice]

    @abstractmethod
    def _content(self, result: RequestOutput, streamed: bool, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, result: RequestOutput) -> Json: ...

    def _token_ids(self, result: RequestOutput, is_first: bool) -> Json:
        if not self._request.return_token_ids:
            return {}
        prompt = {"prompt_token_ids": result.prompt_token_ids} if is_first else {}
        return prompt | {"completion_token_ids": result.outputs.token_ids}

    def _token_text(self, token_id: int) -> str:
        """Part of a character is written as OpenAI writes it, so that such tokens stay distinct."""
        if self._request.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        raw = self._tokenizer.token_bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class ChatReply(_ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model_name: str, request: ChatRequest, tokenizer: Tokenizer) -> None:
        super().__init__(model_name, request, tokenizer)
        self._shows_thoughts = request.shows_thoughts
        self._calls_so_far: Counter[str] = Counter()

    def _content(self, result: RequestOutput, streamed: bool, is_first: bool) -> Json:
        output = result.outputs
        message: Json = {"role": "assistant"} if is_first else {}
        calls = self._call_deltas(result) if streamed else list(map(_whole_call, output.tool_calls))
        message["content"] = output.text or (None if calls else "")
        if output.reasoning_content and self._shows_thoughts:
            message["reasoning_content"] = output.reasoning_content
        if calls:
            message["tool_calls"] = calls
        return {"delta" if streamed else "message": message | self._token_ids(result, is_first)}

    def _call_deltas(self, piece: RequestOutput) -> list[Json]:
        """One for each call that this step added to."""
        deltas: dict[int, Json] = {}
        for event in piece.events:
            self._calls_so_far[piece.request_id] += isinstance(event, CallBegun)
            index = self._calls_so_far[piece.request_id] - 1
            if isinstance(event, CallBegun):
                deltas[index] = _whole_call(ToolCall(event.name, "", event.id))
            elif isinstance(event, ArgumentsDelta):
                delta = deltas.setdefault(index, {"function": {"arguments": ""}})
                delta["function"]["arguments"] += event.text
        return [{"index": index, **delta} for index, delta in deltas.items()]

    def _split(self, choice: Json) -> list[Json]:
        """OpenAI's client counts logprobs twice if they come in a choice's first chunk."""
        if choice["logprobs"] is None or not (role := choice["delta"].pop("role", None)):
            return [choice]
        opening = {"index": choice["index"], "delta": {"role": role, "content": ""}}
        return [opening | {"logprobs": None, "finish_reason": None}, choice]

    def _logprobs(self, result: RequestOutput) -> Json:
        content = [
            self._entry(each.token_id, each.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in each.top]}
            for each in result.outputs.logprobs or ()
        ]
        return {"content": content}

    def _entry(self, token_id: int, logprob: float) -> Json:
        raw = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._token_text(token_id), "logprob": logprob, "bytes": raw}


class CompletionReply(_ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model_name: str, request: CompletionRequest, tokenizer: Tokenizer) -> None:
        super().__init__(model_name, request, tokenizer)
        self._echoes = request.echo
        self._characters_so_far: Counter[str] = Counter()

    def _content(self, result: RequestOutput, streamed: bool, is_first: bool) -> Json:
        echo = ""
        if self._echoes and is_first:
            token_ids = result.prompt_token_ids
            echo = result.prompt or self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return {"text": echo + result.outputs.text} | self._token_ids(result, is_first)

    def _logprobs(self, result: RequestOutput) -> Json:
        entries = [*(result.prompt_logprobs or ()), *(result.outputs.logprobs or ())]
        token_ids = [each.token_id if each else result.prompt_token_ids[0] for each in entries]
        offsets = []
        for token_id in token_ids:
            offsets.append(self._characters_so_far[result.request_id])
            raw = self._tokenizer.token_bytes(token_id)
            characters_begun = sum(byte & 0xC0 != 0x80 for byte in raw)
            self._characters_so_far[result.request_id] += characters_begun
        return {
            "tokens": list(map(self._token_text, token_ids)),
            "token_logprobs": [each and each.logprob for each in entries],
            "top_logprobs": [each and self._top(each) for each in entries],
            "text_offset": offsets,
        }

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        pairs = [*entry.top, (entry.token_id, entry.logprob)]
        return {self._token_text(token_id): logprob for token_id, logprob in pairs}
