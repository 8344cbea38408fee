"""Text without quotes: the regular expression for a string's schema, and the value of such text."""

import ast
import contextlib
import json
import re

from fastdeploy_mtp.chat.schemas import Schema
from fastdeploy_mtp.chat.syntax.lark import ANY_TEXT, one_of, quote
from fastdeploy_mtp.chat.syntax.reader import Malformed, parse_json

_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_LITERAL_ERRORS = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError)
STRING_KEYWORDS = ("type", "enum", "const", "pattern", "format", "minLength", "maxLength")
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31"
_DATE = f"[0-9]{{4}}-({_DAY})"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_CLOCK = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_CALENDAR = r"([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|{_CLOCK}|{_CALENDAR}({_CLOCK})?)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]])*\]|.", re.DOTALL)


def string_expression(schema: Schema) -> str:
    place = "on a string argument, with this model"
    schema.refuse_other_keywords(STRING_KEYWORDS, place)
    body, conditions = schema.body, [ANY_TEXT]
    if (values := schema.values) is not None:
        conditions.append(one_of(quote(each) for each in values if isinstance(each, str)))
    if "minLength" in body or "maxLength" in body:
        conditions.append(
            _regex(f"(?s:.{{{body.get('minLength', 0)},{body.get('maxLength', '')}}})")
        )
    if "pattern" in body:
        conditions.append(_regex(_as_whole_match(str(body["pattern"]))))
    if known := _FORMATS.get(str(body.get("format"))):
        conditions.append(_regex(known))
    elif "format" in body:
        schema.cannot_enforce(f"format {body['format']!r:.80} {place}")
    return f"({' & '.join(conditions)})"


def as_json(text: str, types: set[str]) -> str:
    """Text that is no value of the other types allowed is a string."""
    # Templates write `True` and `['a']` as Python does, and the models have learnt that.
    for parse in (parse_json, ast.literal_eval):
        with contextlib.suppress(Malformed, *_LITERAL_ERRORS):
            value = parse(text.strip())
            if (found := _JSON_TYPES.get(type(value), set())) & (types or found):
                return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def _as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _REGEX_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return "|".join(
        "(?s:.*)" * ("^" not in branch)
        + "".join(piece for piece in branch if piece not in ("^", "$"))
        + "(?s:.*)" * ("$" not in branch)
        for branch in branches
    )
