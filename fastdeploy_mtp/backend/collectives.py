"""What a back end adds to support tensor parallelism."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from fastdeploy_mtp.backend.memory import Buffer


@dataclass(frozen=True)
class Rendezvous:
    """Where the workers that share a layer find each other."""

    rank: int
    size: int
    own_host: str
    first_host: str
    port: int  # It is free on the first rank's host.


@runtime_checkable
class Collectives(Protocol):
    def join_ranks(self, rendezvous: Rendezvous) -> None: ...

    def sum_over_ranks(self, rows: int, x: Buffer) -> None:
        """In place, and in order of rank, so that no row's bits depend on where it lies."""


@runtime_checkable
class RecordedCollectives(Protocol):
    """In place of Collectives, if the sum can be an op of a recorded pass."""

    def join_ranks(self, rendezvous: Rendezvous) -> None: ...

    def all_reduce(self, count: Buffer, x: Buffer) -> None:
        """As sum_over_ranks. Before each run, every rank writes the same counts."""
