"""Has the model chat with large draft trees, and keeps what a probe would see of them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT
from fastdeploy_mtp.chat.messages import Message
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.distributed.pruning import priors
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.self_chat.generator import SelfChat
from fastdeploy_mtp.speculative.cost import PassCost, StepCosts
from fastdeploy_mtp.speculative.drafter import Drafter

_DRAFTS, _CONCURRENCY = 8, 8


@dataclass(frozen=True)
class DraftSample:
    """One step's trees."""

    states: np.ndarray  # float16 [rows, layers, hidden], normalised
    parents: np.ndarray
    priors: np.ndarray
    is_right: np.ndarray  # The target chose this token after the parent, even a rejected one.


def join(samples: Sequence[DraftSample]) -> DraftSample:
    starts = accumulate((len(each.parents) for each in samples), initial=0)
    parents = [
        np.where(each.parents == NO_PARENT, NO_PARENT, each.parents + start)
        for each, start in zip(samples, starts, strict=False)
    ]
    return DraftSample(
        np.concatenate([each.states for each in samples]),
        np.concatenate(parents),
        np.concatenate([each.priors for each in samples]),
        np.concatenate([each.is_right for each in samples]),
    )


def _cheap_drafts(drafter: Drafter, most: int) -> StepCosts:
    """Costs that make the trees as full as a slow link would."""

    def nearly_flat(seconds: float) -> PassCost:
        return PassCost({1: seconds, most: 2 * seconds}, 1e-12, most)

    proposers = {
        i: nearly_flat(0.01) for i, each in enumerate(drafter.proposers) if each.num_layers
    }
    return StepCosts(nearly_flat(1.0), proposers, learns=False)


class DraftSampler:
    def __init__(
        self,
        config: EngineConfig,
        files: ModelFiles,
        prompts: list[list[Message]] | None,
        layers: Sequence[int],
    ) -> None:
        speculative = dataclasses.replace(config.speculative_config, num_speculative_tokens=_DRAFTS)
        self._layers = layers
        self._chat = SelfChat(
            config,
            files,
            prompts,
            0,
            aux_layers=layers,
            for_training=False,
            speculative=speculative,
        )
        runner = self._chat.runner
        assert runner.drafter
        runner.drafter.costs = _cheap_drafts(runner.drafter, runner.limits.sampled_tokens)

    def step(self) -> DraftSample | None:
        self._chat.step(_CONCURRENCY)
        runner = self._chat.runner
        batch, aux = runner.last_step.batch, runner.target.model.aux_hidden_states
        if not any(batch.drafts):
            return None
        rows, count = np.array(batch.sampled_rows), len(batch.token_ids)
        parents = np.array(batch.parents)[rows]
        parents = np.where(parents == NO_PARENT, parents, np.searchsorted(rows, parents))
        chosen = runner.sampler.sampled_tokens(len(rows))[parents]
        states = [aux[layer].read(count)[rows] for layer in self._layers]
        return DraftSample(
            np.stack(states, 1).astype(np.float16),
            parents,
            priors(batch)[rows],
            (parents != NO_PARENT) & (chosen == np.array(batch.token_ids)[rows]),
        )
