"""The engine process: takes requests from a front end, and sends back each step's tokens."""

import signal
import sys

import zmq

from fastdeploy_mtp.engine.core import EngineCore
from fastdeploy_mtp.engine.executor import MultiprocExecutor
from fastdeploy_mtp.engine.pacing import StepPacer
from fastdeploy_mtp.ipc.messages import Abort, Delta, Inspect, Pause, Progress, Start, Submit
from fastdeploy_mtp.ipc.process import Channel, abandon, run_child

_HEARTBEAT_MS = 200


def obey(command: Submit | Abort | Pause | Inspect, core: EngineCore, front_end: Channel) -> None:
    if isinstance(command, Submit):
        for admission in command.admissions:
            core.add(admission.request.with_pixels(command.pixels), admission.output_token_ids)
    elif isinstance(command, Abort):
        for request_id in command.request_ids:
            core.abort(request_id)
    elif isinstance(command, Pause):
        for request_id in command.request_ids:
            core.scheduler.pause(request_id, command.is_paused)
    else:
        if command.reset_caches:
            core.scheduler.reset_caches()
        front_end.send(core.scheduler.stats())


def step_forever(core: EngineCore, executor: MultiprocExecutor, front_end: Channel) -> None:
    idle = zmq.Poller()
    idle.register(front_end.receiver, zmq.POLLIN)
    idle.register(executor.exit_fd, zmq.POLLIN)
    deltas: list[Delta] = []

    def report() -> None:
        front_end.send(Progress(deltas, core.scheduler.stats(), core.scheduler.stepping))
        deltas.clear()

    while True:
        while front_end.has_message():
            obey(front_end.receive(), core, front_end)
        if core.has_work:
            # The last step's tokens go out once the worker is busy, so that it waits for no one.
            deltas = core.step(while_waiting=report)
        else:
            report()
            # While requests are open, the front end takes silence for a hang.
            if executor.exit_fd in dict(
                idle.poll(_HEARTBEAT_MS if core.scheduler.has_paused else None)
            ):
                executor.result()


def serve(front_end: Channel) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    start = front_end.receive()
    config, pacer = start.config, StepPacer(start.expects_arrivals)
    executor = MultiprocExecutor(config, front_end.folder)
    try:
        executor.start(on_loss=lambda error: abandon(front_end, error))
        front_end.send(executor.ready)
        step_forever(EngineCore(config, executor, pacer), executor, front_end)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        executor.close()


if __name__ == "__main__":
    run_child(Start | Submit | Abort | Pause | Inspect, serve)
