"""The Responses API's kinds of tools. To the model, each is a plain function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastdeploy_mtp.chat import tools as chat_tools
from fastdeploy_mtp.chat.ignored_fields import IgnoredFields
from fastdeploy_mtp.entrypoints.server.body import Body, List
from fastdeploy_mtp.errors import InputError, UnsupportedFieldError

CUSTOM_KEY = "input"  # the one argument, which holds a custom tool's free-form text


class Tool(Body):
    LABELS = ("output_schema",)
    HINTS = {"defer_loading": [False]}

    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: dict[str, Any] = {}
    tools: List["Tool"] = []

    @property
    def is_hosted(self) -> bool:
        """Such as web search, which OpenAI runs itself."""
        return self.type not in ("function", "custom", "namespace")

    def check_fields(self, ignored: IgnoredFields, place: str = "") -> None:
        if self.is_hosted:
            return ignored.add(place + self.type)
        if "function" in (self.model_extra or {}):
            raise UnsupportedFieldError(
                f"{place}function", "in this API, its fields go beside type"
            )
        return super().check_fields(ignored, place)


class FlatTool(NamedTuple):
    namespace: str | None
    tool: Tool

    @property
    def is_custom(self) -> bool:
        return self.tool.type == "custom"

    def as_function(self) -> chat_tools.Tool:
        tool, parameters = self.tool, self.tool.parameters
        if self.is_custom:
            grammar = tool.format.get("definition")
            described = f"Text in this {tool.format.get('syntax')} grammar:\n{grammar}"
            text = {"type": "string", "description": described if grammar else "Free-form text"}
            parameters = {
                "type": "object",
                "properties": {CUSTOM_KEY: text},
                "required": [CUSTOM_KEY],
            }
        name = flat_name(self.namespace, tool.name or "")
        return chat_tools.function_tool(name, tool.description, parameters, tool.strict)


def flat_name(namespace: object, name: object) -> str:
    return f"{namespace}.{name}" if namespace else str(name)


def flatten(tools: Sequence[Tool]) -> dict[str, FlatTool]:
    """By the names that the model knows them by."""
    flat = [
        FlatTool(tool.name if tool.type == "namespace" else None, each)
        for tool in tools
        for each in (tool.tools if tool.type == "namespace" else [tool])
        if each.type in ("function", "custom")
    ]
    by_name = {flat_name(each.namespace, each.tool.name): each for each in flat}
    if len(by_name) < len(flat):
        raise InputError("two of the tools have the same name")
    return by_name


def chat_tool_choice(choice: Any) -> Any:
    """The same choice in the chat API's form."""
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") == "allowed_tools" and isinstance(choice.get("tools"), list):
        named = (each for each in choice["tools"] if isinstance(each, dict) and "name" in each)
        return choice | {"tools": list(map(chat_tool_choice, named))}
    if choice.get("type") not in ("function", "custom"):
        raise UnsupportedFieldError(f"tool_choice of type {choice.get('type')!r:.80}")
    name = flat_name(choice.get("namespace"), choice.get("name", ""))
    return {"type": "function", "function": {"name": name}}
