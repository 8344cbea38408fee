"""Finds out what a chat template can show, by giving it sample chats."""

import itertools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fastdeploy_mtp.chat.effort import EFFORTS, Effort, ReasoningControls
from fastdeploy_mtp.chat.jinja import JinjaTemplate
from fastdeploy_mtp.chat.syntax.tool_format import WrittenCall
from fastdeploy_mtp.chat.tools import Tool, function_tool
from fastdeploy_mtp.errors import InputError

Json = dict[str, Any]
RemarkPlace = Literal["content", "own_turn", "thought"]
ImagePlace = Literal["in_order", "apart"]  # where an image part is shown, among the text parts
IMAGE_PART = {"type": "image"}
SAMPLE_CALL = WrittenCall("sample_tool", {"sample_key": "sample_value"}, "sample123")
IN_CONTENT = "content"  # as a thought_key: among the content's parts
_PROPERTIES = {"sample_key": {"type": "string", "description": "A key"}}
_TOOLS = [
    function_tool(
        SAMPLE_CALL.name,
        "sample_description",
        {"type": "object", "properties": _PROPERTIES, "required": ["sample_key"]},
    )
]
_RESULT = {
    "role": "tool",
    "name": SAMPLE_CALL.name,
    "tool_call_id": SAMPLE_CALL.id,
    "content": "sample_result",
}
_AROUND_IMAGE: list[Json] = [
    {"type": "text", "text": "sample_before"},
    IMAGE_PART,
    {"type": "text", "text": "sample_after"},
]


@dataclass(frozen=True)
class Traits:
    """The defaults leave a chat as it is."""

    shows_system: bool = True
    shows_system_in_tool_round: bool = True  # when the last turn is a result
    shows_developer: bool = False
    shows_several_systems: bool = True
    shows_later_system: bool = True  # where it stands, not at the top
    needs_alternation: bool = False
    shows_empty_turns: bool = True
    needs_full_tools: bool = False  # with a description and parameters
    shows_tools: bool = False
    shows_calls: bool = False
    shows_parallel_calls: bool = True
    shows_results: bool = True
    shows_lone_results: bool = True  # which follow no call
    remark_place: RemarkPlace = "content"  # for the text of a turn that has calls
    needs_arguments_as_text: bool = False
    needs_null_beside_calls: bool = False  # as the content
    needs_short_call_ids: bool = False
    thought_key: str = "reasoning_content"
    reasoning: ReasoningControls = field(default_factory=ReasoningControls)
    sample_call_turn: str = ""  # what SAMPLE_CALL and its result add to a prompt
    needs_parts: bool = False  # as the content, even of text alone
    image_text: str = ""  # what it writes for an image, if it shows any
    image_places: Mapping[str, ImagePlace] = field(default_factory=dict)  # by role


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def in_parts(message: Json) -> Json:
    content = message["content"]
    return message | {"content": [text_part(content)]} if isinstance(content, str) else message


def thought_fields(key: str, thought: str, content: str | None) -> Json:
    if key != IN_CONTENT:
        return {key: thought}
    text = [text_part(content)] if content else []
    return {"content": [{"type": "thinking", "thinking": thought}, *text]}


def find_traits(template: JinjaTemplate, image_placeholder: str = "") -> Traits:
    ways = [_Samples(template, *each) for each in [(None, False), (_TOOLS, False), (None, True)]]
    samples = next((each for each in ways if each.shows("user")), ways[1])
    variables = template.variables
    switch = next((each for each in ("enable_thinking", "thinking") if each in variables), None)
    reasoning = ReasoningControls(switch, _efforts(template, samples))
    if not samples.shows("user"):  # It needs variables that only a request can give.
        knows_tools = "tools" in variables
        return Traits(shows_tools=knows_tools, shows_calls=knows_tools, reasoning=reasoning)
    # Many templates write out any role, whether or not the model knows it.
    shows_developer = "developer" in template.source and samples.shows("developer", "user")
    # Some take it for the system in the first turn, and write it out only in later ones.
    shows_developer &= samples.render(_chat("developer", "user")) != samples.render(
        _chat("system", "user")
    )
    systems = ["system", *["developer"] * shows_developer]
    # The first of the four ways to give it a call that the template shows
    for as_text, with_null in itertools.product([False, True], repeat=2):
        if shows_calls := _is_call(called := samples.tool_round(as_text, with_null)):
            break
    else:
        as_text = with_null = False
        called = samples.tool_round(as_text, with_null)

    def in_round(**changes: Any) -> str:
        return samples.tool_round(as_text, with_null, **changes)

    thought_keys = ("reasoning_content", "reasoning", "thinking", IN_CONTENT)
    thought_key = next((e for e in thought_keys if _shows_thought(in_round(thought_key=e))), None)
    prompt = samples.render(_chat("user"), tools=_TOOLS)
    shared = prompt if called.startswith(prompt) else prompt[: prompt.find("sample_turn")]
    empty_turn = [*_chat("user"), {"role": "assistant", "content": ""}, *_chat("user")]
    bare_tool = {"type": "function", "function": {"name": SAMPLE_CALL.name}}
    with_image = {
        role: samples.render([{"role": role, "content": _AROUND_IMAGE}, *_chat("user")])
        for role in systems
    }
    with_image["user"] = samples.render([{"role": "user", "content": _AROUND_IMAGE}])
    with_image["tool"] = in_round(result=_AROUND_IMAGE)
    image_texts = {role: _image_text(text, image_placeholder) for role, text in with_image.items()}
    return Traits(
        shows_system=samples.shows("system", "user"),
        shows_system_in_tool_round=not called
        or "sample_system" in in_round(system="sample_system"),
        shows_developer=shows_developer,
        shows_several_systems=all(
            samples.shows(*pair, "user") for pair in itertools.product(systems, repeat=2)
        ),
        shows_later_system=all(samples.shows("user", "assistant", e, "user") for e in systems),
        needs_alternation=not samples.shows("user", "user"),
        shows_empty_turns=bool(samples.render(empty_turn)),
        needs_full_tools=not samples.render(_chat("user"), tools=[bare_tool]),
        shows_tools="sample_description" in prompt,
        shows_calls=shows_calls,
        shows_parallel_calls=in_round(calls=2).count("sample_value") > 1,
        shows_results="sample_result" in called,
        shows_lone_results="sample_result" in samples.render([*_chat("user"), _RESULT]),
        remark_place=_remark_place(in_round, thought_key),
        needs_arguments_as_text=as_text,
        needs_null_beside_calls=with_null,
        needs_short_call_ids=shows_calls and not in_round(call_id="call_with_a_long_id"),
        thought_key=thought_key or Traits.thought_key,
        reasoning=reasoning,
        sample_call_turn=called.removeprefix(shared),
        needs_parts=samples.as_parts,
        image_text=image_placeholder if image_texts["user"] == "" else image_texts["user"] or "",
        image_places={
            role: "in_order" if text else "apart"
            for role, text in image_texts.items()
            if text is not None
        },
    )


