"""What is remembered between steps about how one request's drafts have fared."""

from collections import defaultdict
from dataclasses import dataclass, field

# Until a request has shown otherwise, a drafting model's best token has chances like these.
_TYPICAL_CHANCES = [0.15, 0.9, 0.35, 0.65, 0.25, 0.97, 0.5, 0.8]
_REMEMBERED = 16
_KEPT = 1 - 1 / _REMEMBERED
# A request on which a drafting model has stopped paying tries it again after this many steps.
# The wait doubles with each try that fails.
_IDLE_STEPS, _MOST_IDLE_STEPS = 8, 64


class ProposerRecord:
    """A drafting model's recent results, which say whether another pass is likely to pay."""

    __slots__ = ("_chances", "_expected", "_hits", "_idle_steps", "_wait", "outlook")

    def __init__(self) -> None:
        self.outlook = _TYPICAL_CHANCES
        """A sample of the chances of acceptance that its next best token may have."""
        self._chances = _TYPICAL_CHANCES
        self._hits = self._expected = 0.0
        self._idle_steps, self._wait = 0, _IDLE_STEPS

    def note_draft(self, chance: float, was_right: bool) -> None:
        if was_right:
            self._wait = _IDLE_STEPS
        elif self._idle_steps >= self._wait:
            self._wait = min(2 * self._wait, _MOST_IDLE_STEPS)
        self._idle_steps = 0
        self._chances = [*self._chances[1 - _REMEMBERED :], chance]
        self._hits = _KEPT * self._hits + was_right
        self._expected = _KEPT * self._expected + chance
        # Outside its vocabulary a head is sure and wrong, and its chances are slow to admit it.
        trust = min(1.0, (self._hits + 1) / (self._expected + 1))
        self.outlook = [trust * each for each in self._chances]

    def note_idle(self) -> None:
        self._idle_steps += 1
        if self._idle_steps == self._wait:
            self.outlook = _TYPICAL_CHANCES


@dataclass(slots=True)
class Bias:
    """How much more often this request accepts one kind of draft than requests in general do."""

    log_odds: float = 0.0
    evidence: float = 0.0  # how much the estimate rests on


@dataclass(slots=True)
class DraftHistory:
    # By Node.sources
    biases: defaultdict[int, Bias] = field(default_factory=lambda: defaultdict(Bias))
    # By proposer
    records: defaultdict[int, ProposerRecord] = field(
        default_factory=lambda: defaultdict(ProposerRecord)
    )
