"""Writes results in the shapes of the OpenAI API."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence

from fastdeploy_mtp.client.outputs import RequestOutput
from fastdeploy_mtp.entrypoints.server.completions.protocol import (
    CompletionRequest,
    GenerationRequest,
)
from fastdeploy_mtp.entrypoints.server.errors import Json
from fastdeploy_mtp.ipc.messages import TokenLogprobs
from fastdeploy_mtp.text.tokenizer import Tokenizer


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
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": drafted - accepted,
        },
    }


class Reply(ABC):
    """The reply to one HTTP request."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model_name: str, request: GenerationRequest, tokenizer: Tokenizer) -> None:
        identity = f"{self.id_prefix}-{request.request_id or uuid.uuid4().hex}"
        self._header = {"id": identity, "created": int(time.time()), "model": model_name}
        self._request = request
        self._tokenizer = tokenizer
        self._latest: dict[str, RequestOutput] = {}  # of each choice that has begun

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        choices = [self._choice(result, streamed=False) for result in results]
        body = {"object": self.whole_object, "choices": choices, "usage": usage(results)}
        return self._header | body

    def chunks(self, piece: RequestOutput) -> list[Json]:
        choice = self._choice(piece, streamed=True)
        choice["arrival_time"] = piece.metrics.last_token_time
        is_counted = self._request.stream_options.continuous_usage_stats
        header = self.usage_chunk() if is_counted else self._chunk_header()
        return [header | {"choices": [each]} for each in self._split(choice)]

    def usage_chunk(self) -> Json:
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
        raw = self._tokenizer.token_bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model_name: str, request: GenerationRequest, tokenizer: Tokenizer) -> None:
        super().__init__(model_name, request, tokenizer)
        self._calls_so_far: Counter[str] = Counter()

    def _content(self, result: RequestOutput, streamed: bool, is_first: bool) -> Json:
        output = result.outputs
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = output.text or (None if output.tool_calls else "")
        if output.reasoning_content:
            message["reasoning_content"] = output.reasoning_content
        for call in output.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry: Json = {"id": call.id, "type": "function", "function": function}
            if streamed:
                entry["index"] = self._calls_so_far[result.request_id]
                self._calls_so_far[result.request_id] += 1
            message.setdefault("tool_calls", []).append(entry)
        return {"delta" if streamed else "message": message | self._token_ids(result, is_first)}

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


class CompletionReply(Reply):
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
