"""The norms that come before a layer's blocks and after the last layer."""

from dataclasses import dataclass

from fastdeploy_mtp.backend import Norm, filled_buffer
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader


@dataclass(frozen=True)
class RMSNormSpec:
    epsilon: float

    def build(self, load: WeightLoader, name: str) -> Norm:
        gain = load.gain(name, load.hidden_size)
        return Norm(filled_buffer(load.backend, gain), self.epsilon)
