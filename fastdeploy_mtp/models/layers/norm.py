"""The norms that come before a layer's blocks and after the last layer."""

from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.backend import Norm, filled_buffer
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader


@dataclass(frozen=True)
class RMSNormSpec:
    epsilon: float
    offset: float = 0.0  # Some families store a gain less one.

    def gain(self, load: WeightLoader, name: str, size: int) -> np.ndarray:
        return load.gain(name, size) + np.float32(self.offset)

    def build(self, load: WeightLoader, name: str) -> Norm:
        gain = self.gain(load, name, load.hidden_size)
        return Norm(filled_buffer(load.backend, gain), self.epsilon)
