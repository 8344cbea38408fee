"""Decides how far to draft in one step."""

import math

# A verified row costs a few percent of a step even while weights are the bottleneck, and a head
# pass some more. Below these chances of acceptance they do not pay.
MIN_SURVIVAL_TO_VERIFY = 0.2
MIN_SURVIVAL_TO_EXTEND = 0.45


class DraftBudget:
    """Spends only the rows that a step computes almost for free, so load shrinks it to nothing."""

    def __init__(self, spare_rows: float, *, adaptive: bool = True) -> None:
        self._spare_rows = spare_rows if adaptive else math.inf
        self._adaptive = adaptive

    def choose_to_extend(self, survivals: list[float]) -> list[int]:
        """The indices, in order, of the drafts that deserve another head pass."""
        if not self._adaptive:
            return list(range(len(survivals)))
        likely = [i for i, survival in enumerate(survivals) if survival >= MIN_SURVIVAL_TO_EXTEND]
        likely.sort(key=lambda i: -survivals[i])
        return sorted(likely[: max(0, int(self._spare_rows))])

    def spend_row(self, survival: float) -> bool:
        """Takes a row to verify a drafted token, if it is likely enough to pay."""
        if self._adaptive and survival < MIN_SURVIVAL_TO_VERIFY:
            return False
        self._spare_rows -= 1
        return True
