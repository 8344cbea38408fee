"""Fits the probes that prune drafts between pipeline stages."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from paddle.nn import functional

from fastdeploy_mtp.backend import NO_PARENT
from fastdeploy_mtp.chat.messages import Message
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.distributed.pruning import path_chances
from fastdeploy_mtp.formats.model_folder import PROBE_FILE
from fastdeploy_mtp.host import available_memory
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.loader.plan import split_layers
from fastdeploy_mtp.models.probe import (
    LARGEST_SCORE,
    Probe,
    ProbeConfig,
    prior_features,
    read_probes,
    write_probes,
)
from fastdeploy_mtp.training.draft_samples import DraftSample, DraftSampler, join
from fastdeploy_mtp.training.progress import Stopwatch, show, time_bar

KEPT_SHARE = 0.95
_UNITS = 64
_EPOCHS, _STEPS_PER_BATCH = 3, 8
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 3.0
_LINEAR_GAIN = 0.2  # The direct term would otherwise learn much faster than the hidden layer.
_SAMPLING_SHARE, _MEMORY_SHARE, _HELD_OUT_SHARE = 0.95, 0.4, 0.1
_FEWEST_STEPS = 4


class ProbeReport(NamedTuple):
    """The shares of held-out drafts that can be pruned while KEPT_SHARE of the accepted stay."""

    layer: int
    drafts: int
    pruned: float
    pruned_by_priors: float


def in_one_piece(config: EngineConfig) -> EngineConfig:
    return dataclasses.replace(config, pipeline_parallel_size=1, pipeline_layers=None)


def _probed_layers(config: EngineConfig, files: ModelFiles) -> tuple[int, ...]:
    return tuple(stage[-1] for stage in split_layers(config, files)[:-1])


def _head_fingerprint(files: ModelFiles) -> str | None:
    return files.head.checkpoint.fingerprint() if files.head else None


def are_fitted(config: EngineConfig, folder: Path) -> bool:
    if not (folder / PROBE_FILE).exists():
        return False
    files, (stored, _) = ModelFiles(config), read_probes(folder / PROBE_FILE)
    wanted = _head_fingerprint(files), _probed_layers(config, files)
    return (stored.head_fingerprint, stored.layers) == wanted


def train_probes(
    config: EngineConfig, prompts: list[list[Message]] | None, seconds: float, output: Path
) -> list[ProbeReport]:
    """For the stages and the head that `config` names. The model runs in one piece."""
    files = ModelFiles(config)
    layers = _probed_layers(config, files)
    whole = in_one_piece(config)
    samples = _sample(DraftSampler(whole, files, prompts, layers), _SAMPLING_SHARE * seconds)
    # Neighbouring steps are of the same chats, so the last are held out and not a random few.
    cut = int(len(samples) * (1 - _HELD_OUT_SHARE))
    held_out, probes, reports = join(samples[cut:]), {}, []
    for index, layer in enumerate(layers):
        probes[layer] = probe = _fit(samples[:cut], index)
        judged = probe.judge(held_out.states[:, index], held_out.parents, held_out.priors)
        shares = (_prunable_share(held_out, each) for each in (judged, held_out.priors))
        reports.append(ProbeReport(layer, int((held_out.parents != NO_PARENT).sum()), *shares))
    record = {
        "drafts": sum(int((each.parents != NO_PARENT).sum()) for each in samples),
        "generated_with": config.quantization or "bf16",
        "held_out_share_pruned": [round(report.pruned, 3) for report in reports],
        "by_priors_alone": round(reports[0].pruned_by_priors, 3),
    }
    hidden_size = files.config.hidden_size
    stored = ProbeConfig(
        files.name, files.fingerprint, hidden_size, _UNITS, layers, record, _head_fingerprint(files)
    )
    write_probes(output / PROBE_FILE, stored, probes)
    return reports


def _sample(sampler: DraftSampler, seconds: float) -> list[DraftSample]:
    samples: list[DraftSample] = []
    room, spent, stopwatch = _MEMORY_SHARE * available_memory(), 0.0, Stopwatch()
    with time_bar("drafting for the probe", seconds) as bar:
        while len(samples) < _FEWEST_STEPS or (spent < seconds and room > 0):
            if sample := sampler.step():
                samples.append(sample)
                room -= sample.states.nbytes
            spent += stopwatch.lap()
            show(bar, spent, f"{len(samples):,} steps")
    return samples


class _TrainableProbe(paddle.nn.Layer):
    """Probe.judge() for autograd, on standardised states: a few channels are huge."""

    def __init__(self, states: np.ndarray) -> None:
        super().__init__()
        self._mean, self._spread = states.mean(0), states.std(0) + 1e-3
        size, rng = len(self._mean), np.random.default_rng(0)
        inputs = rng.normal(0, 0.3 * size**-0.5, (size, 2, 1 + _UNITS))
        inputs[..., 0] = 0
        self._gains = np.array([_LINEAR_GAIN] + [1] * _UNITS, np.float32)
        self.inputs, self.biases, self.outputs, self.prior_weights = (
            paddle.create_parameter(
                each.shape, "float32", default_initializer=paddle.nn.initializer.Assign(each)
            )
            for each in (inputs, np.zeros(1 + _UNITS), np.zeros(_UNITS), np.array([1.0, 1.0, 0.0]))
        )

    def loss(self, batch: DraftSample, index: int) -> paddle.Tensor:
        drafts = np.flatnonzero(batch.parents != NO_PARENT)
        parents, families = np.unique(batch.parents[drafts], return_inverse=True)
        states = (batch.states[:, index].astype(np.float32) - self._mean) / self._spread
        own, theirs = (paddle.to_tensor(states[rows]) for rows in (drafts, parents))
        inputs, family = self.inputs * paddle.to_tensor(self._gains), paddle.to_tensor(families)
        units = own @ inputs[:, 0] + (theirs @ inputs[:, 1]).gather(family) + self.biases
        scores = units[:, 0] + functional.relu(units[:, 1:]) @ self.outputs
        scores += paddle.to_tensor(prior_features(batch.parents, batch.priors)) @ self.prior_weights
        odds = scores.clip(max=LARGEST_SCORE).exp()
        totals = paddle.index_add(paddle.ones([len(parents)]), family, 0, odds)
        is_right = paddle.to_tensor(batch.is_right[drafts].astype(np.float32))
        return (totals.log().sum() - (scores * is_right).sum()) / len(parents)

    def export(self) -> Probe:
        inputs = self.inputs.numpy() * self._gains / self._spread[:, None, None]
        biases = self.biases.numpy() - self._mean @ inputs.sum(1)
        return Probe(inputs, biases, self.outputs.numpy(), self.prior_weights.numpy())


def _fit(samples: Sequence[DraftSample], index: int) -> Probe:
    rng = np.random.default_rng(0)
    some = join([samples[at] for at in rng.permutation(len(samples))[:500]])
    probe = _TrainableProbe(some.states[:, index].astype(np.float32))
    order = np.concatenate([rng.permutation(len(samples)) for _ in range(_EPOCHS)])
    batches = np.array_split(order, -(-len(order) // _STEPS_PER_BATCH))
    schedule = paddle.optimizer.lr.PolynomialDecay(_LEARNING_RATE, len(batches), end_lr=0)
    optimizer = paddle.optimizer.AdamW(
        schedule,
        parameters=probe.parameters(),
        weight_decay=_WEIGHT_DECAY,
        apply_decay_param_fun=lambda name: name == probe.inputs.name,
    )
    for batch in batches:
        probe.loss(join([samples[at] for at in batch]), index).backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
    return probe.export()


def _prunable_share(sample: DraftSample, conditionals: np.ndarray) -> float:
    drafts = sample.parents != NO_PARENT
    order = path_chances(sample.parents, conditionals)[drafts].argsort()
    lost = path_chances(sample.parents, sample.is_right)[drafts][order].cumsum()
    return float((lost <= (1 - KEPT_SHARE) * lost[-1]).mean())
