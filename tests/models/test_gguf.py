"""Each family, as llama.cpp's converter writes it. See reference/record_gguf.py."""

import numpy as np
import pytest

from fastdeploy_mtp.formats.gguf.architectures import ARCHITECTURES, read_architecture
from fastdeploy_mtp.formats.gguf.model import open_model
from fastdeploy_mtp.formats.model_folder import read_config
from fastdeploy_mtp.loader import model_loader
from fastdeploy_mtp.models import families
from fastdeploy_mtp.quantization.settings import BF16
from tests import tiny
from tests.oracles import errors, head_errors, recorded
from tests.support import InProcess, fixed_drafts

FILES = {path.stem: path for path in sorted((tiny.REFERENCE / "gguf").glob("*.gguf"))}
# The tiny checkpoints have these unusual settings, which the converter does not write.
UNRECORDED = {
    "deepseek_v3": {"rope_scaling": {"mscale": 0.7}},
    "deepseek_v3-full-queries": {"rope_interleave": False},
    "gemma3": {"query_pre_attn_scalar": 17, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"model_type": "mistral", "sliding_window": 21},
}


def start(monkeypatch, name, **options):
    unrecorded = UNRECORDED.get(name, {})
    monkeypatch.setattr(families, "read_config", lambda path: read_config(path) | unrecorded)
    return InProcess(FILES[name], backend="portable", **options)


def test_every_architecture_has_a_file():
    found = {read_architecture(open_model(path))[0].model_type for path in FILES.values()}
    assert found == {each.model_type for each in ARCHITECTURES.values()}


@pytest.mark.parametrize("name", FILES)
def test_logits(monkeypatch, name):
    runner = start(monkeypatch, name, speculative_config={"method": "none"}).runner
    saved = tiny.SAVED_MODELS / name / "expected.npz"
    expected = recorded(name) if name in tiny.CONFIGS else np.load(saved)
    assert errors(runner, expected, "causal").max() < 3e-4


@pytest.mark.parametrize("name", ["glm4_moe", "qwen3_5", "qwen3_5_moe_text", "qwen3_next"])
def test_draft_logits(monkeypatch, name):
    monkeypatch.setattr(model_loader, "HEAD_PRECISION", BF16)
    engine = start(monkeypatch, name, speculative_config=fixed_drafts(1))
    assert head_errors(engine, tiny.SAVED_MODELS / name, range(0, 139, 60)).max() < 3e-4
