"""Turns chat messages into a prompt with the model's own Jinja template."""

import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fastdeploy_mtp.config import refuse_unknown
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.files import read_json, read_text
from fastdeploy_mtp.text.tokenizer import Tokenizer

Message = Mapping[str, Any]
_ROLES = ["system", "developer", "user", "assistant", "tool"]
_MESSAGE_KEYS = ["role", "content", "name", "tool_call_id"]


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._folder = folder
        self._tokenizer = tokenizer
        settings = {
            **read_json(folder / "special_tokens_map.json", required=False),
            **read_json(folder / "tokenizer_config.json", required=False),
        }
        self.source = _find_source(folder, settings)
        self._named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.eos_token_id = tokenizer.special_ids.get(self._named_tokens.get("eos_token", ""))

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        if self.source is None:
            raise InputError(f"{self._folder} has no chat template; send plain prompts instead")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        # This tag only marks spans for training.
        source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", self.source)
        return environment.from_string(source)

    def render(self, messages: Sequence[Message]) -> str:
        return self._render(self._normalize(messages))

    def encode(self, messages: Sequence[Message]) -> tuple[str, list[int]]:
        """The prompt and its ids. Only the template makes special tokens: messages stay text."""
        tokenizer, normalized = self._tokenizer, self._normalize(messages)
        text, specials = self._render(normalized), tokenizer.special_pattern
        if not any(specials.search(value) for each in normalized for value in each.values()):
            return text, tokenizer.encode(text, add_special_tokens=False)

        mark = secrets.token_hex(16)

        def disguise(value: str) -> str:
            return specials.sub(lambda found: f"{mark}{found[0].encode().hex()}.", value)

        def restore(piece: str) -> str:
            return re.sub(rf"{mark}(\w+)\.", lambda found: bytes.fromhex(found[1]).decode(), piece)

        disguised = [{key: disguise(value) for key, value in each.items()} for each in normalized]
        token_ids = []
        for index, piece in enumerate(specials.split(self._render(disguised))):
            if index % 2:
                token_ids.append(tokenizer.special_ids[piece])
            else:
                token_ids += tokenizer.encode_literally(restore(piece))
        return text, token_ids

    def _render(self, messages: list[dict[str, str]]) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, **self._named_tokens
            )
        except (jinja2.TemplateError, TypeError, LookupError) as error:
            raise InputError(f"the model's chat template failed: {error}") from None

    def _normalize(self, messages: Sequence[Message]) -> list[dict[str, str]]:
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError("messages must be a non-empty list")
        normalized = []
        for message in messages:
            if not isinstance(message, Mapping):
                raise InputError("each of the messages must be an object with a role and content")
            # Clients send back whole replies, with their empty extras.
            fields = {key: value for key, value in message.items() if value not in (None, [])}
            refuse_unknown("message field", fields, _MESSAGE_KEYS)
            fields["content"] = _text_of(fields.get("content"))
            for key in ("role", *fields):
                if not isinstance(fields.get(key), str):
                    raise InputError(f"a message's {key} must be a string")
            refuse_unknown("role", [fields["role"]], _ROLES)
            if fields["role"] == "developer" and "developer" not in (self.source or ""):
                fields["role"] = "system"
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


def _find_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    source = (read_json(folder / "chat_template.json", required=False) or settings).get(
        "chat_template"
    )
    if isinstance(source, list):
        return next((each["template"] for each in source if each["name"] == "default"), None)
    return source


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
