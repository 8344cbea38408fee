"""What passes between the workers of a split model. The first of them is the driver."""

import msgspec
import numpy as np

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.messages import Clipping, KVCapacity, Message, Moves, Pools, WorkerId


class Address(Message):
    worker: WorkerId
    endpoint: str
    public_key: bytes


# Starting: the driver asks, and each other worker answers.


class Join(Message):
    config: EngineConfig
    worker: WorkerId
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


class MeasureCapacity(Message):
    """Comes once all weights are loaded, since workers may share a machine's memory."""


class Allocate(Message):
    pools: Pools


class Allocated(Message):
    pass


class ClippingReport(Message):
    """Sent unasked, now and then."""

    clipping: Clipping


Order = Join | Connect | Load | MeasureCapacity | Allocate
Report = Joined | Prepared | Loaded | KVCapacity | Allocated | ClippingReport


# Serving: from worker to worker.


class WindowLayout(Message):
    block_ids: list[list[int]]
    slots: np.ndarray
    key_ranges: np.ndarray


class StateLayout(Message):
    sources: np.ndarray
    states: np.ndarray
    draft_slots: np.ndarray


class Layout(Message):
    """The fields of Rows that a layer reads."""

    block_ids: list[list[int]]
    positions: np.ndarray
    slots: np.ndarray
    parents: np.ndarray
    table_of_row: np.ndarray
    key_ranges: np.ndarray  # [rows, 2]
    windowed: WindowLayout | None = None
    recurrent: StateLayout | None = None
    rotations: np.ndarray | None = None


class Pruning(Message):
    """What a stage needs to prune."""

    priors: np.ndarray  # each row's chance of being accepted if its parent is
    threshold: float
    origins: np.ndarray  # each row's number when the pass began


class Pass(Message):
    """One batch on its way through the stages."""

    layout: Layout
    states: np.ndarray  # the residual, unrounded: float32 [rows, hidden]
    moves: Moves  # They finish earlier passes.
    per_layer_inputs: np.ndarray | None = None
    pruning: Pruning | None = None
    aux_hidden_states: dict[int, np.ndarray] = msgspec.field(default_factory=dict)
    # So far
    busy_seconds: float = 0.0
    sent_bytes: int = 0


class HeadPass(Message):
    layout: Layout
    num_rows: int
    num_drafting: int
    residual: np.ndarray
    joined: np.ndarray | None


class Ping(Message):
    """Goes through every stage, to time the links."""

    filler: bytes


class WarmedUp(Message):
    """Reaches every worker. What was written before it is not counted."""


LinkMessage = Pass | Moves | HeadPass | Ping | WarmedUp
