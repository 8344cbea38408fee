"""Muon: each matrix moves along its orthogonalised momentum, and each gain as in Adam."""

import numpy as np
import paddle

_MOMENTUM = 0.9
_VARIANCE_DECAY = 0.95
_DAMPING = 1e-3  # relative to the mean eigenvalue: directions weaker than this are noise
_STEPS_PER_WHITENER = 6  # A fresh one at every step would take a third of the time.
_MOST_STRETCH = 3.0  # an update's largest singular value, relative to a perfectly white one's
_WEIGHT_DECAY = 0.5
_GAIN_RATE = 3.0  # relative to the matrices' learning rate


class Muon:
    def __init__(
        self, parameters: dict[str, paddle.Tensor], slowed: dict[str, float], is_wide: bool
    ) -> None:
        """`slowed` gives some matrices a fraction of the learning rate."""
        self._slowed = slowed
        self._parameters = parameters
        self.state = {f"{name}.momentum": paddle.zeros(p.shape) for name, p in parameters.items()}
        self._whiteners = {name: _Whitener(limits_stretch=is_wide) for name in parameters}
        gains = {name: p for name, p in parameters.items() if p.ndim == 1}
        self.state |= {f"{name}.variance": paddle.zeros(p.shape) for name, p in gains.items()}

    @paddle.no_grad()
    def step(self, learning_rate: float) -> None:
        """Moves a matrix's elements by `learning_rate` in root mean square."""
        for name, parameter in self._parameters.items():
            gradient = parameter.grad
            momentum = self.state[f"{name}.momentum"].scale_(_MOMENTUM).add_(gradient)
            if parameter.ndim == 1:
                variance = self.state[f"{name}.variance"].scale_(_VARIANCE_DECAY)
                variance.add_(gradient.square() * (1 - _VARIANCE_DECAY))
                rate = _GAIN_RATE * learning_rate * (1 - _MOMENTUM)
                parameter.subtract_(momentum * paddle.rsqrt(variance + 1e-20) * rate)
            else:
                direction = momentum.scale(_MOMENTUM).add_(gradient)
                rate = learning_rate * self._slowed.get(name, 1.0)
                update = self._whiteners[name](direction, rate)
                parameter.scale_(1 - rate * _WEIGHT_DECAY).subtract_(update)
            parameter.clear_gradient(False)


class _Whitener:
    """Whitens a matrix's shorter side. On a CPU this is cheaper than Newton-Schulz iterations."""

    def __init__(self, limits_stretch: bool) -> None:
        self._limits_stretch = limits_stretch
        self._calls = 0
        self._gram: np.ndarray | float = 0.0

    def __call__(self, matrix: paddle.Tensor, size: float) -> paddle.Tensor:
        """The result's elements have at most `size` as their root mean square."""
        is_flat = matrix.shape[0] <= matrix.shape[1]
        if self._calls < _STEPS_PER_WHITENER or self._calls % _STEPS_PER_WHITENER == 0:
            gram = paddle.matmul(matrix, matrix, transpose_x=not is_flat, transpose_y=is_flat)
            self._gram = (self._gram + gram.numpy()) / 2
            values, vectors = np.linalg.eigh(self._gram)
            values = values.clip(0) + _DAMPING * values.mean() + 1e-30
            self._factor = paddle.to_tensor((vectors * values**-0.5) @ vectors.T)
        self._calls += 1
        whitened = self._factor @ matrix if is_flat else matrix @ self._factor
        present = float(whitened.square().mean()) ** 0.5
        if self._limits_stretch:
            # A stale whitener magnifies the directions that it has not met. A wide model has so
            # many that training would diverge.
            limit = _MOST_STRETCH * max(matrix.shape) ** 0.5
            present = max(present, _largest_singular_value(whitened) / limit)
        return whitened.scale_(size / (present + 1e-30))


def _largest_singular_value(matrix: paddle.Tensor) -> float:
    """By power iteration, which is quick when one direction stands out."""
    vector = paddle.to_tensor(np.random.default_rng(0).standard_normal((matrix.shape[1], 1), "f4"))
    for is_back in (False, True, False, True, False):
        vector = paddle.matmul(matrix, vector / (vector.norm() + 1e-30), transpose_x=is_back)
    return float(vector.norm())
