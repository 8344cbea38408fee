"""Writes the grammar that an answer must follow, from its format, its tools and its thinking."""

import json
from collections.abc import Mapping
from typing import Any

from fastdeploy_mtp.chat.answer_format import AnswerFormat, Calling
from fastdeploy_mtp.chat.grammar_check import Refused, check_grammar, find_unusable
from fastdeploy_mtp.chat.grammar_child import LARK_OR_GBNF
from fastdeploy_mtp.chat.schemas import WAY_OUT, Schema
from fastdeploy_mtp.chat.syntax.channels import Channels
from fastdeploy_mtp.chat.syntax.lark import ANY_TEXT, Lark, Part, one_of, quote, text_without
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.sampling_params import GuidedDecodingParams
from fastdeploy_mtp.text.tokenizer import Tokenizer, check_unicode

MAX_GRAMMAR_CHARACTERS = 256 * 1024
_LINE_BREAK = '"\\n"?'
_OUTPUT = ""  # the output format's key among the schemas, which no tool can have


def write_grammar(
    tokenizer: Tokenizer, guided: GuidedDecodingParams | None, answer: AnswerFormat
) -> str | None:
    """A checked definition for llguidance, or None if any text will do."""
    calling = answer.calling
    if not guided and not (calling and calling.use.needs_grammar):
        return None
    if guided and calling and calling.use.is_required:
        raise InputError("an output format cannot be used with a tool_choice that forces a call")
    schemas = {**(calling.schemas if calling else {}), **_output_schema(guided)}
    schemas = {name: schema.checked() for name, schema in schemas.items()}
    _as_json([schema.body for schema in schemas.values()])

    def write() -> str:
        output = _output(guided, schemas.get(_OUTPUT)) if guided else None
        tools = {name: schema for name, schema in schemas.items() if name != _OUTPUT}
        return check_grammar(_as_json({"grammars": _parts(tokenizer, output, answer, tools)}))

    try:
        try:
            return write()
        except Refused:
            # Trying each keyword takes another process, so it waits until something has failed.
            constraints = set().union(*(each.constraints() for each in schemas.values()))
            if not (unusable := find_unusable(constraints)):
                raise
            schemas = {name: schema.without(unusable) for name, schema in schemas.items()}
            return write()
    except Refused as error:
        advice = f". {WAY_OUT}" * any(each.is_strict for each in schemas.values())
        raise InputError(f"the grammar or schema cannot be used: {error!s:.400}{advice}") from None


def _parts(
    tokenizer: Tokenizer, output: Part | None, answer: AnswerFormat, tools: Mapping[str, Schema]
) -> list[Part]:
    if output and not (answer.calling or answer.reasoning or answer.channels):
        return [{"name": "format", **output}]
    lark, answers = Lark(tokenizer.added_id), []
    tags = list(map(lark.literal, (answer.reasoning and answer.reasoning.answer_tags) or ()))
    if output:
        answers.append(content := lark.include(output))
        if tags:
            answers.append(
                f"{tags[0]} {_LINE_BREAK} {content} {_LINE_BREAK} {tags[1]} {_LINE_BREAK}"
            )
    if calling := answer.calling_in_text:
        calls = calling.format.grammar(lark, tools, calling.use.is_parallel)
        opening = lark.literal(calling.format.opening)
        # Without its opening, a call could not be told from an output format until too late.
        if calling.format.unopened == "at_start" and not output:
            answers.append(calls)
        if output or calling.use.is_required:
            answers.append(f"{_LINE_BREAK} {opening} {calls}")
        else:
            answers += _text_and_calls(lark, calling, calls, tags)
    if answer.channels:
        return lark.finish(_messages(lark, answer, answer.channels, answers, tools))
    return lark.finish(f"{_thought(lark, answer)} {one_of(answers)}")


def _messages(
    lark: Lark,
    answer: AnswerFormat,
    channels: Channels,
    bodies: list[str],
    tools: Mapping[str, Schema],
) -> str:
    """A thought, and then a final message with one of `bodies`, or a message that is a call."""
    text, start = text_without([channels.end]), lark.literal(channels.start)
    text_and_next = f"{lark.text_then(text, channels.end)} {start}"
    final = channels.header_grammar(lark, channels.before_channel + channels.final)
    thought = f"({lark.literal(channels.header(channels.thought))} {text_and_next})?"
    remark = f"({lark.literal(channels.header(channels.commentary))} {text_and_next})?"
    before_call = ""
    if answer.is_continued:  # The prompt ends in the final message.
        final, before_call = "", f"{lark.literal(channels.end)} {start}"
    if answer.is_continued or not answer.reasoning:  # A thought would end up in the text.
        thought = ""
    last = [f"{final} {one_of(bodies)}"] if bodies else []
    if (calling := answer.calling) and not answer.calling_in_text:
        call = calling.format.grammar(lark, tools, calling.use.is_parallel)
        if bodies or calling.use.is_required:
            last.append(f"{before_call} {call}")
        elif answer.is_continued:
            last += [lark.terminal(text), f"{text_and_next} {call}"]
        else:
            last.append(f"{remark} ({final} {lark.terminal(text)} | {call})")
    return f"{thought} {one_of(last)}"


def _thought(lark: Lark, answer: AnswerFormat) -> str:
    if not (reasoning := answer.reasoning) or answer.thinking == "ended":
        return ""
    thought = lark.text_then(text_without(answer.thought_ends), reasoning.closing)
    thought += f" {_LINE_BREAK}" * (3 if reasoning.answer_tags else 2)
    if answer.thinking == "begun":
        return thought
    return f"({_LINE_BREAK} {lark.literal(reasoning.opening)} {thought})?"


def _text_and_calls(lark: Lark, calling: Calling, calls: str, tags: list[str]) -> list[str]:
    """Free text, in which nothing but a valid call may look like one to the parser."""
    form = calling.format
    text = text_without(form.markers)
    if form.unopened == "at_start":
        text += f' & ~(/\\s*\\{{\\s*"(name|type|parameters|arguments)"/ {ANY_TEXT})'
    earlier = f"({lark.terminal(text)} {one_of(tags)})*" if tags else ""
    return [
        f"{earlier} {lark.terminal(text)}",
        f"{earlier} {lark.text_then(text, form.opening)} {calls}",
    ]


def _output_schema(guided: GuidedDecodingParams | None) -> dict[str, Schema]:
    if not guided or (guided.json is None and not guided.json_object):
        return {}
    schema: Any = {"type": "object"} if guided.json_object else guided.json
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the JSON schema is not valid JSON: {error}") from None
    return {_OUTPUT: Schema(schema, guided.strict)}


def _output(guided: GuidedDecodingParams, schema: Schema | None) -> Part:
    from llguidance import regex_to_lark

    if schema:
        return {"json_schema": schema.for_llguidance()}
    if guided.regex is not None:
        check_unicode("the regex", guided.regex)
        return {"lark_grammar": f"start: /{regex_to_lark(guided.regex, 'dw')}/"}
    if guided.choice is not None:
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {one_of(map(quote, guided.choice))}"}
    return {LARK_OR_GBNF: guided.grammar}


def _as_json(value: object) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"a schema must be plain JSON: {error}") from None
    check_unicode("the grammar", text)
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise InputError(f"a grammar or schema may have {MAX_GRAMMAR_CHARACTERS:,} characters")
    return text
