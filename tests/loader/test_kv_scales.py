"""Every form that KV scales come in gives the same cache, and a bad one stops the start."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fastdeploy_mtp import LLM, InputError
from fastdeploy_mtp.client.kv_stats import ClipWatch
from fastdeploy_mtp.config import FP8, INT8, EngineConfig
from fastdeploy_mtp.ipc.messages import Clipping, Request, Sampling
from fastdeploy_mtp.loader.kv_scales import find_scales
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.loader.scale_sources import BUNDLED_SCALES, read_scales
from fastdeploy_mtp.quantization.settings import resolve_quantization
from tests import tiny
from tests.support import InProcess, fixed_drafts, run

HEADS, DIM = 2, 12
FASTDEPLOY = "ernie.layers.{layer}.self_attn.cache{part}_matmul.activation_scale"
LAST_V = "model.layers.1.self_attn.cachev_matmul.activation_scale"
HEAD_K = "model.mtp_block.0.self_attn.cachek_matmul.activation_scale"
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {}, "format": "dense"}


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def named(template, shape=(HEADS,)):
    """Another value for each layer, part and element."""
    base = np.linspace(1, 2, int(np.prod(shape)), dtype=np.float32).reshape(shape)
    return {
        template.format(layer=layer, part=part): np.asarray(base * (1 + 2 * layer + (part == "v")))
        for layer in range(2)
        for part in "kv"
    }


def zero_points_for(scales):
    return {key.replace("_scale", "_zero_point"): -3 * value for key, value in scales.items()}


def spread(values):
    """As [layer, K and V, head, channel]."""
    each = [value.reshape(min(value.size, HEADS), -1) for value in values.values()]
    return np.stack([np.broadcast_to(one, (HEADS, DIM)) for one in each]).reshape(2, 2, HEADS, DIM)


def add_tensors(model, tensors):
    save_file(load_file(model / "model.safetensors") | tensors, model / "model.safetensors")


def write_json(path, values):
    path.write_text(json.dumps({key: value.tolist() for key, value in values.items()}))


def set_config(model, quantization):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def found(model, **options):
    config = EngineConfig.from_options({"model": model, **options})
    files = ModelFiles(config)
    return find_scales(config, resolve_quantization(config, files.config.quantization), files)


def check(scales, kv_type, steps, zero_points=0):
    assert scales.quant_type == kv_type
    np.testing.assert_allclose(
        [layer.steps for layer in scales.by_layer.values()], steps, rtol=1e-6
    )
    np.testing.assert_allclose(
        [layer.zero_points for layer in scales.by_layer.values()], zero_points
    )


@pytest.mark.parametrize("kv_type,bound", [(INT8, 127), (FP8, 448)])
@pytest.mark.parametrize("shape", [(HEADS,), (HEADS, DIM), (HEADS * DIM,)])
def test_fastdeploy_tensors_hold_the_largest_value(model, kv_type, bound, shape):
    add_tensors(model, values := named(FASTDEPLOY, shape))
    switch = {"quantization": "mix_quant", "kv_cache_quant_type": kv_type}
    set_config(model, switch | {"is_channel_wise": shape != (HEADS,)})
    check(found(model), kv_type, spread(values) / bound)
    assert found(model, kv_cache_quant_type="none").quant_type is None


def test_fastdeploy_tensors_with_zero_points_hold_steps(model):
    values = named(FASTDEPLOY, (HEADS, DIM))
    add_tensors(model, values | zero_points_for(values))
    flag = {"quantization": "mix_quant", "kv_cache_quant_type": INT8, "has_zero_point": True}
    check(found(model, quantization=flag), INT8, spread(values), -3 * spread(values))
    with pytest.raises(InputError, match="are for int8, not float8_e4m3fn"):
        found(model, kv_cache_quant_type=FP8)


@pytest.mark.parametrize("shape", [(), (HEADS,)])
def test_fastdeploy_json_holds_fp8_steps(model, shape):
    path = model / "kv_cache_scale.json"
    write_json(path, values := named(FASTDEPLOY, shape))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b", ", b",\r\n"))
    check(found(model, kv_cache_quant_type=FP8), FP8, spread(values))
    check(found(model, kv_cache_scales=model), FP8, spread(values))
    # FP8 forgives a loose scale, and int8 does not.
    with pytest.raises(InputError, match="are for float8_e4m3fn, not int8"):
        found(model, kv_cache_quant_type=INT8)


@pytest.mark.parametrize("shape", [(), (1,), (HEADS, 1, 1)])
@pytest.mark.parametrize("name", ["{part}_scale", "{part}_proj.{part}_scale"])
def test_vllm_tensors(model, tiny_model, tmp_path, name, shape):
    values = named("model.layers.{layer}.self_attn." + name, shape)
    add_tensors(model, values | named("model.layers.{layer}.self_attn.q_scale", ()))
    check(found(model, kv_cache_quant_type=FP8), FP8, spread(values))
    save_file(values, tmp_path / "scales.safetensors")
    check(found(tiny_model, kv_cache_scales=tmp_path / "scales.safetensors"), FP8, spread(values))
    set_config(model, {"kv_cache_quant_type": INT8})
    with pytest.raises(InputError, match="are for float8_e4m3fn, not int8"):
        found(model)
    for kind, kv_type in (("float", FP8), ("int", INT8)):
        set_config(model, COMPRESSED | {"kv_cache_scheme": {"type": kind, "num_bits": 8}})
        check(found(model), kv_type, spread(values))


def test_vllms_old_single_scale(model):
    add_tensors(model, values := named("model.layers.{layer}.self_attn.kv_scale", ()))
    steps = np.array(list(values.values())).reshape(2, 1, 1, 1)
    check(found(model, kv_cache_quant_type=FP8), FP8, np.broadcast_to(steps, (2, 2, HEADS, DIM)))


def test_a_checkpoint_with_scales_is_the_same_model(model, tiny_model, tiny_head):
    head = {f"ernie.mtp_block.0.self_attn.cache{p}_matmul.activation_scale" for p in "kv"}
    values = {key: 4 * value for key, value in named(FASTDEPLOY).items()}
    add_tensors(model, values | dict.fromkeys(head, np.float32([30, 40])))
    assert ModelFiles(EngineConfig(str(model))).fingerprint == (
        ModelFiles(EngineConfig(str(tiny_model))).fingerprint
    )
    set_config(model, {"dense_quant_type": "wint8", "kv_cache_quant_type": INT8})
    engine = InProcess(model, speculative_config=fixed_drafts(2, tiny_head))
    engine.finish(Request(0, [1, 2, 3], Sampling(5)))
    assert "wint8 weights, int8 KV cache" in engine.ready.summary and not engine.ready.warnings
    head_scales = found(model, speculative_config=fixed_drafts(2, tiny_head)).by_layer["layer"]
    np.testing.assert_allclose(head_scales.steps[0, :, 0], [30 / 127, 40 / 127])


@pytest.mark.parametrize(
    "key,value,problem",
    [
        (LAST_V, "drop", "lacks"),
        (LAST_V.replace("scale", "zero_point"), "drop", "lacks"),
        (HEAD_K, "drop", "MTP head"),
        (LAST_V, [1, float("nan")], "not finite"),
        (LAST_V, [1e39, 1], "not finite"),
        (LAST_V, [1e30, 1], "too large"),
        (LAST_V.replace("scale", "zero_point"), [1, -1e30], "too large"),
        (LAST_V, [1, 0], "above 0"),
        (LAST_V, [1, -1], "above 0"),
        (LAST_V, [1, 1, 1], r"shape \[3\]; expected \[2\] or \[2, 12\]"),
        (LAST_V, [[1] * HEADS] * DIM, "shape"),
        (LAST_V, [], "shape"),
        (LAST_V, [[1], [1, 2]], "regular list"),
        (LAST_V, "1.0", "regular list"),
        (LAST_V, None, "regular list"),
        (
            LAST_V.replace(".1.", ".2.").replace("cachev", "cachek"),
            1,
            "layer that this model lacks",
        ),
    ],
)
def test_a_bad_scale_is_named_with_the_fix(
    tiny_model, tiny_head, tiny_scales, tmp_path, key, value, problem
):
    contents = json.loads(tiny_scales[INT8].read_text())
    contents["scales"][key] = value
    if value == "drop":
        del contents["scales"][key]
    (tmp_path / "bad.json").write_text(json.dumps(contents))
    options = {"speculative_config": fixed_drafts(1, tiny_head)}
    with pytest.raises(InputError, match=problem) as error:
        found(tiny_model, kv_cache_scales=tmp_path / "bad.json", **options)
    assert key in str(error.value)
    assert f"fastdeploy-mtp calibrate --model {tiny_model}" in str(error.value)
    assert f'{{"model":"{tiny_head}"}}' in str(error.value)


@pytest.mark.parametrize(
    "declared,zero_points,problem",
    [
        ({"has_zero_point": True}, False, "lacks ernie.layers.0.*activation_zero_point"),
        ({"has_zero_point": False}, True, "holds ernie.layers.0.*activation_zero_point"),
        ({"is_channel_wise": True}, False, r"ernie.layers.0.*has shape \[2\]"),
    ],
)
def test_tensors_must_be_what_the_config_declares(model, declared, zero_points, problem):
    values = named(FASTDEPLOY)
    add_tensors(model, values | (zero_points_for(values) if zero_points else {}))
    with pytest.raises(InputError, match=problem):
        found(model, kv_cache_quant_type=INT8, quantization=declared)
    set_config(model, {"quantization": "mix_quant", "kv_cache_quant_type": INT8, **declared})
    with pytest.raises(InputError, match=problem):
        found(model)


@pytest.mark.parametrize(
    "options,problem",
    [
        ({"kv_cache_quant_type": INT8}, "no KV scales were found.*fastdeploy-mtp calibrate"),
        ({"kv_cache_quant_type": "int4_zp"}, "int4_zp"),
        ({"kv_cache_scales": "/absent.json"}, "cannot read /absent.json"),
        ({"kv_cache_scales": "x", "kv_cache_quant_type": "none"}, "is given"),
        ({"quantization": '{"kv_cache_quant_type": "block_wise_fp8"}'}, "block_wise_fp8"),
        ({"quantization": '{"dense_quant_type": "w4a8"}'}, "W4A8"),
        ({"quantization": '{"kv_cache_type": "int8"}'}, "kv_cache_type"),
        ({"quantization": '{"is_channel_wise": "yes"}'}, "is_channel_wise"),
        ({"quantization": "{int8}"}, "quantization: JSON"),
        ({"quantization": {"kv_cache_quant_type": INT8}, "kv_cache_quant_type": FP8}, "asks for"),
    ],
)
def test_bad_options(tiny_model, options, problem):
    with pytest.raises(InputError, match=problem):
        found(tiny_model, **options)


def test_our_scales_are_only_for_their_weights_version_and_head(tiny_model, tiny_scales, tmp_path):
    other = tiny.write_model(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="other weights"):
        found(other, kv_cache_scales=tiny_scales[INT8])
    contents = json.loads(tiny_scales[INT8].read_text())
    (tmp_path / "newer.json").write_text(json.dumps(contents | {"format_version": 2}))
    with pytest.raises(InputError, match="format_version 2"):
        found(tiny_model, kv_cache_scales=tmp_path / "newer.json")
    (tmp_path / "short.json").write_text(json.dumps(contents | {"max_model_len": 100}))
    assert "100 positions" in found(tiny_model, kv_cache_scales=tmp_path / "short.json").warnings[0]


def test_scales_made_with_another_head_are_refused(tiny_model, tiny_head, tiny_scales, tmp_path):
    head = shutil.copytree(tiny_head, tmp_path / "head")
    name = "layer.self_attn.k_proj.weight_scale"
    add_tensors(head, {name: 2 * load_file(head / "model.safetensors")[name]})
    options = {"kv_cache_scales": tiny_scales[INT8], "speculative_config": fixed_drafts(1, head)}
    with pytest.raises(InputError, match="another MTP head"):
        found(tiny_model, **options)


def test_a_users_scales_outlive_the_bundled_head_that_they_were_made_with(tmp_path):
    contents = json.loads((BUNDLED_SCALES / "SmolLM2-135M-Instruct.int8.json").read_text())
    contents["scales"] |= {HEAD_K: 7, LAST_V: 7}
    (tmp_path / "old.json").write_text(json.dumps(contents | {"head_fingerprint": "older"}))
    scales = found(tiny.SMOLLM2, kv_cache_scales=tmp_path / "old.json")
    assert (scales.by_layer["model.layers.1"].steps[1] == 7).all()
    assert np.array_equal(
        scales.by_layer["layer"].steps,
        found(tiny.SMOLLM2, kv_cache_quant_type=INT8).by_layer["layer"].steps,
    )


def test_a_relative_path_reaches_the_worker_and_errors_come_back(
    tiny_model, tiny_scales, monkeypatch
):
    monkeypatch.chdir(tiny_scales[FP8].parent)
    with LLM(tiny_model, kv_cache_scales=FP8) as llm:
        assert len(run(llm, "Hi", max_tokens=3, ignore_eos=True).outputs.token_ids) == 3
        assert llm.kv_cache_stats().quant_type == FP8
    with pytest.raises(InputError, match="are for float8_e4m3fn, not int8"):
        LLM(tiny_model, kv_cache_scales=FP8, kv_cache_quant_type=INT8)


def test_far_too_tight_scales_are_reported_at_once(caplog):
    watch = ClipWatch()
    watch.update(Clipping(200_000, 400))
    assert not caplog.messages
    watch.update(Clipping(400_000, 100_000))
    assert "25.00% of recent KV values were clipped" in caplog.text


def test_our_file_without_any_of_its_zero_points_is_refused(tiny_scales, tmp_path):
    contents = json.loads(tiny_scales[INT8].read_text())
    contents["scales"] = {k: v for k, v in contents["scales"].items() if "zero_point" not in k}
    (tmp_path / "cut.json").write_text(json.dumps(contents))
    with pytest.raises(InputError, match="activation_zero_point is missing"):
        read_scales(tmp_path / "cut.json")
