"""The worker process: holds the model and answers each plan with a result."""

import gc
import warnings

from fastdeploy_mtp.host import return_freed_memory
from fastdeploy_mtp.ipc.messages import Start, StepPlan
from fastdeploy_mtp.ipc.process import Channel, run_child
from fastdeploy_mtp.worker.loading import load_runner


def serve(engine: Channel) -> None:
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle says this on import.
    runner, ready = load_runner(engine.receive().config)
    return_freed_memory()
    gc.freeze()  # Collections then skip everything that start-up made.
    engine.send(ready)
    while True:
        engine.send(runner.step(engine.receive()))


if __name__ == "__main__":
    run_child(Start | StepPlan, serve)
