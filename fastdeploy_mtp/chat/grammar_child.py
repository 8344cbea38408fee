"""Compiles grammars from standard input, in a process that may be lost.

llguidance can overflow its stack or run for minutes on a short grammar. One that passes here, on a
smaller stack than the worker's, is safe to send on.
"""

import json
import re
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

LARK_OR_GBNF = "lark_or_gbnf"
CPU_SECONDS = 3
_STACK_BYTES, _MEMORY_BYTES = 1 << 20, 1 << 30


def _check(definition: str) -> str:
    """Returns it with any GBNF turned into Lark."""
    from llguidance import LLMatcher, LLTokenizer
    from llguidance.gbnf_to_lark import any_to_lark

    parsed = json.loads(definition)
    for part in parsed["grammars"]:
        if LARK_OR_GBNF in part:
            part["lark_grammar"] = lark = any_to_lark(part.pop(LARK_OR_GBNF))
            if re.search(r"^\s*\w+\s*\[[^\]]*\b(stop|max_tokens)\s*=", lark, re.MULTILINE):
                raise ValueError("stop= and max_tokens= are not supported in a rule")
    definition = json.dumps(parsed, ensure_ascii=False)
    if error := LLMatcher.validate_grammar(definition):
        raise ValueError(error)
    # Some grammars compile at once, and then take minutes over a token.
    LLMatcher(LLTokenizer("byte"), definition, log_level=0).compute_bitmask()
    return definition


def main() -> None:
    """Answers a JSON list of definitions with a pair for each: whether it passed, and its text."""
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        checks = [thread.submit(_check, each) for each in json.load(sys.stdin)]
    outcomes = [(not each.exception(), str(each.exception() or each.result())) for each in checks]
    json.dump(outcomes, sys.stdout)


if __name__ == "__main__":
    main()