class _Samples:
    def __init__(self, template: JinjaTemplate, tools: list[Tool] | None, as_parts: bool) -> None:
        self._template, self._tools, self.as_parts = template, tools, as_parts

    def render(self, messages: list[Json], **variables: Any) -> str:
        """Empty if the template refuses them."""
        messages = list(map(in_parts, messages)) if self.as_parts else messages
        try:
            return self._template.render({"messages": messages, "tools": self._tools, **variables})
        except InputError:
            return ""

    def shows(self, *roles: str) -> bool:
        """Whether turns with these roles all appear, and in order."""
        text = self.render(messages := _chat(*roles))
        places = [text.find(message["content"]) for message in messages]
        return -1 not in places and places == sorted(places)

    def tool_round(
        self,
        as_text: bool,
        with_null: bool,
        calls: int = 1,
        call_id: str = SAMPLE_CALL.id,
        thought_key: str | None = None,
        remark: str = "",
        remark_before: str = "",
        system: str = "",
        result: list[Json] | None = None,
    ) -> str:
        name, arguments = SAMPLE_CALL.name, SAMPLE_CALL.arguments
        function = {"name": name, "arguments": json.dumps(arguments) if as_text else arguments}
        turn: Json = {"role": "assistant", "content": None if with_null else remark}
        turn["tool_calls"] = [{"id": call_id, "type": "function", "function": function}] * calls
        turn |= thought_fields(thought_key, "sample_thought", remark) if thought_key else {}
        before = [{"role": "assistant", "content": remark_before}] * bool(remark_before)
        results = [
            _RESULT | {"tool_call_id": call_id, "content": result or _RESULT["content"]}
        ] * calls
        first = [{"role": "system", "content": system}] * bool(system)
        return self.render([*first, *_chat("user"), *before, turn, *results], tools=_TOOLS)


def _chat(*roles: str) -> list[Json]:
    return [{"role": role, "content": f"sample_turn_{at}"} for at, role in enumerate(roles)]


def _efforts(template: JinjaTemplate, samples: _Samples) -> list[Effort]:
    """The levels that it names, or OpenAI's first three if it only writes out what it is given."""
    if "reasoning_effort" not in template.variables:
        return []
    named = [each for each in EFFORTS if re.search(rf"['\"]{each}['\"]", template.source)]
    levels: list[Effort] = named if len(named) > 1 else ["low", "medium", "high"]
    return [each for each in levels if samples.render(_chat("user"), reasoning_effort=each)]


def _remark_place(in_round: Callable[..., str], thought_key: str | None) -> RemarkPlace:
    remark = "sample_remark"
    if remark in in_round(remark=remark).partition("sample_result")[2]:
        # It takes the text for the answer to the results, and ends the turn there.
        joins_turns = in_round(remark_before=remark).replace(remark, "") == in_round()
        return "own_turn" if joins_turns or not thought_key else "thought"
    refuses_both = thought_key and not in_round(remark=remark, thought_key=thought_key)
    return "thought" if refuses_both else "content"


def _image_text(prompt: str, placeholder: str) -> str | None:
    """What stands between the sample's texts: empty if the image is elsewhere, None if nowhere."""
    found = re.search("sample_before(.*)sample_after", prompt, re.DOTALL)
    if not (placeholder and found and prompt.count(placeholder) == 1):
        return None
    return found[1] if placeholder in found[1] else ""


def _is_call(text: str) -> bool:
    """A template that expects text would show an object as Python writes it."""
    return "sample_value" in text and str(SAMPLE_CALL.arguments) not in text


def _shows_thought(text: str) -> bool:
    return "sample_thought" in text and not any(f"{q}thinking{q}:" in text for q in "'\"")
