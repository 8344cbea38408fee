"""Training's defences against diverging."""

import numpy as np
import paddle
import pytest

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import EngineError
from fastdeploy_mtp.training.optimizer import Muon
from fastdeploy_mtp.training.run import train_head


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_new_direction_cannot_take_over_a_wide_models_update(is_wide):
    rng, size = np.random.default_rng(0), 128
    parameter = paddle.to_tensor(np.zeros((size, size), np.float32), stop_gradient=False)
    optimizer = Muon({"matrix": parameter}, {}, is_wide)
    for step in range(8):  # The whitener is stale at the last.
        gradient = rng.normal(size=(size, size)).astype(np.float32)
        gradient[0] *= step == 7
        parameter.set_value(np.zeros_like(gradient))
        (parameter * paddle.to_tensor(10 ** (step == 7) * gradient)).sum().backward()
        optimizer.step(1.0)
    stretch = np.linalg.norm(parameter.numpy(), 2) / size**0.5
    assert stretch < 3.1 if is_wide else stretch > 5


def test_a_run_that_diverges_writes_no_head(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("fastdeploy_mtp.training.trainer._REGRESSION_WEIGHT", np.nan)
    with pytest.raises(EngineError, match="diverged at step 0"):
        train_head(EngineConfig(str(tiny_model)), tmp_path, None, None, max_minutes=0.01)
    assert not (tmp_path / "model.safetensors").exists()
