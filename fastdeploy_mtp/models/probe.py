"""Probes, which judge drafts from their states part of the way through the target.

docs/internals/formats.md describes the format.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from fastdeploy_mtp.backend import NO_PARENT
from fastdeploy_mtp.config import Size
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.versioned import FileFormat, write_whole

NUM_PRIOR_FEATURES = 3
LARGEST_SCORE = 20.0
_LEAST_PRIOR, _LEAST_REST = 1e-4, 1e-3


class Probe(NamedTuple):
    """Corrects a draft's prior odds with one hidden layer over its own state and its parent's."""

    inputs: np.ndarray  # [hidden, own or parent's, 1 + units]; the first skips the ReLU
    biases: np.ndarray  # [1 + units]
    outputs: np.ndarray  # [units]
    prior_weights: np.ndarray

    def judge(self, states: np.ndarray, parents: np.ndarray, priors: np.ndarray) -> np.ndarray:
        """Each row's chance of being accepted if its parent is. Siblings share one softmax."""
        drafts = np.flatnonzero(parents != NO_PARENT)
        own_parents = parents[drafts]
        used = np.union1d(drafts, own_parents)
        rows = states[used].astype(np.float32, copy=False)
        scale = (np.einsum("ij,ij->i", rows, rows) / rows.shape[1] + 1e-12) ** -0.5
        both = rows @ self.inputs.reshape(len(self.inputs), -1) * scale[:, None]
        own, as_parent = np.split(both, 2, 1)
        units = own[used.searchsorted(drafts)] + as_parent[used.searchsorted(own_parents)]
        units += self.biases
        scores = units[:, 0] + np.maximum(units[:, 1:], 0) @ self.outputs
        scores += prior_features(parents, priors) @ self.prior_weights
        odds = np.exp(np.minimum(scores, LARGEST_SCORE))
        chances = np.ones(len(parents))
        chances[drafts] = odds / (1 + np.bincount(own_parents, odds)[own_parents])
        return chances


def prior_features(parents: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """For each draft. Weights of 1, 1 and 0 make its odds those of its prior."""
    drafts = parents != NO_PARENT
    own_parents, own = parents[drafts], priors[drafts]
    rest = 1 - np.bincount(own_parents, own)[own_parents]
    features = np.log(np.maximum(own, _LEAST_PRIOR)), -np.log(np.maximum(rest, _LEAST_REST))
    return np.stack([*features, drafts[own_parents]], 1, dtype=np.float32)


@dataclass(frozen=True)
class ProbeConfig:
    base_model: str
    base_fingerprint: str
    hidden_size: Size
    units: Size
    layers: tuple[int, ...]  # Each has a probe of its output.
    training: dict[str, Any]  # a record for people; nothing reads it back
    head_fingerprint: str | None = None


_FORMAT = FileFormat("fastdeploy-mtp-probe", 1, ProbeConfig, "train-mtp")


def write_probes(path: Path, config: ProbeConfig, probes: Mapping[int, Probe]) -> None:
    tensors = {
        f"{layer}.{name}": np.ascontiguousarray(array, np.float32)
        for layer, probe in probes.items()
        for name, array in probe._asdict().items()
    }
    write_whole(path, save(tensors, {"config": json.dumps(_FORMAT.settings(config))}))


def read_probes(path: Path) -> tuple[ProbeConfig, dict[int, Probe]]:
    if not path.is_file():
        raise InputError(f"the probe {path} does not exist")
    checkpoint = Checkpoint.open(path)
    with safe_open(path, framework="numpy") as file:
        try:
            settings = dict(json.loads((file.metadata() or {})["config"]))
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{path} is not a probe from `fastdeploy-mtp train-mtp`") from None
    config = _FORMAT.convert(settings, path)
    width = 1 + config.units
    shapes = (config.hidden_size, 2, width), (width,), (config.units,), (NUM_PRIOR_FEATURES,)
    parts = list(zip(Probe._fields, shapes, strict=True))
    return config, {
        layer: Probe(*(checkpoint.tensor(f"{layer}.{n}", *s).astype("f4") for n, s in parts))
        for layer in config.layers
    }
