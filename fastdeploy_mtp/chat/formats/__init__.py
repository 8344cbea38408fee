"""The tool-call and reasoning formats. A module declares TOOL_FORMATS, REASONING_FORMAT or both."""

import importlib
from collections.abc import Iterable, Sequence
from typing import Any

from fastdeploy_mtp.chat.formats import hermes, smollm2
from fastdeploy_mtp.chat.syntax.reasoning_format import ReasoningFormat
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat
from fastdeploy_mtp.chat.template_traits import SAMPLE_CALL, Traits
from fastdeploy_mtp.config import REASONING_PARSERS, TOOL_CALL_PARSERS
from fastdeploy_mtp.text.tokenizer import Tokenizer


def _declared(name: str, modules: Iterable[str]) -> list[Any]:
    paths = (f"{__name__}.{module}" for module in dict.fromkeys(modules))
    return [getattr(importlib.import_module(path), name) for path in paths]


def tool_formats(parser: str = "auto") -> list[ToolFormat]:
    modules = TOOL_CALL_PARSERS.values() if parser == "auto" else [TOOL_CALL_PARSERS[parser]]
    return [each for formats in _declared("TOOL_FORMATS", modules) for each in formats]


def choose_tool_format(parser: str, source: str, traits: Traits) -> ToolFormat | None:
    """The format in which the template writes a past call. None if it is not one of ours."""
    candidates = tool_formats(parser)
    if written := _written_by_template(candidates, traits):
        return written
    if parser != "auto":
        return candidates[0]
    # SmolLM3's template asks for Hermes' calls, but does not write them.
    asks_for_hermes = hermes.HERMES.opening in source and '"name"' in source.replace("\\", "")
    if traits.shows_tools:
        return hermes.HERMES if asks_for_hermes else None
    return smollm2.SMOLLM2


def choose_reasoning_format(
    parser: str | None, source: str, tokenizer: Tokenizer
) -> ReasoningFormat | None:
    if parser is not None and parser in REASONING_PARSERS:
        return _declared("REASONING_FORMAT", [REASONING_PARSERS[parser]])[0]
    candidates: list[ReasoningFormat] = _declared("REASONING_FORMAT", REASONING_PARSERS.values())
    fitting = (
        each
        for each in sorted(candidates, key=lambda e: (e.closing not in source, -len(e.tags)))
        if (each.closing in source or tokenizer.added_id(each.closing) is not None)
        and all(tag in source for tag in each.answer_tags or ())
        # Other families end their turns with the tag that ends a channel's message.
        and (not each.channels or each.opening in source)
    )
    return next(fitting, None)


def _written_by_template(candidates: Sequence[ToolFormat], traits: Traits) -> ToolFormat | None:
    """Some formats differ only in white space, so an exact match comes first."""
    for simplify in (str, lambda text: "".join(text.split())):
        turn = simplify(traits.sample_call_turn)
        for each in candidates:
            # DeepSeek-V3's first template forgets to close a single call.
            at = turn.find(simplify(each.write([SAMPLE_CALL]).removesuffix(each.closing)))
            if at == 0 or (at > 0 and each.unopened != "at_start"):
                return each
    return None
