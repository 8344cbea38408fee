"""The functions that a model may call, and how it is told of them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastdeploy_mtp.errors import InputError

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
MAX_TOOLS = 512
Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any] | None

# The tags and the list are what SmolLM2-1.7B-Instruct was trained on.
_INSTRUCTIONS = """\
You are an expert in composing functions. Answer the question by making one or more function/tool \
calls.

You have access to the following tools:
<tools>{tools}</tools>

Write your calls in exactly this format, with parameters of the right types and no other text.
<tool_call>[
{{"name": "function_name", "arguments": {{"parameter": "value"}}}}
]</tool_call>
If no function fits, or you already have the results, answer in plain words."""
# With the bare result, the model makes the same call again.
_RESULT = "The call returned: {content}\nGiven that, what is the answer? Do not repeat the call."


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Mapping[str, Any]
    strict: bool


@dataclass(frozen=True)
class ToolUse:
    functions: list[Function]  # that may be called
    is_required: bool
    is_parallel: bool
    is_listed: bool  # SmolLM2 lists all calls in one pair of tags; Hermes has a pair for each


def read_tool_use(
    tools: Sequence[Tool] | None, choice: ToolChoice, is_parallel: bool, is_listed: bool
) -> ToolUse | None:
    """Checks OpenAI's `tools` and `tool_choice`. None means that no tool can be called."""
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
        raise InputError(f"tools must be a list of up to {MAX_TOOLS} tools")
    functions = [_read_function(f"tools[{index}]", tool) for index, tool in enumerate(tools or ())]
    if len({function.name for function in functions}) < len(functions):
        raise InputError("two of the tools have the same name")
    if choice == "none" or (not functions and choice in (None, "auto")):
        return None
    if not functions:
        raise InputError("this tool_choice needs tools")
    if choice in (None, "auto", "required"):
        return ToolUse(functions, choice == "required", is_parallel, is_listed)
    if not isinstance(choice, Mapping):
        raise InputError(f"tool_choice must be none, auto, required or a tool, not {choice!r:.80}")
    name = _read_function("tool_choice", choice).name
    if not (named := [function for function in functions if function.name == name]):
        raise InputError(f"tool_choice names {name!r}, which is not among the tools")
    return ToolUse(named, True, False, is_listed)


def _read_function(place: str, tool: object) -> Function:
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise InputError(f'{place} is not supported: its type must be "function"')
    function = tool.get("function")
    name = function.get("name") if isinstance(function, Mapping) else None
    if not function or not isinstance(name, str) or not re.fullmatch(r"[\w.:-]{1,128}", name):
        raise InputError(f"{place} needs a function whose name has only letters, digits and _.:-")
    parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    if not isinstance(parameters, Mapping):
        raise InputError(f"the parameters in {place} must be a JSON schema")
    return Function(name, {"type": "object", **parameters}, bool(function.get("strict")))


def spell_out_tools(
    messages: Sequence[dict[str, Any]], tools: Sequence[Tool] | None
) -> list[dict[str, Any]]:
    """Puts tools, calls and results into plain messages, for a template that knows no tools."""
    plain = []
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            content += OPEN_CALL + json.dumps(calls, ensure_ascii=False) + CLOSE_CALL
        elif role == "tool" and (tools or any("tool_calls" in each for each in messages)):
            role, content = "user", _RESULT.format(content=content)
        plain.append({**message, "role": role, "content": content})
    if tools:
        instructions = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*own, instructions])})
    return plain
