"""Gives a conversation the shape that one template can show, so that no turn is lost or refused."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fastdeploy_mtp.chat.control_tokens import ControlTokens
from fastdeploy_mtp.chat.conversation import (
    Attachment,
    Block,
    SeenImage,
    Text,
    Thought,
    ToolCall,
    Turn,
)
from fastdeploy_mtp.chat.syntax.reader import Malformed, parse_json
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat, WrittenCall
from fastdeploy_mtp.chat.template_traits import Json, RemarkPlace, Traits, thought_fields
from fastdeploy_mtp.chat.tools import Tool, function_tool

_SYSTEM_ROLES = ("system", "developer")


def template_messages(
    turns: Sequence[Turn],
    tools: Sequence[Tool],
    traits: Traits,
    form: ToolFormat,
    controls: ControlTokens,
) -> tuple[list[Json], list[Tool] | None]:
    """The messages, and the tools if the template is to list them. All their text is escaped."""
    tools = controls.escape([_in_full(each) if traits.needs_full_tools else each for each in tools])
    turns = _name_results([_escaped(turn, controls) for turn in turns])
    if form.bypasses_template:
        uses_tools = bool(tools) or any(turn.calls for turn in turns)
        shows_results = traits.shows_results and not uses_tools
        traits = replace(traits, shows_tools=False, shows_calls=False, shows_results=shows_results)
    if tools and not traits.shows_tools:
        turns, tools = _add_instructions(turns, form.describe(tools)), []
    if not traits.shows_calls:
        turns = [_calls_as_text(turn, form) for turn in turns]
    elif not traits.shows_parallel_calls:
        turns = list(_one_call_a_turn(turns))
    turns = [each for turn in turns for each in _place_remark(turn, traits.remark_place)]
    if not traits.shows_results:
        turns = [_result_as_text(turn, form) for turn in turns]
    elif traits.shows_calls and not traits.shows_lone_results:
        turns = list(_lone_results_as_text(turns, form))
    turns = _place_system_turns(turns, traits)
    if not traits.shows_empty_turns:
        turns = [each for each in turns if each.role != "assistant" or each.text or each.calls]
    if traits.needs_alternation:
        turns = _alternate(turns)
    return [_message(turn, traits) for turn in turns], list(tools) or None


def _in_full(tool: Tool) -> Tool:
    function = tool["function"]
    return function_tool(function["name"], function.get("description"), function.get("parameters"))


def _escaped(turn: Turn, controls: ControlTokens) -> Turn:
    """The model writes its formats' tags itself, and instructions about them quote them."""
    keeps_tags = turn.role in ("assistant", *_SYSTEM_ROLES)

    def escaped(block: Block) -> Block:
        if isinstance(block, ToolCall):
            arguments = json.dumps(controls.escape(_arguments(block)), ensure_ascii=False)
            return ToolCall(controls.escape(block.name), arguments, controls.escape(block.id))
        if isinstance(block, Attachment):
            return Attachment(*controls.escape([block.kind, block.reason]))
        if isinstance(block, SeenImage):
            return block
        return replace(block, text=controls.escape(block.text, keeps_tags))

    blocks = list(map(escaped, turn.blocks))
    return Turn(turn.role, blocks, *controls.escape([turn.name, turn.tool_call_id]))


def _arguments(call: ToolCall) -> dict[str, Any]:
    """A call that broke in mid-stream comes back too, and templates need an object."""
    try:
        arguments = parse_json(call.arguments.strip() or "{}")
    except Malformed:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"invalid_json": call.arguments}


def _name_results(turns: Sequence[Turn]) -> list[Turn]:
    names: dict[str | None, str] = {}
    named = []
    for turn in turns:
        names.update((call.id, call.name) for call in turn.calls)
        is_unnamed = turn.role == "tool" and not turn.name
        named.append(replace(turn, name=names.get(turn.tool_call_id)) if is_unnamed else turn)
    return named


def _joined(first: Turn, second: Turn) -> Turn:
    thought = "\n\n".join(filter(None, [first.thought, second.thought]))
    text = "\n\n".join(filter(None, [first.text, second.text]))
    return replace(first, blocks=[Thought(thought), Text(text), *first.calls, *second.calls])


def _add_instructions(turns: Sequence[Turn], instructions: str) -> list[Turn]:
    added = Turn("system", [Text(instructions)])
    if turns[0].role in _SYSTEM_ROLES:
        return [_joined(turns[0], added), *turns[1:]]
    return [added, *turns]


def _calls_as_text(turn: Turn, form: ToolFormat) -> Turn:
    """In the order written. A model that sees its remarks before its calls learns to loop."""
    if not turn.calls:
        return turn
    pieces = []
    for is_call, blocks in itertools.groupby(turn.blocks, lambda each: isinstance(each, ToolCall)):
        run = Turn(turn.role, list(blocks))
        calls = (WrittenCall(e.name, _arguments(e), _short_id(e.id)) for e in run.calls)
        pieces.append(form.write(calls) if is_call else run.text)
    text = form.padding.join(filter(None, pieces))
    return replace(turn, blocks=[Thought(turn.thought), Text(text)])


