"""Turns chat messages into a prompt with the model's own Jinja template."""

import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fastdeploy_mtp.chat.messages import Message, normalize
from fastdeploy_mtp.chat.tools import Tool, spell_out_tools
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.text_files import read_json, read_text
from fastdeploy_mtp.formats.tokenizer.settings import named_tokens, read_tokenizer_settings
from fastdeploy_mtp.text.tokenizer import Tokenizer


class ChatTemplate:
    def __init__(
        self, folder: Path, tokenizer: Tokenizer, given: str | None = None, tool_form: str = "auto"
    ) -> None:
        """`given` is a file or a template to use in place of the model's."""
        self._folder = folder
        self._tokenizer = tokenizer
        settings = read_tokenizer_settings(folder)
        self.source = _find_source(folder, settings) if given is None else _given_source(given)
        is_unaware = tool_form == "auto" and not self.knows_tools
        self.spells_out_tools = tool_form == "smollm2" or is_unaware
        self._named_tokens = named_tokens(settings)
        self.eos_token_id = tokenizer.special_ids.get(self._named_tokens.get("eos_token", ""))

    @functools.cached_property
    def compiled(self) -> jinja2.Template:
        if self.source is None:
            raise InputError(
                f"{self._folder} has no chat template. Give one with --chat-template, or send "
                "plain prompts, as `complete` does"
            )
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        # This tag only marks spans for training.
        source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", self.source)
        try:
            return environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"the chat template, line {error.lineno}: {error.message}") from None

    @functools.cached_property
    def knows_tools(self) -> bool:
        return re.search(r"{[{%][^}]*\btools\b", self.source or "") is not None

    def render(self, messages: Sequence[Message]) -> str:
        return self._render(self._variables(messages, None, {}))

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        extra: Mapping[str, Any] | None = None,
        check: Callable[[str], None] = lambda text: None,
    ) -> tuple[str, list[int]]:
        """The prompt and its ids. Only the template makes special tokens: messages stay text.

        `check` may refuse the prompt before it is tokenized.
        """
        tokenizer, specials = self._tokenizer, self._tokenizer.special_pattern
        mark = secrets.token_hex(16)

        def disguise(value: Any) -> Any:
            if isinstance(value, str):
                return specials.sub(lambda found: f"{mark}{found[0].encode().hex()}.", value)
            if isinstance(value, Mapping):
                return {disguise(key): disguise(each) for key, each in value.items()}
            return list(map(disguise, value)) if isinstance(value, list | tuple) else value

        def restore(piece: str) -> str:
            return re.sub(rf"{mark}(\w+)\.", lambda found: bytes.fromhex(found[1]).decode(), piece)

        try:
            variables = self._variables(messages, tools, extra or {})
            disguised = disguise(variables)
        except RecursionError:
            raise InputError("the messages or tools are nested too deeply") from None
        check(text := self._render(variables))
        if disguised == variables:
            return text, tokenizer.encode(text, add_special_tokens=False)
        token_ids = []
        for index, piece in enumerate(specials.split(self._render(disguised))):
            if index % 2:
                token_ids.append(tokenizer.special_ids[piece])
            else:
                token_ids += tokenizer.encode_literally(restore(piece))
        return text, token_ids

    def _variables(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None, extra: Mapping[str, Any]
    ) -> dict[str, Any]:
        if not isinstance(extra, Mapping):
            raise InputError("chat_template_kwargs must map names to values")
        for name in extra:
            if name in ("messages", "tools", *self._named_tokens):
                raise InputError(f"chat_template_kwargs cannot set {name}")
        normalized = normalize(messages, "developer" in (self.source or ""))
        if self.spells_out_tools:
            normalized, tools = spell_out_tools(normalized, tools), None
        return {**extra, "messages": normalized, "tools": list(tools) if tools else None}

    def _render(self, variables: Mapping[str, Any]) -> str:
        template = self.compiled
        try:
            return template.render(
                {"add_generation_prompt": True, **self._named_tokens, **variables}
            )
        except Exception as error:  # A template is a program, and can fail like any other.
            raise InputError(f"the chat template failed: {error}") from None


def _given_source(given: str) -> str:
    return given if "{{" in given or "{%" in given else read_text(Path(given).expanduser())


def _find_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    # PaddleNLP's file of this name holds a form of its own.
    separate = read_json(folder / "chat_template.json", required=False)
    source = separate.get("chat_template") or settings.get("chat_template")
    if isinstance(source, list):
        return next((each["template"] for each in source if each["name"] == "default"), None)
    return source


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
