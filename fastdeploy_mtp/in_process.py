"""An engine whose worker is in the caller's process, so that the caller can read its buffers.

Training, calibration, tests and benchmarks use it. Serving does not.
"""

from collections import deque
from collections.abc import Sequence

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.distributed.driver import DriverWorker
from fastdeploy_mtp.distributed.worker_group import WorkerGroup
from fastdeploy_mtp.engine.core import EngineCore
from fastdeploy_mtp.ipc.messages import StepPlan, StepResult
from fastdeploy_mtp.worker.worker import Worker


class UniProcExecutor:
    def __init__(self, config: EngineConfig, aux_layers: Sequence[int] = ()) -> None:
        assert not aux_layers or config.num_workers == 1
        self.worker = (
            _start_driver(config) if config.num_workers > 1 else Worker(config, aux_layers)
        )
        self.ready = self.worker.ready
        self._results: deque[StepResult] = deque()

    def submit(self, plan: StepPlan) -> None:
        self._results.extend(self.worker.submit(plan))

    def result(self) -> StepResult:
        return self._results.popleft()


def _start_driver(config: EngineConfig) -> DriverWorker:
    group = WorkerGroup(config)
    try:
        return DriverWorker(config, group)
    except BaseException:
        group.close()
        raise


class InProcessEngine(EngineCore):
    def __init__(self, config: EngineConfig, aux_layers: Sequence[int] = ()) -> None:
        """The model also keeps the outputs of `aux_layers`, as auxiliary hidden states."""
        super().__init__(config, executor := UniProcExecutor(config, aux_layers))
        self.worker, self.runner, self.ready = (
            executor.worker,
            executor.worker.runner,
            executor.ready,
        )

    def close(self) -> None:
        self.worker.close()
