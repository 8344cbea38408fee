"""Tensor parallelism for the MTP head, whose passes only the driver decides on."""

from fastdeploy_mtp.backend import Backend, Buffer, Rows
from fastdeploy_mtp.distributed.connections import Connections
from fastdeploy_mtp.distributed.layout import read_layout, write_layout
from fastdeploy_mtp.distributed.tensor_parallel import RankGroup
from fastdeploy_mtp.ipc.stage_messages import HeadPass
from fastdeploy_mtp.models.assistant import AssistantLayers
from fastdeploy_mtp.models.mtp_head import HeadLayer
from fastdeploy_mtp.models.rows import Limits, make_rows
from fastdeploy_mtp.worker.target import Target


def share_head_passes(
    layer: HeadLayer | AssistantLayers,
    ranks: RankGroup,
    connections: Connections,
    target: Target,
    limits: Limits,
) -> None:
    """Has the driver send its other ranks the input of the head's layer, each time it runs."""

    def send_input(rows: Rows, num_drafting: Buffer) -> None:
        count, drafting = int(rows.count.read(1)[0]), int(num_drafting.read(1)[0])
        rows.count.write([count])  # A graph is chosen by it, and the others must choose the same.
        # Ancestors from earlier passes are listed after the rows.
        listed = max(count, limits.sampled_tokens if drafting else 0)
        joined = (
            layer.joined.read(count)
            if isinstance(layer, HeadLayer) and layer.reads_joined
            else None
        )
        residual = layer.residual.read(count if joined is None else drafting)
        layout = read_layout(rows, listed, target.runs)
        connections.tell_peers(HeadPass(layout, count, drafting, residual, joined))

    layer.before_forward = lambda *buffers: ranks.on_host(lambda: send_input(*buffers))


class HeadPeer:
    """Another rank's part in the driver's head passes."""

    def __init__(self, backend: Backend, layer: HeadLayer | AssistantLayers) -> None:
        self._layer = layer
        self._rows = rows = make_rows(backend, layer.limits)
        self._num_drafting = backend.buffer((1,), "int32")
        self._run = backend.record(lambda: layer.forward(rows, self._num_drafting))

    def compute(self, message: HeadPass) -> None:
        write_layout(self._rows, message.num_rows, message.layout)
        self._num_drafting.write([message.num_drafting])
        if len(message.residual):
            self._layer.residual.write(message.residual)
        if message.joined is not None and len(message.joined):
            assert isinstance(self._layer, HeadLayer)
            self._layer.joined.write(message.joined)
        self._run()
