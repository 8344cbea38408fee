"""Keeps account of the parts of a request that have no effect.

Users cannot edit what their client sends, so an unknown field must not stop them. But a typing
mistake must not pass for a setting either.
"""

import difflib
import logging
from collections.abc import Iterable

from fastdeploy_mtp.errors import UnsupportedFieldError

_MOST_NAMES = 256  # in a request, and in the log
_LONGEST_NAME = 80
_NEAR = 0.85  # top_a, a real field elsewhere, is 0.75 of the way to top_p.

logger = logging.getLogger("fastdeploy_mtp")
_logged: set[str] = set()


class IgnoredFields:
    def __init__(self, is_strict: bool = False) -> None:
        self.names: list[str] = []
        self._is_strict = is_strict

    def add(self, path: str) -> None:
        if (path := path[:_LONGEST_NAME]) in self.names:
            return
        if self._is_strict:
            raise UnsupportedFieldError(path, "--strict-requests refuses what has no effect")
        if len(self.names) == _MOST_NAMES:
            raise UnsupportedFieldError(path, f"over {_MOST_NAMES} fields are unknown")
        self.names.append(path)
        if path not in _logged and len(_logged) < _MOST_NAMES:
            _logged.add(path)
            logger.warning("A request's %a has no effect, and is ignored.", path)

    def add_unknown(self, place: str, name: str, known: Iterable[str]) -> None:
        """Refuses a name that is nearly one of those `known` in its place."""
        if (path := f"{place}{name}"[:_LONGEST_NAME]) not in self.names:
            refuse_near_miss(place, name, known)
            self.add(path)


def refuse_near_miss(place: str, name: str, known: Iterable[str]) -> None:
    written = _letters(name := name[:_LONGEST_NAME])
    spellings = {_letters(each): each for each in known}
    near = difflib.get_close_matches(written, spellings, 1, _NEAR)
    if near := near or [each for each in spellings if sorted(each) == sorted(written)]:
        raise UnsupportedFieldError(place + name, f"did you mean {spellings[near[0]]!r}?")


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
