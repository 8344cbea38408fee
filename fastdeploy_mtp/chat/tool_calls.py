"""Finds tool calls in an answer. The result is the same however the text is cut."""

import json
import re
import secrets
from dataclasses import dataclass, field

from fastdeploy_mtp.chat.tools import CLOSE_CALL, OPEN_CALL, ToolUse
from fastdeploy_mtp.text.detokenizer import split_off_start_of

_ESCAPE = re.compile(r"\\.", re.DOTALL)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


class ToolCallParser:
    """A call is given whole, once it has closed. What is not a valid call stays text."""

    def __init__(self, tools: ToolUse) -> None:
        self.num_calls = 0
        self._names = [function.name for function in tools.functions]
        self._is_parallel = tools.is_parallel
        self._held = ""
        self._searched = 0  # in an open call: no closing tag starts before this
        self._follows_call = False

    @property
    def is_done(self) -> bool:
        return self.num_calls > 0 and not self._is_parallel

    def push(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        self._held += text
        content, calls = "", []
        while not self.is_done:
            if self._follows_call:
                self._held = self._held.lstrip()
                self._follows_call = not self._held
            before, opening, rest = self._held.partition(OPEN_CALL)
            if not opening:
                sure = before if is_last else split_off_start_of([OPEN_CALL], before)[0].rstrip()
                content, self._held = content + sure, before[len(sure) :]
                break
            end = self._find_end(rest)
            if end is None and not is_last:
                content += before.rstrip()
                self._held = self._held[len(before.rstrip()) :]
                break
            self._held = "" if end is None else rest[end + len(CLOSE_CALL) :]
            found = self._parse(rest[:end])
            if found is None:
                content += before + opening + rest[: len(rest) - len(self._held)]
                continue
            content += before.rstrip()
            calls += found if self._is_parallel else found[:1]
            self.num_calls += len(found)
            self._follows_call = True
        return content, calls

    def _find_end(self, body: str) -> int | None:
        """The first closing tag that is not inside a JSON string."""
        while (end := body.find(CLOSE_CALL, self._searched)) >= 0:
            if _ESCAPE.sub("", body[:end]).count('"') % 2 == 0:
                self._searched = 0
                return end
            self._searched = end + 1
        return None

    def _parse(self, body: str) -> list[ToolCall] | None:
        try:
            parsed = json.loads(body, strict=False)
            return list(map(self._call, parsed if isinstance(parsed, list) else [parsed]))
        except (ValueError, RecursionError):
            return None

    def _call(self, written: object) -> ToolCall:
        if not isinstance(written, dict) or written.get("name") not in self._names:
            raise ValueError("no such tool")
        arguments = written.get("arguments", written.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments, strict=False)
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        return ToolCall(written["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
