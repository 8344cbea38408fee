"""Has the model chat with large draft trees, and keeps what a probe would see of them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.speculative.cost import PassCost, StepCosts, Work
from fastdeploy_mtp.text.messages import Message
from fastdeploy_mtp.training.self_chat import SelfChat
from fastdeploy_mtp.worker.model_files import ModelFiles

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


class _CheapRows(StepCosts):
    """Makes the trees as full as a slow link would."""

    def __init__(self, rows: int) -> None:
        super().__init__(*(PassCost({1: s, rows: 2 * s}, 1e-12, rows) for s in (1.0, 0.01)))

    def observe_target(self, work: Work, seconds: float) -> None:
        pass

    def note_unused(self, decoding_rows: int, had_drafts: bool, ran_head: bool) -> None:
        pass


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
            tapped_layers=layers,
            for_training=False,
            speculative=speculative,
        )
        runner = self._chat.runner
        assert runner.drafter
        runner.drafter.costs = _CheapRows(runner.limits.sampled_rows)

    def step(self) -> DraftSample | None:
        self._chat.step(_CONCURRENCY)
        batch, target = self._chat.last_step.batch, self._chat.runner.target
        if not any(batch.drafts):
            return None
        rows, count = np.array(batch.sampled_rows), len(batch.token_ids)
        parents = np.array(batch.parents)[rows]
        parents = np.where(parents == NO_PARENT, parents, np.searchsorted(rows, parents))
        chosen = target.sampled_tokens(len(rows))[parents]
        states = [target.model.taps[layer].read(count)[rows] for layer in self._layers]
        return DraftSample(
            np.stack(states, 1).astype(np.float16),
            parents,
            batch.priors()[rows],
            (parents != NO_PARENT) & (chosen == np.array(batch.token_ids)[rows]),
        )
