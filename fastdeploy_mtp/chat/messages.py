"""Checks chat messages as clients send them, and gives them the shape that templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastdeploy_mtp.config import refuse_unknown
from fastdeploy_mtp.errors import InputError

Message = Mapping[str, Any]
_ROLES = ["system", "developer", "user", "assistant", "tool"]
_KEYS = ["role", "content", "name", "tool_call_id", "tool_calls", "reasoning_content"]
# Clients send back whole replies. These only repeat the content.
_REPLY_EXTRAS = ("parsed", "provider_specific_fields", "prompt_token_ids", "completion_token_ids")


def normalize(messages: Sequence[Message], knows_developer: bool) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a non-empty list")
    normalized = []
    for message in messages:
        if not isinstance(message, Mapping):
            raise InputError("each of the messages must be an object with a role and content")
        fields = {
            key: value
            for key, value in message.items()
            if value not in (None, []) and key not in _REPLY_EXTRAS
        }
        refuse_unknown("message field", fields, _KEYS)
        calls = fields.pop("tool_calls", None)
        may_be_empty = fields.get("role") == "assistant"
        fields["content"] = _text_of(fields.get("content", "" if may_be_empty else None))
        for key in ("role", *fields):
            if not isinstance(fields.get(key), str):
                raise InputError(f"a message's {key} must be a string")
        refuse_unknown("role", [fields["role"]], _ROLES)
        if fields["role"] == "developer" and not knows_developer:
            fields["role"] = "system"
        if calls is not None:
            if not isinstance(calls, list | tuple):
                raise InputError("a message's tool_calls must be a list")
            fields["tool_calls"] = list(map(_tool_call, calls))
        normalized.append(fields)
    return normalized


def _text_of(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text":
            raise InputError(f"content parts of type {kind!r} are not supported, only text")
        if not isinstance(part.get("text"), str):
            raise InputError("a content part's text must be a string")
    return "\n".join(part["text"] for part in content)


def _tool_call(call: Any) -> dict[str, Any]:
    """Clients send the arguments as JSON text, and templates want an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError("each of a message's tool_calls needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise InputError(
                f"the arguments of a call to {function['name']} are not JSON"
            ) from None
    plain = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": plain}
