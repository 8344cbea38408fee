"""Stops drafting for a while when it has been losing time, whatever the budget expected of it.

The budget leaves out the time that its own bookkeeping takes, and tries doubtful drafts to learn.
Both are small beside a large model's pass, and several percent of a small one's.
"""

# All are in steps of plain decoding.
_ALLOWED_LOSS = 0.005  # a step
_FIRST_CREDIT, _MOST_CREDIT, _MOST_DEBT = 2.0, 4.0, 0.25


class Credit:
    def __init__(self) -> None:
        self._steps = _FIRST_CREDIT

    @property
    def is_spent(self) -> bool:
        return self._steps < 0

    def add(self, gain: float) -> None:
        """Takes each step's tokens less its time, both over what a plain step would have had."""
        self._steps = min(max(self._steps + gain + _ALLOWED_LOSS, -_MOST_DEBT), _MOST_CREDIT)

    def renew(self, num_requests: int) -> None:
        """When a request ends. The fewer are left, the likelier it is that drafts pay again."""
        self._steps = max(self._steps, _FIRST_CREDIT / (1 + num_requests) ** 2)
