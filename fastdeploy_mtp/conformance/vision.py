"""The ops of image encoders."""

import math

import numpy as np

from fastdeploy_mtp.backend import Activation, Backend, Norm
from fastdeploy_mtp.conformance.layers import normed
from fastdeploy_mtp.conformance.support import Check, activated, expect_close, floats, ints


def vision_ops(backend: Backend) -> None:
    rng, count = np.random.default_rng(0), ints(backend, [3])
    x = rng.normal(np.c_[[0, 5, -300, 0]], np.c_[[2, 1, 1e3, 1]], (4, 1301))
    gain, bias = rng.normal(size=(2, 1301))
    buffer, norm = floats(backend, x), Norm(floats(backend, gain), 1e-5)
    backend.layer_norm(count, buffer, norm, floats(backend, bias), buffer)
    expect_close(buffer.read(3), normed(x - x.mean(1, keepdims=True), gain)[:3] + bias, atol=2e-5)

    with_erf = x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2
    with_tanh = activated(Activation.GELU_TANH, x, np.ones_like(x))
    for approximate, expected in ((False, with_erf), (True, with_tanh)):
        backend.gelu(count, buffer := floats(backend, x), approximate)
        expect_close(buffer.read(3), expected[:3], rtol=1e-5, atol=1e-5)

    bounds, out = np.sort(rng.normal(0, 3, (2, 1301)), 0), floats(backend, np.zeros_like(x))
    bounds[:, ::3] = [[-np.inf], [np.inf]]
    backend.clamp(count, floats(backend, x), floats(backend, bounds), out)
    expect_close(out.read(3), x.clip(bounds[0], bounds[1])[:3], rtol=1e-6)


CHECKS = [Check("layer norm, GELU and clamping", vision_ops)]
