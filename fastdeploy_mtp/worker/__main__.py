"""The worker process: holds the model and answers each plan with a result."""

import gc
import warnings
from collections import deque

from fastdeploy_mtp.host import return_freed_memory
from fastdeploy_mtp.ipc.links import Alarm
from fastdeploy_mtp.ipc.messages import Start, StepPlan
from fastdeploy_mtp.ipc.process import Channel, abandon, run_child
from fastdeploy_mtp.worker.loading import load_runner
from fastdeploy_mtp.worker.runner import Step
from fastdeploy_mtp.worker.split.team import Team


def serve(engine: Channel) -> None:
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle says this on import.
    config, team = engine.receive().config, None
    if config.num_workers > 1:
        team = Team(config, engine.folder, Alarm(lambda error: abandon(engine, error)))
    runner, ready = load_runner(config, team=team)
    return_freed_memory()
    gc.freeze()  # Collections then skip everything that start-up made.
    engine.send(ready)
    steps: deque[Step] = deque()
    while True:
        steps.append(runner.begin(engine.receive()))
        if len(steps) == config.pipeline_parallel_size:
            engine.send(runner.finish(steps.popleft()))


if __name__ == "__main__":
    run_child(Start | StepPlan, serve)
