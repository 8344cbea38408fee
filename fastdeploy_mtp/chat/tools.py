"""The functions that a model may call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastdeploy_mtp.errors import InputError

MAX_TOOLS = 512
NAME_CHARACTERS = r"[\w.:-]"
Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any] | None


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Mapping[str, Any]
    strict: bool
    definition: Tool  # as templates show it to the model


@dataclass(frozen=True)
class ToolUse:
    offered: Sequence[Function]
    allowed: Sequence[Function]  # those of them that may be called
    is_required: bool
    is_parallel: bool

    @property
    def needs_grammar(self) -> bool:
        is_restricted = len(self.allowed) < len(self.offered)
        return self.is_required or is_restricted or any(each.strict for each in self.allowed)


def function_tool(
    name: str | None,
    description: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    strict: bool = False,
) -> Tool:
    """In the form of OpenAI's chat API, which is the one that templates read."""
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def read_tool_use(
    tools: Sequence[Tool] | None, choice: ToolChoice = None, is_parallel: bool = True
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
        return ToolUse(functions, functions, choice == "required", is_parallel)
    if not isinstance(choice, Mapping):
        raise InputError(f"tool_choice must be none, auto, required or a tool, not {choice!r:.80}")
    if choice.get("type") != "allowed_tools":
        return ToolUse(functions, _named(functions, [choice]), True, False)
    allowed = choice.get("allowed_tools", choice)
    allowed = allowed if isinstance(allowed, Mapping) else {}
    mode, names = allowed.get("mode"), allowed.get("tools")
    if mode not in ("auto", "required") or not isinstance(names, list):
        raise InputError("allowed_tools needs a list of tools, and a mode of auto or required")
    if not names:
        return read_tool_use(None, mode)
    return ToolUse(functions, _named(functions, names), mode == "required", is_parallel)


def _named(functions: Sequence[Function], choices: Sequence[object]) -> list[Function]:
    names = {_read_function("tool_choice", each).name for each in choices}
    if missing := names - {function.name for function in functions}:
        raise InputError(f"tool_choice names {min(missing)!r}, which is not among the tools")
    return [function for function in functions if function.name in names]


def _read_function(place: str, tool: object) -> Function:
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise InputError(f'{place} is not supported: its type must be "function"')
    function = tool.get("function")
    name = function.get("name") if isinstance(function, Mapping) else None
    if not function or not isinstance(name, str) or not _is_name(name):
        raise InputError(f"{place} needs a function whose name has only letters, digits and _.:-")
    parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    if not isinstance(parameters, Mapping):
        raise InputError(f"the parameters in {place} must be a JSON schema")
    is_strict = bool(function.get("strict") or tool.get("strict"))
    shown = {key: value for key, value in tool.items() if key in ("type", "function")}
    return Function(name, {"type": "object", **parameters}, is_strict, shown)


def _is_name(name: str) -> bool:
    return re.fullmatch(NAME_CHARACTERS + "{1,128}", name) is not None
