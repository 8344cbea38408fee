"""How the head has lately done on one request, which says whether another pass is likely to pay."""

# Until a request has shown otherwise, the head's first draft has chances like these.
_TYPICAL_CHANCES = [0.15, 0.9, 0.35, 0.65, 0.25, 0.97, 0.5, 0.8]
_REMEMBERED = 16
_KEPT = 1 - 1 / _REMEMBERED
# A request on which the head has stopped paying tries it again after this many steps.
_STEPS_OF_REST = 8


class HeadRecord:
    __slots__ = ("_chances", "_expected", "_hits", "_idle_steps", "outlook")

    def __init__(self) -> None:
        self.outlook = _TYPICAL_CHANCES
        """Equally likely chances for the best token of the next pass."""
        self._chances = _TYPICAL_CHANCES
        self._hits = self._expected = 0.0
        self._idle_steps = 0

    def note_draft(self, chance: float, was_right: bool) -> None:
        self._idle_steps = 0
        self._chances = [*self._chances[1 - _REMEMBERED :], chance]
        self._hits = _KEPT * self._hits + was_right
        self._expected = _KEPT * self._expected + chance
        # Outside its vocabulary a head is sure and wrong, and its chances are slow to admit it.
        trust = min(1.0, (self._hits + 1) / (self._expected + 1))
        self.outlook = [trust * each for each in self._chances]

    def note_rest(self) -> None:
        self._idle_steps += 1
        if self._idle_steps == _STEPS_OF_REST:
            self.outlook = _TYPICAL_CHANCES
