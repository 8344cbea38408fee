"""What passes between the workers of a split model. The first of them is the leader."""

from typing import NamedTuple

import msgspec
import numpy as np

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.messages import Clipping, Message

Move = tuple[int, int]  # from a slot, to a slot


class Place(NamedTuple):
    stage: int = 0
    rank: int = 0

    def __str__(self) -> str:
        if self == ENGINE:
            return "the engine"
        return f"rank {self.rank} of " * bool(self.rank) + f"stage {self.stage}"


LEADER, ENGINE = Place(), Place(-1)


class Address(Message):
    place: Place
    endpoint: str
    public_key: bytes


# Starting: the leader asks, and each follower answers.


class Join(Message):
    config: EngineConfig
    place: Place
    host: str | None  # None if all workers are on one machine
    device: int
    workers_on_host: int
    sender_key: bytes  # of the one worker that may send to this one


class Joined(Message):
    address: Address
    free_port: int


class Connect(Message):
    next_stage: Address | None
    peers: list[Address]  # the stage's other ranks, for its first
    first_host: str | None  # where the stage's ranks meet
    first_port: int


class Identity(Message):
    """What each machine finds for itself, though all must find the same."""

    backend: str
    release: str
    weights: str
    model_config: str
    mtp_head: str
    kv_scales: str
    probe: str


class Prepared(Message):
    identity: Identity | None  # None if all workers are on one machine


class Load(Message):
    pass


class Loaded(Message):
    weight_bytes: int


class MeasureRoom(Message):
    """Comes once all weights are loaded, since workers may share a machine's memory."""


class Room(Message):
    available_bytes: int
    block_bytes: int


class Allocate(Message):
    num_blocks: int


class Allocated(Message):
    pass


class Tally(Message):
    """Sent unasked."""

    clipping: Clipping


Order = Join | Connect | Load | MeasureRoom | Allocate
Report = Joined | Prepared | Loaded | Room | Allocated | Tally


# Serving: from worker to worker.


class Layout(Message):
    """The fields of Rows that a layer reads."""

    block_ids: list[list[int]]
    positions: np.ndarray
    slots: np.ndarray
    parents: np.ndarray
    table_of_row: np.ndarray
    key_ranges: np.ndarray  # [rows, 2]


class Odds(Message):
    """What a stage needs to prune."""

    priors: np.ndarray  # each row's chance of being accepted if its parent is
    least_chance: float
    origins: np.ndarray  # each row's number when the pass began


class Pass(Message):
    """One micro-batch on its way round the ring."""

    layout: Layout
    states: np.ndarray  # the residual, unrounded: float32 [rows, hidden]
    moves: list[Move]  # They finish earlier passes, so they come first.
    odds: Odds | None = None
    taps: dict[int, np.ndarray] = msgspec.field(default_factory=dict)
    # So far
    busy_seconds: float = 0.0
    sent_bytes: int = 0


class HeadPass(Message):
    layout: Layout
    num_rows: int
    num_drafting: int
    residual: np.ndarray
    joined: np.ndarray


class Ping(Message):
    """Goes round the ring, to time the links."""

    filler: bytes


class WarmedUp(Message):
    """Reaches every worker. What was written before it is not counted."""


RingMessage = Pass | HeadPass | Ping | WarmedUp
