"""A GGUF tensor gives the values that transformers would hold, and its codes untouched."""

import gguf
import numpy as np
import pytest

from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.loader.paddle_layout import open_checkpoint
from fastdeploy_mtp.models.families import read_model_config
from tests import tiny
from tests.gguf_files import CONFIG, make_tensors, write_gguf

QUERY = "model.layers.1.self_attn.q_proj.weight"


def checkpoint_of(path):
    return open_checkpoint(path, read_model_config(path))


@pytest.mark.parametrize(
    "kind,bound", [("F32", 0), ("BF16", 0), ("F16", 1e-6), ("Q8_0", 0.003), ("MXFP4", 0.15)]
)
def test_values_and_codes(tmp_path, kind, bound):
    checkpoint = Checkpoint.open(write_gguf(tmp_path / "m.gguf", kind=kind))
    values, stored = checkpoint.weight(QUERY, 64, 64), checkpoint.tensors[QUERY]
    assert np.abs(values.astype("f4") - tiny.make_weights(CONFIG)[QUERY]).max() <= bound
    assert stored.dtype == kind and np.array_equal(stored.read(3), values[:3])
    codes = gguf.quantize(make_tensors()["blk.1.attn_q.weight"], gguf.GGMLQuantizationType[kind])
    assert np.array_equal(stored.raw(), codes.view(np.uint8))


def test_a_bf16_copy_has_the_same_fingerprint(tmp_path):
    saved = tiny.write_model(tmp_path / "saved", **CONFIG)
    copy = write_gguf(tmp_path / "m.gguf", kind="BF16")
    assert checkpoint_of(copy).fingerprint() == checkpoint_of(saved).fingerprint()


def test_input_order_names_the_input_of_each_stored_column():
    name = "model.layers.0.linear_attn.out_proj.weight"
    stored = checkpoint_of(tiny.REFERENCE / "gguf/qwen3_5.gguf").tensors[name]
    original = checkpoint_of(tiny.SAVED_MODELS / "qwen3_5").tensors[name].read()
    assert np.array_equal(stored.raw(), original.take(stored.input_order, 1).view(np.uint8))


def test_the_first_rows_of_every_tensor_can_be_read():
    for name in ("deepseek_v3", "qwen3_5_moe_text"):
        for stored in checkpoint_of(tiny.REFERENCE / f"gguf/{name}.gguf").tensors.values():
            assert np.array_equal(stored.read(4), stored.read()[:4])
