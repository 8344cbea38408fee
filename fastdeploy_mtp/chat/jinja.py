"""Finds a model's chat templates, and runs them in Jinja's sandbox as transformers does."""

import functools
import json
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.text_files import read_json, read_text


def find_sources(folder: Path, settings: Mapping[str, Any], given: str | None) -> dict[str, str]:
    """By name. `given` is a file or a template to use in place of the model's."""
    if given is not None:
        is_template = "{{" in given or "{%" in given
        return {"default": given if is_template else read_text(Path(given).expanduser())}
    if (folder / "chat_template.jinja").exists():
        others = (folder / "additional_chat_templates").glob("*.jinja")
        default = read_text(folder / "chat_template.jinja")
        return {path.stem: read_text(path) for path in others} | {"default": default}
    # PaddleNLP's file of this name holds a form of its own.
    separate = read_json(folder / "chat_template.json", required=False)
    source = separate.get("chat_template") or settings.get("chat_template") or []
    if isinstance(source, list):
        return {each["name"]: each["template"] for each in source}
    return source if isinstance(source, dict) else {"default": source}


class JinjaTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        # This tag only marks spans for training.
        source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", source)
        try:
            self._template = environment.from_string(source)
            self.variables = meta.find_undeclared_variables(environment.parse(source))
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"the chat template, line {error.lineno}: {error.message}") from None
        self._defaults = {"add_generation_prompt": True, **named_tokens}

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._defaults, **variables})
        except Exception as error:  # A template is a program, and can fail like any other.
            raise InputError(f"the chat template failed: {error}") from None


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