def _result_as_text(turn: Turn, form: ToolFormat) -> Turn:
    if turn.role != "tool":
        return turn
    return Turn("user", [Text(form.result.format(content=turn.text))])


def _lone_results_as_text(turns: Sequence[Turn], form: ToolFormat) -> Iterator[Turn]:
    """A client that shortens a long chat may keep a result and drop its call."""
    follows_call = False
    for turn in turns:
        follows_call = follows_call if turn.role == "tool" else bool(turn.calls)
        yield turn if follows_call else _result_as_text(turn, form)


def _place_remark(turn: Turn, place: RemarkPlace) -> list[Turn]:
    if place == "content" or not turn.calls or not turn.text:
        return [turn]
    if place == "thought":
        thought = "\n\n".join(filter(None, [turn.thought, turn.text]))
        return [replace(turn, blocks=[Thought(thought), *turn.calls])]
    remark = replace(turn, blocks=[Thought(turn.thought), Text(turn.text)])
    return [remark, replace(turn, blocks=turn.calls)]


def _one_call_a_turn(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Each call goes just before its result, which such templates may name after the last call."""
    waiting: list[ToolCall] = []
    for turn, following in itertools.zip_longest(turns, turns[1:]):
        if turn.role != "tool":
            yield from (Turn("assistant", [call]) for call in waiting)
            waiting = turn.calls
            answered = following and _index_of(following.tool_call_id, waiting)
            first = [waiting.pop(answered or 0)] if waiting else []
            yield replace(turn, blocks=[Thought(turn.thought), Text(turn.text), *first])
            continue
        if (at := _index_of(turn.tool_call_id, waiting)) is not None:
            yield Turn("assistant", [waiting.pop(at)])
        yield turn
    yield from (Turn("assistant", [call]) for call in waiting)


def _index_of(call_id: str | None, calls: Sequence[ToolCall]) -> int | None:
    return next((at for at, call in enumerate(calls) if call.id == call_id), None)


def _place_system_turns(turns: Sequence[Turn], traits: Traits) -> list[Turn]:
    """A later one becomes the user's. Moving it to the top would lose the cached prefix."""
    if not traits.shows_developer:
        turns = [replace(e, role="system") if e.role == "developer" else e for e in turns]
    leading = list(itertools.takewhile(lambda turn: turn.role in _SYSTEM_ROLES, turns))
    rest = list(turns[len(leading) :])
    if not traits.shows_later_system:
        rest = [replace(e, role="user") if e.role in _SYSTEM_ROLES else e for e in rest]
    if len(leading) > 1 and not traits.shows_several_systems:
        leading = [Turn(leading[0].role, [Text("\n\n".join(turn.text for turn in leading))])]
    is_in_round = bool(rest) and rest[-1].role == "tool"
    if leading and (
        not traits.shows_system or (is_in_round and not traits.shows_system_in_tool_round)
    ):
        leading = [replace(leading[0], role="user")]
    return leading + rest


def _alternate(turns: Sequence[Turn]) -> list[Turn]:
    """Such templates count neither calls nor results, so only the assistant may follow those."""
    kept: list[Turn] = []
    for turn in turns:
        before = kept[-1].role if kept else "system"
        if (before, turn.role) in (("user", "user"), ("tool", "user"), ("assistant", "assistant")):
            kept[-1] = _joined(kept[-1], turn)
        elif turn.role == "assistant" and before in _SYSTEM_ROLES:
            kept += [Turn("user", []), turn]
        elif turn.role == "user" and kept and kept[-1].calls:
            kept += [Turn("tool", turn.blocks, tool_call_id=kept[-1].calls[-1].id)]
        else:
            kept.append(turn)
    return kept


def _message(turn: Turn, traits: Traits) -> Json:
    shorten = _short_id if traits.needs_short_call_ids else str
    message: Json = {"role": turn.role, "content": turn.text}
    if turn.name:
        message["name"] = turn.name
    if turn.role == "tool" or turn.tool_call_id:
        message["tool_call_id"] = shorten(turn.tool_call_id or "")
    for call in turn.calls:
        arguments = call.arguments if traits.needs_arguments_as_text else _arguments(call)
        function = {"name": call.name, "arguments": arguments}
        entry = {"id": shorten(call.id), "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(entry)
        message["content"] = None if traits.needs_null_beside_calls else turn.text
    if turn.thought:
        message |= thought_fields(traits.thought_key, turn.thought, message["content"])
    return message


def _short_id(call_id: str) -> str:
    """Mistral's templates demand nine letters or digits."""
    if len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
