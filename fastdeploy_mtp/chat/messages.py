"""Reads chat messages in OpenAI's form.

Clients send whole replies back, with whatever they or another server added. Nothing in an earlier
turn may end a conversation, so what cannot be used is passed over.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast, get_args

from fastdeploy_mtp.chat.conversation import (
    Attachment,
    Block,
    Image,
    Role,
    Text,
    Thought,
    ToolCall,
    Turn,
    question_of,
)
from fastdeploy_mtp.chat.ignored_fields import IgnoredFields
from fastdeploy_mtp.chat.image_parts import read_attachment
from fastdeploy_mtp.chat.tool_results import TEXT_PARTS, as_text, read_result
from fastdeploy_mtp.config import refuse_unknown
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.text.tokenizer import check_unicode

Message = Mapping[str, Any]
_KEYS = ("role", "content", "name", "tool_call_id", "tool_calls", "function_call", "refusal")
_PASSED_ON = ("assistant", "tool", "function")  # the roles whose turns no person types
_THOUGHT_KEYS = (
    "reasoning_content",
    "reasoning",
    "thinking",
    "thinking_blocks",
    "reasoning_details",
)
# These only repeat the content, or concern another server's cache.
_LABELS = {
    *("parsed", "provider_specific_fields", "prompt_token_ids", "completion_token_ids"),
    *("annotations", "cache_control", "id"),
}


def read_messages(messages: Sequence[Message], ignored: IgnoredFields | None = None) -> list[Turn]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a non-empty list")
    ignored = ignored or IgnoredFields()
    turns = [_read_turn(message, ignored) for message in messages]
    check_turns(turns, "messages", ignored)
    return turns


def check_turns(turns: Sequence[Turn], place: str, ignored: IgnoredFields) -> None:
    """Only the question is refused for what it holds, since the user can still change that.

    Images are judged later, when the model is known.
    """
    if (last := turns[-1]).role not in _PASSED_ON:
        if not last.blocks:
            raise InputError("the last message has no content")
        check_unicode("the last message", last.text)
    question = question_of(turns)
    for turn in turns:
        for block in turn.blocks:
            if isinstance(block, Attachment) and not isinstance(block, Image):
                if turn is question:
                    raise InputError(f"content parts of type {block.kind!r:.80} are not supported")
                ignored.add(f"{place}.{block.kind}")


def refuse_images(turns: Sequence[Turn], reason: str = "") -> None:
    """For where only text is read."""
    if (question := question_of(turns)) and question.images:
        message = f"content parts of type {question.images[0].kind!r} are not supported, only text"
        raise InputError(message + (reason and f": {reason}"))


def _read_turn(message: Message, ignored: IgnoredFields) -> Turn:
    if not isinstance(message, Mapping):
        raise InputError("each of the messages must be an object with a role and content")
    fields = {str(key): value for key, value in message.items() if value not in (None, [])}
    for key in fields:
        if key not in (*_KEYS, *_THOUGHT_KEYS, *_LABELS):
            meant = () if fields.get("role") in _PASSED_ON else set(_KEYS) - message.keys()
            ignored.add_unknown("messages.", key, meant)
    for key in ("role", *fields.keys() & {"name"}):
        if not isinstance(fields.get(key), str):
            raise InputError(f"a message's {key} must be a string")
    role = "tool" if fields["role"] == "function" else fields["role"]
    refuse_unknown("role", [role], list(get_args(Role)))
    content = fields.get("content", fields.get("refusal", []))
    blocks = read_result(content) if role == "tool" else list(_read_content(content, role))
    # Clients repeat a thought under several of these keys.
    thoughts = (_thought_in(fields.get(key)) for key in _THOUGHT_KEYS)
    if thought := next(filter(None, thoughts), None):
        blocks = [Thought(thought), *(each for each in blocks if not isinstance(each, Thought))]
    legacy = [{"function": fields["function_call"]}] if fields.get("function_call") else []
    if not isinstance(calls := fields.get("tool_calls") or legacy, list | tuple):
        raise InputError("a message's tool_calls must be a list")
    blocks += map(_read_call, calls)
    call_id = str(fields["tool_call_id"]) if "tool_call_id" in fields else None
    return Turn(cast(Role, role), blocks, fields.get("name"), call_id)


def _read_content(content: Any, role: str) -> Iterator[Block]:
    for part in content if isinstance(content, list | tuple) else [content]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if isinstance(part, str):
            yield Text(part)
        elif not isinstance(kind, str):
            raise InputError("a message's content must be a string, or a list of typed parts")
        elif kind in (*TEXT_PARTS, "refusal"):
            text = part.get("refusal" if kind == "refusal" else "text")
            if isinstance(text, str):
                yield Text(text)
            elif role != "assistant":
                raise InputError("a content part's text must be a string")
        elif role == "assistant" and kind in ("thinking", "reasoning"):
            yield Thought(_thought_in(part))
        else:
            yield read_attachment(part)


def _thought_in(value: object) -> str:
    """Its text, from a string or from blocks in Anthropic's, Mistral's or OpenRouter's shape."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_thought_in, value)))
    if isinstance(value, Mapping):
        keys = ("thinking", "text", "reasoning", "summary")
        return _thought_in(next(filter(None, map(value.get, keys)), None))
    return value if isinstance(value, str) else ""


def _read_call(call: Any) -> ToolCall:
    function = call.get("function", call.get("custom")) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError("each of a message's tool_calls needs a function with a name")
    arguments = {"input": function["input"]} if "input" in function else function.get("arguments")
    return ToolCall(function["name"], as_text(arguments or {}), str(call.get("id") or ""))
