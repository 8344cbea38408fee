"""The engine process: takes requests from a front end and steps a worker."""

import signal
import sys
from collections import deque

import zmq

from fastdeploy_mtp.engine.scheduler import Scheduler
from fastdeploy_mtp.ipc.messages import (
    Abort,
    Delta,
    Inspect,
    Progress,
    Ready,
    Start,
    StepPlan,
    StepResult,
    Submit,
)
from fastdeploy_mtp.ipc.process import Channel, Child, abandon, run_child


def obey(command: Submit | Abort | Inspect, scheduler: Scheduler, front_end: Channel) -> None:
    if isinstance(command, Submit):
        for admission in command.admissions:
            scheduler.add(admission.request, admission.output_token_ids)
    elif isinstance(command, Abort):
        for request_id in command.request_ids:
            scheduler.abort(request_id)
    else:
        if command.reset_caches:
            scheduler.reset_caches()
        front_end.send(scheduler.stats())


def step_forever(scheduler: Scheduler, front_end: Channel, worker: Child, stages: int) -> None:
    """The worker answers a plan once it has begun one for each stage, however empty they are."""
    idle = zmq.Poller()
    idle.register(front_end.receiver, zmq.POLLIN)
    idle.register(worker.exit_fd, zmq.POLLIN)
    deltas: list[Delta] = []
    plans: deque[StepPlan] = deque()
    while True:
        while front_end.has_message():
            obey(front_end.receive(), scheduler, front_end)
        plan = scheduler.schedule() if scheduler.has_work else None
        if plan:
            worker.channel.send(plan)
            plans.append(plan)
        # After the plan, so that the worker does not wait for the front end's share of the cores.
        front_end.send(Progress(deltas, scheduler.stats(), sorted(scheduler.under_way)))
        deltas = scheduler.commit(plans.popleft(), worker.receive()) if len(plans) == stages else []
        if not plan and worker.exit_fd in dict(idle.poll()):
            worker.receive()  # Raises, with the cause.


def watch_leader(worker: Child, front_end: Channel, seconds: float) -> None:
    """A split model's first worker watches the others, but none of them could report on it."""
    from fastdeploy_mtp.ipc.links import Alarm, Links
    from fastdeploy_mtp.ipc.stage_messages import ENGINE, LEADER, Address

    alarm = Alarm(lambda error: abandon(front_end, error))
    links = Links(ENGINE, None, front_end.folder, seconds, alarm)
    links.connect(Address(LEADER, worker.channel.peer_endpoint, b""))


def serve(front_end: Channel) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    worker = Child(
        "worker", "fastdeploy_mtp.worker", Ready | StepResult, parent_folder=front_end.folder
    )
    try:
        start: Start = front_end.receive()
        worker.channel.send(start)
        ready: Ready = worker.receive()
        if start.config.num_workers > 1:
            watch_leader(worker, front_end, start.config.link_timeout)
        front_end.send(ready)
        scheduler = Scheduler(start.config, ready.num_blocks, ready.max_drafts)
        step_forever(scheduler, front_end, worker, start.config.pipeline_parallel_size)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        worker.process.kill()  # It has nothing to save, and Paddle reports SIGTERM as a crash.
        worker.close()


if __name__ == "__main__":
    run_child(Start | Submit | Abort | Inspect, serve)
