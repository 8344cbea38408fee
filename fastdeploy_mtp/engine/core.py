"""The engine's loop: schedule a step, have the worker run it, and commit the result."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.engine.executor import Executor
from fastdeploy_mtp.engine.pacing import StepPacer
from fastdeploy_mtp.engine.scheduler import Scheduler
from fastdeploy_mtp.ipc.messages import Delta, Request, StepPlan


class EngineCore:
    def __init__(
        self, config: EngineConfig, executor: Executor, pacer: StepPacer | None = None
    ) -> None:
        ready = executor.ready
        self.scheduler = Scheduler(config, ready.pools, ready.max_drafts, ready.options, pacer)
        self._executor, self._pacer = executor, pacer
        self._most_plans = 2 if ready.options.async_scheduling else config.pipeline_parallel_size
        self._plans: deque[StepPlan] = deque()  # submitted, and not yet committed

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add(self, request: Request, outputs: Sequence[int] = ()) -> None:
        """`outputs` are the tokens that it already had, if it is replayed after a restart."""
        self.scheduler.add(request, outputs)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)

    def step(self, while_waiting: Callable[[], None] = lambda: None) -> list[Delta]:
        """Submits one plan, and commits the oldest if enough others keep the workers busy."""
        started = time.perf_counter()
        self._plans.append(plan := self.scheduler.schedule())
        self._executor.submit(plan)
        while_waiting()
        if len(self._plans) < self._most_plans:
            return []
        plan, result = self._plans.popleft(), self._executor.result()
        if self._pacer:
            self._pacer.observe(plan, time.perf_counter() - started)
        return self.scheduler.commit(plan, result)
