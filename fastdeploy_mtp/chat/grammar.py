"""Writes the grammar that an answer must follow, from its format, its tools and its thinking."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from fastdeploy_mtp.chat import grammar_check
from fastdeploy_mtp.chat.reasoning import CLOSE_THOUGHT, OPEN_THOUGHT, Thinking
from fastdeploy_mtp.chat.tools import CLOSE_CALL, OPEN_CALL, ToolUse
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.process import import_path
from fastdeploy_mtp.sampling_params import GuidedDecodingParams
from fastdeploy_mtp.text.tokenizer import Tokenizer, check_unicode

MAX_GRAMMAR_CHARACTERS = 256 * 1024
MAX_SCHEMA_DEPTH = 60
# With one way to space JSON, a model cannot fill its answer with blanks, and more is forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_Part = dict[str, Any]  # one of llguidance's named grammars


def write_grammar(
    tokenizer: Tokenizer,
    guided: GuidedDecodingParams | None,
    tools: ToolUse | None,
    thinking: Thinking | None,
) -> str | None:
    """A checked definition for llguidance, or None if any text will do."""
    if not guided and not (tools and (tools.is_required or any(f.strict for f in tools.functions))):
        return None
    if guided and tools and tools.is_required:
        raise InputError("an output format cannot be used with a tool_choice that forces a call")

    def tag(text: str) -> str:
        token_id = tokenizer.added_id(text)
        return json.dumps(text) if token_id is None else f"<[{token_id}]>"

    def text_up_to(rule: str, text: str) -> str:
        laziness = "[lazy]" * (tokenizer.added_id(text) is None)
        return f"{rule}{laziness}: TEXT {tag(text)}"

    rules = ["TEXT: /(?s:.*)/"]
    parts = [{"name": "format", **_format(guided)}] if guided else []
    answers = ["@format"] if guided else []
    if tools:
        opening, closing = tag(OPEN_CALL), tag(CLOSE_CALL)
        for index, function in enumerate(tools.functions):
            schema = _schema(function.parameters, lenient=not function.strict)
            parts.append({"name": f"f{index}", "json_schema": schema})
        calls = (
            json.dumps(f'{{"name": "{function.name}", "arguments": ') + f' @f{index} "}}"'
            for index, function in enumerate(tools.functions)
        )
        rules.append("call: " + " | ".join(calls))
        if tools.is_listed:
            more = '("," /[ \\n]/ call)*' * tools.is_parallel
            rules.append(f'calls: "[" "\\n"? call {more} "\\n"? "]" {closing}')
        else:
            block = f'"\\n" call "\\n" {closing}'
            rules.append(f"calls: {block}" + f' ("\\n" {opening} {block})*' * tools.is_parallel)
        if guided or tools.is_required:
            answers.append(f"{opening} calls")
        else:
            rules.append(text_up_to("lead", OPEN_CALL))
            answers += ["TEXT", "lead calls"]
    thought = ""
    if thinking:
        rules.append(text_up_to("thought", CLOSE_THOUGHT))
        thought = 'thought "\\n"? "\\n"?'
        thought = thought if thinking == "begun" else f"({tag(OPEN_THOUGHT)} {thought})?"
    if tools or thinking:
        start = f"start: {thought} ({' | '.join(answers)})"
        parts.insert(0, {"name": "answer", "lark_grammar": "\n".join([start, *rules])})
    return _checked_definition(parts)


def _checked_definition(parts: list[_Part]) -> str:
    try:
        definition = json.dumps({"grammars": parts}, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"a schema must be plain JSON: {error}") from None
    check_unicode("the grammar", definition)
    if len(definition) > MAX_GRAMMAR_CHARACTERS:
        raise InputError(f"a grammar or schema may have {MAX_GRAMMAR_CHARACTERS:,} characters")
    status, output = _check_in_a_child(definition)
    if status == grammar_check.REFUSED:
        raise InputError(f"the grammar or schema cannot be used: {output:.400}")
    if status:
        raise InputError("the grammar or schema is too large or too deeply nested to compile")
    return output


def _format(guided: GuidedDecodingParams) -> _Part:
    from llguidance import regex_to_lark

    if guided.regex is not None:
        check_unicode("the regex", guided.regex)
        return {"lark_grammar": f"start: /{regex_to_lark(guided.regex, 'dw')}/"}
    if guided.choice is not None:
        choices = (json.dumps(choice, ensure_ascii=False) for choice in guided.choice)
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(choices)}
    if guided.grammar is not None:
        return {grammar_check.LARK_OR_GBNF: guided.grammar}
    schema: Any = {"type": "object"} if guided.json_object else guided.json
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the JSON schema is not valid JSON: {error}") from None
    return {"json_schema": _schema(schema, lenient=False)}


def _schema(schema: object, lenient: bool) -> dict[str, Any]:
    if not isinstance(schema, Mapping) or not isinstance(schema.get("x-guidance", {}), Mapping):
        raise InputError("a JSON schema must be an object")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (each.values() if isinstance(each, Mapping) else each for each in level)
        level = [each for values in inner for each in values if isinstance(each, Mapping | list)]
    if level:
        raise InputError(f"a JSON schema may be nested {MAX_SCHEMA_DEPTH} deep")
    options = schema.get("x-guidance", {})
    if not any(name.startswith("whitespace") for name in options):
        options = {**_SPACING, **options}
    return {**schema, "x-guidance": {"lenient": lenient, "coerce_one_of": lenient, **options}}


@functools.lru_cache(256)
def _check_in_a_child(definition: str) -> tuple[int, str]:
    command = [sys.executable, "-m", grammar_check.__name__]
    done = subprocess.run(
        command,
        input=definition.encode(),
        capture_output=True,
        cwd="/",
        env={**os.environ, "PYTHONPATH": import_path()},
        start_new_session=True,
    )
    return done.returncode, done.stdout.decode(errors="replace")
