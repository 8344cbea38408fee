"""Follows a request's grammar, and says which tokens may come next, after any drafts."""

import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from fastdeploy_mtp.formats.tokenizer import read_tokenizer
from fastdeploy_mtp.ipc.messages import Grammar
from fastdeploy_mtp.sampling.grammar_tokenizer import grammar_tokenizer

PATIENCE_SECONDS = 0.01
_QUICK_SECONDS = 0.003  # A grammar whose masks take longer gets no drafts.
_MOST_SECONDS = 30
# An object's optional properties take about four parser items each.
_LIMITS = LLParserLimits(max_items_in_row=10_000, step_max_items=500_000, verbose_errors=False)
_Result = TypeVar("_Result")


class Mask(NamedTuple):
    allowed: bytes
    must_stop: bool


class Matchers:
    """Compiles grammars for one model, on threads of its own."""

    def __init__(self, folder: Path, vocab_size: int, max_grammars: int) -> None:
        self.threads = futures.ThreadPoolExecutor(max_grammars, "grammar")
        self._folder, self._vocab_size = folder, vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar) -> LLMatcher:
        with self._lock:
            self._tokenizer = self._tokenizer or grammar_tokenizer(
                read_tokenizer(self._folder), self._vocab_size, grammar.eos_token_ids
            )
        return LLMatcher(self._tokenizer, grammar.definition, log_level=0, limits=_LIMITS)


class GrammarState:
    """Any call to a matcher may take long, so each runs on a thread, and no step waits long for it.

    A step may sample for the request only if `pending` was done at its start.
    """

    _matcher: LLMatcher

    def __init__(self, matchers: Matchers, grammar: Grammar, outputs: Sequence[int]) -> None:
        self.is_quick = True
        self.is_late = False  # A step has gone on without it.
        self._threads = matchers.threads
        self._eos_token_ids = frozenset(grammar.eos_token_ids)
        self._masks: dict[tuple[int, ...], Mask | None] = {}
        self._problem = ""

        def begin() -> None:
            self._matcher = matchers.compile(grammar)
            self._advance(outputs)

        self._begin(begin)

    @property
    def error(self) -> str | None:
        if not self.pending.done():
            is_overdue = time.monotonic() > self._deadline
            return f"the grammar took over {_MOST_SECONDS} s for one token" if is_overdue else None
        reason = self.pending.exception() or self._problem
        return f"the grammar cannot be followed: {reason!s:.300}" if reason else None

    def commit(self, token_ids: Sequence[int]) -> None:
        earlier = self.pending

        def advance() -> None:
            earlier.result()
            self._advance(token_ids)

        self._begin(advance)

    def prepare(self, paths: Sequence[tuple[int, ...]]) -> bool:
        """Says whether the masks after all these drafts are now known."""
        if missing := [path for path in paths if path not in self._masks]:
            masks = self._ask(lambda: {path: self._after(path, self._mask) for path in missing})
            self._masks |= masks or {}
        return all(path in self._masks for path in paths)

    def mask_after(self, drafts: Sequence[int]) -> Mask | None:
        """None after drafts that break the grammar or end the output, or if it is not known."""
        self.prepare([path := tuple(drafts)])
        return self._masks.get(path)

    def allows(self, drafts: Sequence[int], token: int) -> bool:
        mask = self.mask_after(drafts)
        return mask is None or bool(mask.allowed[token // 8] >> token % 8 & 1)

    def count_allowed(self, drafts: Sequence[int]) -> int:
        return self._ask(lambda: self._matcher.validate_tokens(list(drafts))) or 0

    def forced_after(self, paths: Sequence[Sequence[int]]) -> list[list[int]]:
        """The tokens that must follow each path of drafts, or [] if finding out takes too long."""
        forced = self._matcher.compute_ff_tokens
        return self._ask(lambda: [self._after(path, forced) or [] for path in paths]) or []

    def _begin(self, work: Callable[[], Any]) -> None:
        def run() -> Any:
            self._deadline = time.monotonic() + _MOST_SECONDS
            result = work()
            self._problem = self._matcher.get_error()
            return result

        self._deadline = math.inf
        self.pending: futures.Future[Any] = self._threads.submit(run)

    def _ask(self, question: Callable[[], _Result]) -> _Result | None:
        if not self.pending.done():
            return None
        self._begin(question)
        done, _ = futures.wait([self.pending], PATIENCE_SECONDS)
        return self.pending.result() if done and not self.error else None

    def _advance(self, token_ids: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(token_ids))
        self._masks = {(): self._mask()}

    def _mask(self) -> Mask:
        started = time.thread_time()
        allowed = self._matcher.compute_bitmask()
        self.is_quick = time.thread_time() - started < _QUICK_SECONDS
        return Mask(allowed, self._matcher.is_stopped())

    def _after(self, drafts: Sequence[int], ask: Callable[[], _Result]) -> _Result | None:
        if not self._eos_token_ids.isdisjoint(drafts):
            return None
        consumed = self._matcher.try_consume_tokens(list(drafts))
        answer = ask() if consumed == len(drafts) else None
        self._matcher.rollback(consumed)
        return answer


def wait_for_grammars(grammars: Collection[GrammarState], has_other_work: bool) -> None:
    """Waits a little for their next masks, and sets `is_late` on those that are not ready.

    One that was late before is waited for only if the step would otherwise have nothing to do.
    """
    is_idle = not has_other_work and all(each.is_late for each in grammars)
    futures.wait(
        [each.pending for each in grammars if is_idle or not each.is_late], PATIENCE_SECONDS
    )
    for each in grammars:
        each.is_late = not each.pending.done()
