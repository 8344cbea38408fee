"""What the drafter asks of a source of drafts."""

from collections.abc import Sequence
from typing import Protocol

from fastdeploy_mtp.speculative.acceptance import AcceptanceModel
from fastdeploy_mtp.speculative.budget import Budget
from fastdeploy_mtp.speculative.tree import Subject, Tree


class Proposer(Protocol):
    def propose(self, trees: Sequence[Tree], budget: Budget, model: AcceptanceModel) -> None:
        """Adds nodes to the trees, and has the model rate them.

        It is called once after each target pass, before the next one overwrites its buffers.
        """

    def release(self, subject: Subject) -> None:
        """The request has ended or been preempted."""

    def reset_caches(self) -> None:
        """Forgets the requests that have ended."""
