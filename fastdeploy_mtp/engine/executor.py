"""How the engine reaches the worker that runs its plans."""

from collections.abc import Callable
from typing import Protocol

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.messages import DRIVER, ENGINE, Ready, Start, StepPlan, StepResult
from fastdeploy_mtp.ipc.process import Child


class Executor(Protocol):
    ready: Ready

    def submit(self, plan: StepPlan) -> None: ...

    def result(self) -> StepResult:
        """Waits for the oldest plan's result, which may come only after later plans."""


class MultiprocExecutor:
    """The worker is a child process. With a split model it is the driver, and starts the others."""

    ready: Ready

    def __init__(self, config: EngineConfig, parent_folder: str) -> None:
        self._config, self._folder = config, parent_folder
        module = "distributed.driver" if config.num_workers > 1 else "worker"
        self._child = Child(
            "worker", f"fastdeploy_mtp.{module}", Ready | StepResult, parent_folder=parent_folder
        )
        self.exit_fd = self._child.exit_fd
        """Becomes readable if the worker dies. result() then raises, with the cause."""

    def start(self, on_loss: Callable[[Exception], object]) -> None:
        """Waits until the model is loaded. `on_loss` is called if a driver later falls silent."""
        self._child.channel.send(Start(self._config))
        self.ready = self._child.receive()
        if self._config.num_workers > 1:
            self._watch_driver(on_loss)

    def submit(self, plan: StepPlan) -> None:
        self._child.channel.send(plan)

    def result(self) -> StepResult:
        return self._child.receive()

    def close(self) -> None:
        self._child.process.kill()  # It has nothing to save, and Paddle reports SIGTERM as a crash.
        self._child.close()

    def _watch_driver(self, on_loss: Callable[[Exception], object]) -> None:
        """The driver watches the other workers, but none of them could report on it."""
        # These import NumPy, which an engine otherwise starts without.
        from fastdeploy_mtp.ipc.links import Alarm, Links
        from fastdeploy_mtp.ipc.stage_messages import Address

        links = Links(ENGINE, None, self._folder, self._config.link_timeout, Alarm(on_loss))
        links.connect(Address(DRIVER, self._child.channel.peer_endpoint, b""))
