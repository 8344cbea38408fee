"""Loads a model in this process, and assembles the ModelRunner that steps it."""

from collections.abc import Iterator, Sequence

from fastdeploy_mtp.backend import AsyncOps, create_backend, graphs_of
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.messages import DRIVER, Pools, StepPlan, StepResult
from fastdeploy_mtp.loader.kv_pool import size_pools
from fastdeploy_mtp.loader.model_loader import ModelLoader
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.sampling.grammar import Matchers
from fastdeploy_mtp.speculative.drafter import Drafter
from fastdeploy_mtp.speculative.proposer import ProposerContext, TargetOutputs
from fastdeploy_mtp.speculative.proposers import create_proposers
from fastdeploy_mtp.worker.async_runner import AsyncRunner
from fastdeploy_mtp.worker.encoder_runner import EncoderRunner
from fastdeploy_mtp.worker.model_runner import ModelRunner
from fastdeploy_mtp.worker.report import report_ready
from fastdeploy_mtp.worker.sampler import Sampler
from fastdeploy_mtp.worker.target import LocalTarget, Target
from fastdeploy_mtp.worker.warm_up import encode_an_image, measure_costs, run_every_size, warm_up


class Worker:
    """Holds the whole model."""

    def __init__(self, config: EngineConfig, aux_layers: Sequence[int] = ()) -> None:
        assert config.num_workers == 1
        plan = LoadPlan(config, aux_layers)
        plan.adopt_defaults(backend := create_backend(config))
        loader = ModelLoader(plan, backend)
        loader.load()
        capacity = loader.kv_capacity()
        loader.allocate_caches(pools := size_pools(plan, {DRIVER: capacity}))
        assert loader.model
        self.caches = loader.caches
        target = LocalTarget(backend, loader.model, plan.limits)
        self.runner = create_runner(loader, target, pools)
        self._async_runner = None
        if isinstance(backend, AsyncOps) and not config.speculative_config.benchmark_mode:
            self._async_runner = AsyncRunner(self.runner, target, backend, plan)
        self.ready = report_ready(
            plan, self.runner, capacity.bytes_of(pools), [backend.weight_bytes]
        )

    def submit(self, plan: StepPlan) -> Iterator[StepResult]:
        if self._async_runner:
            yield from self._async_runner.submit(plan)
        else:
            yield self.runner.execute(plan)

    def close(self) -> None:
        """It has no other process to end."""


def create_runner(loader: ModelLoader, target: Target, pools: Pools) -> ModelRunner:
    """Adds the sampler and the drafter to a loaded target, and warms them all up."""
    plan, backend, model = loader.plan, loader.backend, target.model
    limits, speculative = plan.limits, plan.config.speculative_config
    sampler = Sampler(backend, target, limits, reject_drafts=speculative.benchmark_mode)
    outputs = TargetOutputs(
        target.rows, model.hidden, model.aux_hidden_states, sampler.next_tokens, target.next_images
    )
    proposers = create_proposers(
        ProposerContext(speculative, backend, limits, outputs, loader.head, loader.draft_model)
    )
    drafter = Drafter(proposers, model.config.vocab_size) if proposers else None
    matchers = Matchers(
        plan.files.source.tokenizer_folder, model.config.vocab_size, limits.sequences
    )
    encoder = EncoderRunner(loader.encoder) if loader.encoder else None
    runner = ModelRunner(backend, target, sampler, drafter, matchers, limits, pools, encoder)

    if graphs := graphs_of(backend):
        run_every_size(runner, speculative.max_drafts)
        if plan.files.encoder:
            encode_an_image(runner, plan.files.encoder.spec)
        graphs.end_warm_up()
    warm_up(runner, speculative.max_drafts)
    if drafter and speculative.adaptive:
        drafter.costs = measure_costs(runner, drafter)
    backend.reset_clipping()
    return runner
