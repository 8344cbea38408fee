"""The main loop of the process that the engine talks to."""

import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.host import return_freed_memory
from fastdeploy_mtp.ipc.messages import Ready, Start, StepPlan, StepResult
from fastdeploy_mtp.ipc.process import Channel, run_child


class StepWorker(Protocol):
    ready: Ready

    def submit(self, plan: StepPlan) -> Iterator[StepResult]:
        """Yields the results that become due, oldest first. This plan's may come later."""


def serve_engine(start: Callable[[EngineConfig, Channel], StepWorker]) -> None:
    def serve(engine: Channel) -> None:
        warnings.filterwarnings("ignore", "No ccache found")  # Paddle says this on import.
        worker = start(engine.receive().config, engine)
        return_freed_memory()
        gc.freeze()  # Collections then skip everything that start-up made.
        engine.send(worker.ready)
        while True:
            for result in worker.submit(engine.receive()):
                engine.send(result)

    run_child(Start | StepPlan, serve)
