"""What the step runner asks of a source of drafts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fastdeploy_mtp.backend import SampleSpec
from fastdeploy_mtp.speculative.budget import DraftBudget


@dataclass
class Draft:
    """A request's chance to speculate in this step. The proposer fills `token_ids`."""

    last_row: int  # the row of the previous target pass that gave the request's last token
    position: int  # that row's position
    table: int
    block_ids: Sequence[int]
    max_tokens: int
    sample_spec: Callable[[Sequence[int]], SampleSpec]  # how the target samples after these drafts
    token_ids: list[int] = field(default_factory=list)
    survival: float = 1.0  # the estimated chance that every token so far is accepted


class Proposer(Protocol):
    def propose(self, drafts: Sequence[Draft], budget: DraftBudget) -> None:
        """Called once after each target pass, before the next one overwrites its buffers."""
