"""Writes results in the shapes of the OpenAI API."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fastdeploy_mtp.client.outputs import RequestOutput
from fastdeploy_mtp.text.tokenizer import Tokenizer

Json = dict[str, Any]


def error_body(message: str, status: int, param: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": None}}


def usage(finished: Sequence[RequestOutput]) -> Json:
    first_choices = [result for result in finished if result.outputs.index == 0]
    prompt_tokens = sum(len(result.prompt_token_ids) for result in first_choices)
    completion_tokens = sum(result.metrics.num_output_tokens for result in finished)
    drafted = sum(result.metrics.num_draft_tokens for result in finished)
    accepted = sum(result.metrics.num_accepted_tokens for result in finished)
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

    def __init__(self, model_name: str, choices_per_prompt: int, tokenizer: Tokenizer) -> None:
        identity = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._header = {"id": identity, "created": int(time.time()), "model": model_name}
        self._choices_per_prompt = choices_per_prompt
        self._tokenizer = tokenizer

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        choices = [self._choice(result, streamed=False) for result in results]
        body = {"object": self.whole_object, "choices": choices, "usage": usage(results)}
        return self._header | body

    def chunk(self, piece: RequestOutput) -> Json:
        choices = [self._choice(piece, streamed=True)]
        return self._header | {"object": self.chunk_object, "choices": choices}

    def usage_chunk(self, finished: Sequence[RequestOutput]) -> Json:
        return self._header | {"object": self.chunk_object, "choices": [], "usage": usage(finished)}

    def _choice(self, result: RequestOutput, streamed: bool) -> Json:
        return {
            "index": result.prompt_index * self._choices_per_prompt + result.outputs.index,
            **self._content(result, streamed),
            "logprobs": None if result.outputs.logprobs is None else self._logprobs(result),
            "finish_reason": result.outputs.finish_reason,
        }

    @abstractmethod
    def _content(self, result: RequestOutput, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, result: RequestOutput) -> Json: ...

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

    def _content(self, result: RequestOutput, streamed: bool) -> Json:
        message = {"content": result.outputs.text}
        if not streamed or result.metrics.num_steps == 1:
            message["role"] = "assistant"
        return {"delta" if streamed else "message": message}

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

    def __init__(self, model_name: str, choices_per_prompt: int, tokenizer: Tokenizer) -> None:
        super().__init__(model_name, choices_per_prompt, tokenizer)
        self._characters_so_far: defaultdict[str, int] = defaultdict(int)

    def _content(self, result: RequestOutput, streamed: bool) -> Json:
        return {"text": result.outputs.text}

    def _logprobs(self, result: RequestOutput) -> Json:
        entries = result.outputs.logprobs or []
        offsets = []
        for each in entries:
            offsets.append(self._characters_so_far[result.request_id])
            raw = self._tokenizer.token_bytes(each.token_id)
            characters_begun = sum(byte & 0xC0 != 0x80 for byte in raw)
            self._characters_so_far[result.request_id] += characters_begun
        return {
            "tokens": [self._token_text(each.token_id) for each in entries],
            "token_logprobs": [each.logprob for each in entries],
            "top_logprobs": [
                {
                    self._token_text(token_id): logprob
                    for token_id, logprob in [*each.top, (each.token_id, each.logprob)]
                }
                for each in entries
            ],
            "text_offset": offsets,
        }
