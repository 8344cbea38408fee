"""The tensors that we read, against the indexes of published models."""

import json
import re
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.formats import checkpoint
from fastdeploy_mtp.formats.packed_tensors import PackedTensor
from fastdeploy_mtp.formats.stored_tensor import StoredTensor
from fastdeploy_mtp.loader.model_loader import ModelLoader
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.models.families import read_model_config
from tests import tiny

PUBLISHED = json.loads((tiny.REFERENCE / "published.json").read_text())
NARROW = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 8, "vocab_size": 8}


def expand(pattern):
    if not (braces := re.search(r"{(?:(\d+)\.\.(\d+)|([\w,]+))}", pattern)):
        return [pattern]
    words = braces[3].split(",") if braces[3] else range(int(braces[1]), int(braces[2]) + 1)
    return [name for word in words for name in expand(pattern.replace(braces[0], str(word), 1))]


def stored(name, model):
    """Only a tensor that is split before it is read needs a shape."""
    fusions = [each for word, each in model.tensor_layout.fused.items() if f".{word}" in name]
    shape = [sum(each.outputs.values()) for each in fusions] or [1]
    if is_mxfp4 := name.endswith(("_blocks", "_scales")):
        shape = [*shape, 1, 16][: 2 + name.endswith("_blocks")]
    if re.search(r"experts\.\D", name) and "shared" not in name:
        shape = [model.layers[0].mlp.num_experts, *shape]
    return StoredTensor(name, Path(), 0, "U8" if is_mxfp4 else "F32", tuple(shape))


@pytest.mark.parametrize("name", PUBLISHED)
def test_exactly_the_tensors_of_a_published_index_are_read(tmp_path, monkeypatch, name):
    """Names do not depend on widths, so those are cut down. The tensors are made on demand."""
    config = dict(PUBLISHED[name]["config"])
    config.get("text_config", config).update(NARROW)
    if "vision_config" in config:
        config["vision_config"].update(hidden_size=64, intermediate_size=8)
        config |= {"image_token_id": 0, "image_token_index": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text('{"do_resize": true}')
    names, read = (
        {each for pattern in PUBLISHED[name]["tensors"] for each in expand(pattern)},
        set(),
    )
    model = read_model_config(tmp_path)
    listed = {each: stored(each, model) for each in names}

    def zeros(self, name, *shape, dtypes=()):
        read.add((tensor := self.tensors[name]).name)
        read.update([tensor.scales.name] if tensor.is_quantized else [])
        return np.zeros(shape, np.float32)

    monkeypatch.setattr(checkpoint, "_list_tensors", lambda *_: (listed, {}))
    monkeypatch.setattr(checkpoint.Checkpoint, "tensor", zeros)
    monkeypatch.setattr(PackedTensor, "block_format", None)
    monkeypatch.setattr(checkpoint.Checkpoint, "check_all_read", lambda _: None)
    backend = MagicMock(float_bytes=2, available_memory=lambda: 2**30)
    del backend.caches_weights
    backend.matrix_stack = lambda weights, *_, **__: len(list(weights))
    ModelLoader(LoadPlan(EngineConfig(str(tmp_path), max_model_len=16)), backend).load()
    assert read == names
