"""AWQ, GPTQ and compressed-tensors, on folders from reference/record_quantized.py."""

import json
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from fastdeploy_mtp import InputError
from fastdeploy_mtp.backend.block_codes import dequantize
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.loader.paddle_layout import open_checkpoint
from fastdeploy_mtp.models.families import read_model_config
from tests import tiny
from tests.oracles import errors
from tests.support import InProcess, edit_json, set_costs
from tests.traffic import SOLO, random_request

SAVED = tiny.REFERENCE / "quantized"
every_format = pytest.mark.parametrize("name", sorted(each.name for each in SAVED.iterdir()))
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def model(tmp_path, name):
    return tiny.write_tokenizer(shutil.copytree(SAVED / name, tmp_path / name))


def logit_errors(model, **options):
    engine = InProcess(model, **options, speculative_config={"method": "none"})
    assert "weights as published" in engine.ready.summary
    return errors(engine.runner, np.load(model / "expected.npz"), "causal")


def edit_tensors(model, change):
    tensors = {key: each.read().copy() for key, each in Checkpoint.open(model).tensors.items()}
    change(tensors)
    save_file(tensors, model / "model.safetensors")


@every_format
def test_logits(model, name):
    if name == "fp8":  # Its other weights would take 8 bits.
        assert np.median(logit_errors(model, backend="portable")) < 0.02
    else:
        assert logit_errors(model, backend="portable").max() < 3e-4
    assert np.median(logit_errors(model)) < 0.03


@pytest.mark.parametrize("name", ["gptq-desc_act", "w4a16", "fp8"])
def test_speculation_is_exact(model):
    rng = random.Random(0)
    requests = [random_request(rng, index, [rng.choices(range(256), k=90)]) for index in range(12)]
    solo, busy = InProcess(model, **SOLO), InProcess(model, max_num_batched_tokens=45)
    set_costs(busy, free_tokens=64)
    busy.finish(*requests)
    for request in requests:
        solo.finish(request)
        assert busy.logprobs(request.request_id) == solo.logprobs(request.request_id)
    assert sum(map(busy.accepted, range(12))) > 10


@pytest.mark.parametrize("name", ["awq", "gptq-desc_act", "w4a16-asymmetric", "fp8"])
def test_any_cut_for_tensor_parallelism_keeps_the_weights(model):
    checkpoint = open_checkpoint(model, read_model_config(model))
    whole, packed = (
        read(f"{DOWN}.weight", 64, 96) for read in (checkpoint.weight, checkpoint.packed)
    )
    for kept in (slice(0, 48), slice(48, 96), slice(32, 64), slice(5, 6)):
        np.testing.assert_allclose(dequantize(packed.with_inputs(kept)), whole[:, kept], rtol=1e-6)


@pytest.mark.parametrize("name", ["gptq-8bit"])
def test_the_second_version_of_gptq_stores_zero_points_as_they_are(model):
    def add_one(tensors):
        for key in tensors:
            tensors[key] += 0x01010101 if key.endswith("qzeros") else 0

    edit_tensors(model, add_one)
    settings = {"quant_method": "gptq", "bits": 8, "checkpoint_format": "gptq_v2"}
    edit_json(model / "config.json", quantization_config=settings)
    assert logit_errors(model, backend="portable").max() < 3e-4


@pytest.mark.parametrize(
    "name,changes,named",
    [
        ("awq", {"version": "gemv"}, "layout 'gemv'"),
        ("gptq-8bit", {"bits": 3}, "3 bits"),
        ("gptq-8bit", {"checkpoint_format": "marlin"}, "layout 'marlin'"),
        ("w4a16", {"transform_config": {"config_groups": {"v": {}}}}, "transform_config"),
        ("w4a16", {"quant_method": "gptq"}, "does not say by what method"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(model, changes, named):
    settings = json.loads((model / "config.json").read_text())["quantization_config"]
    settings.pop("format", None)
    edit_json(model / "config.json", quantization_config=settings | changes)
    with pytest.raises(InputError, match=named):
        InProcess(model)


@every_format
def test_a_damaged_folder_is_named_in_one_line(model, name):
    rng, original = random.Random(name), (model / "model.safetensors").read_bytes()

    def damage(tensors):
        key = rng.choice([key for key in tensors if "_proj" in key and "bias" not in key])
        value = tensors.pop(key)
        ruined = np.full_like(value, np.nan if "scale" in key else 999 if "g_idx" in key else 0)
        choices = [value[:-1], value[..., :1], value[None], value.astype(np.int16), None]
        choices += [ruined] * 3 * any(word in key for word in ("scale", "g_idx", "shape"))
        choices = [
            each
            for each in choices
            if each is None or each.shape != value.shape or each.tobytes() != value.tobytes()
        ]
        is_optional = key.endswith(("g_idx", "zero_point"))
        if (
            chosen := rng.choice([c for c in choices if c is not None or not is_optional])
        ) is not None:
            tensors[key] = np.ascontiguousarray(chosen)

    for _ in range(25):
        (model / "model.safetensors").write_bytes(original)
        edit_tensors(model, damage)
        with pytest.raises(InputError, match=r"^[^\n]*_proj[^\n]*$"):
            InProcess(model, **SOLO)
