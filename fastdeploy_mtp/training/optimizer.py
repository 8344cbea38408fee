"""Muon: each matrix moves along its orthogonalised momentum, and each gain as in Adam."""

import numpy as np
import paddle

_MOMENTUM = 0.9
_VARIANCE_DECAY = 0.95
_DAMPING = 1e-3  # relative to the mean eigenvalue: directions weaker than this are noise
_WEIGHT_DECAY = 0.5
_GAIN_RATE = 3.0  # relative to the matrices' learning rate


class Muon:
    def __init__(self, parameters: dict[str, paddle.Tensor], slowed: dict[str, float]) -> None:
        """`slowed` gives some matrices a fraction of the learning rate."""
        self._slowed = slowed
        self._parameters = parameters
        self.state = {f"{name}.momentum": paddle.zeros(p.shape) for name, p in parameters.items()}
        gains = {name: p for name, p in parameters.items() if p.ndim == 1}
        self.state |= {f"{name}.variance": paddle.zeros(p.shape) for name, p in gains.items()}

    @paddle.no_grad()
    def step(self, learning_rate: float) -> None:
        """Moves a matrix's elements by at most `learning_rate` in root mean square."""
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
                update = _orthogonalize(direction, rate * max(parameter.shape) ** 0.5)
                parameter.scale_(1 - rate * _WEIGHT_DECAY).subtract_(update)
            parameter.clear_gradient(False)


def _orthogonalize(matrix: paddle.Tensor, scale: float) -> paddle.Tensor:
    """Whitens the shorter side. On a CPU this is cheaper than Newton-Schulz iterations."""
    is_wide = matrix.shape[0] <= matrix.shape[1]
    gram = paddle.matmul(matrix, matrix, transpose_x=not is_wide, transpose_y=is_wide)
    values, vectors = np.linalg.eigh(gram.numpy())
    values = values.clip(0) + _DAMPING * values.mean() + 1e-30
    whitener = paddle.to_tensor((vectors * (scale * values**-0.5)) @ vectors.T)
    return whitener @ matrix if is_wide else matrix @ whitener
