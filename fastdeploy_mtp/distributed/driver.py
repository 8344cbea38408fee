"""The first worker of a split model. It starts the others, and alone drafts and samples."""

import functools
from collections import deque
from collections.abc import Iterator

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.distributed.head_ranks import share_head_passes
from fastdeploy_mtp.distributed.identity import identify
from fastdeploy_mtp.distributed.pruning import pruning_threshold
from fastdeploy_mtp.distributed.split_target import SplitTarget
from fastdeploy_mtp.distributed.tensor_parallel import create_rank_backend
from fastdeploy_mtp.distributed.worker_group import WorkerGroup
from fastdeploy_mtp.ipc.links import Alarm
from fastdeploy_mtp.ipc.messages import DRIVER, StepPlan, StepResult
from fastdeploy_mtp.ipc.process import Channel, abandon
from fastdeploy_mtp.ipc.stage_messages import Allocate, MeasureCapacity
from fastdeploy_mtp.loader.kv_pool import size_pools
from fastdeploy_mtp.loader.model_loader import ModelLoader
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.worker.model_runner import Step
from fastdeploy_mtp.worker.process import serve_engine
from fastdeploy_mtp.worker.report import report_ready
from fastdeploy_mtp.worker.worker import create_runner


class DriverWorker:
    """Keeps one step under way for each pipeline stage, so that all stages have work."""

    def __init__(self, config: EngineConfig, group: WorkerGroup) -> None:
        self._config, self._group = config, group
        self._steps: deque[Step] = deque()
        plan = LoadPlan(config)
        connections = group.start()
        backend, ranks = create_rank_backend(config, connections)
        plan.adopt_defaults(backend)
        loader = ModelLoader(plan, backend, DRIVER, ranks)
        group.begin_loading(functools.cache(lambda: identify(plan, backend)))
        if ranks:
            ranks.join()
        loader.load()
        others = [loaded.weight_bytes for loaded in group.reports().values()]
        capacities = {DRIVER: loader.kv_capacity()} | group.ask(MeasureCapacity())
        group.ask(Allocate(pools := size_pools(plan, capacities)))
        loader.allocate_caches(pools)

        assert loader.model
        self.target = SplitTarget(backend, loader.model, plan, connections)
        if ranks and loader.head_layer and loader.head_layer.shard.size > 1:
            share_head_passes(loader.head_layer, ranks, connections, self.target, plan.limits)
        self.runner = create_runner(loader, self.target, pools)
        self.target.end_warm_up()
        kv_bytes = sum(each.bytes_of(pools) for each in capacities.values())
        weight_bytes, notes = [backend.weight_bytes, *others], _describe_split(plan, group)
        self.ready = report_ready(plan, self.runner, kv_bytes, weight_bytes, notes)

    def submit(self, plan: StepPlan) -> Iterator[StepResult]:
        """Sends this plan's batch off. Once every stage has one, finishes the oldest.

        A step is prepared after each that is finished, so the drafter sees every pass.
        """
        self.runner.update(plan)
        self._steps.append(step := self.runner.prepare(plan))
        if step.runs:
            speculative = self._config.speculative_config
            self.target.send(step.batch, pruning_threshold(speculative, step.draft_cost))
        if len(self._steps) < self._config.pipeline_parallel_size:
            return
        step = self._steps.popleft()
        if step.runs:
            step.seconds_queued = self.target.receive(step.batch)
        result = self.runner.finish(step)
        result.clipping += self._group.clipping()
        result.traffic = self.target.traffic
        yield result

    def close(self) -> None:
        self._group.close()


def _describe_split(plan: LoadPlan, group: WorkerGroup) -> list[str]:
    parts = []
    if len(plan.stages) > 1:
        parts.append(f"stages of {' + '.join(str(len(each)) for each in plan.stages)} layers")
    if plan.probes:
        parts.append(f"pruning after {' and '.join(str(i + 1) for i in plan.probes)} layers")
    if plan.config.tensor_parallel_size > 1:
        parts.append(f"{plan.config.tensor_parallel_size} tensor-parallel ranks")
    if group.hosts[DRIVER]:
        parts.append(f"on {' + '.join(map(str, group.hosts.values()))}")
    return parts


def _start(config: EngineConfig, engine: Channel) -> DriverWorker:
    alarm = Alarm(lambda error: abandon(engine, error))
    return DriverWorker(config, WorkerGroup(config, engine.folder, alarm))


if __name__ == "__main__":
    serve_engine(_start)
