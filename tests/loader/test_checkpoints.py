"""Paddle's layouts, FP8 weights, and what loading tells the user."""

import json
import os
import pickle

import ml_dtypes
import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

from fastdeploy_mtp import LLM, InputError
from fastdeploy_mtp.backend.block_codes import dequantize
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader import model_loader
from fastdeploy_mtp.loader.hub import _is_complete
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.loader.paddle_layout import open_checkpoint
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp_backends.cpu import CpuBackend
from tests import tiny
from tests.oracles import errors
from tests.support import InProcess, edit_json, fixed_drafts, run

PDPARAMS = "paddlenlp-qwen2-pdparams"


def take_weights(folder):
    weights = {}
    for path in folder.glob("model*.safetensors*"):
        weights |= load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    return weights


def outcome(folder, **options):
    engine = InProcess(folder, **{"speculative_config": fixed_drafts(2), **options})
    engine.finish(Request(0, list(range(30)), Sampling(12, num_logprobs=2)))
    return engine.logprobs(0), engine.drafts[0]


@pytest.mark.parametrize("name", [PDPARAMS, "paddlenlp-llama-fused"])
def test_logits_are_paddlenlps(tmp_path, name):
    model = tiny.copy_saved_model(tmp_path, name)
    runner = InProcess(model, backend="portable").runner
    assert errors(runner, np.load(model / "expected.npz"), "causal").max() < 3e-4
    with LLM(model) as llm:
        assert len(run(llm, "abc", max_tokens=5, ignore_eos=True).outputs.token_ids) == 5


def as_ernie_saves(weights):
    """Projections are fused and [in, out], and the root is `ernie`."""
    fusions = {"q_proj": ("qkv_proj", "q", "k", "v"), "gate_proj": ("up_gate_proj", "gate", "up")}
    for first, (fused, *parts) in fusions.items():
        for name in [each for each in weights if f".{first}." in each]:
            taken = [weights.pop(name.replace(first, f"{part}_proj")) for part in parts]
            weights[name.replace(first, fused)] = np.concatenate(taken)
    return {
        name.replace("model.", "ernie.", 1): (
            value.T.copy() if name.endswith("weight") and "embed" not in name else value
        )
        for name, value in weights.items()
    }


@pytest.mark.parametrize("form", ["safetensors", "pdparams"])
def test_fastdeploys_layout_with_its_mtp_folder(tmp_path, form):
    model = tiny.copy_saved_model(tmp_path, "ernie4_5_moe")
    expected, fingerprint = outcome(model), ModelFiles(EngineConfig(str(model))).fingerprint
    weights = as_ernie_saves(take_weights(model))
    (model / "mtp").mkdir()
    (model / "mtp/config.json").write_text('{"architectures": ["Ernie4_5_MTPForCausalLM"]}')
    for folder in (model, model / "mtp"):
        own = {
            k: v.view(np.uint16) for k, v in weights.items() if ("mtp" in k) == (folder != model)
        }
        if form == "safetensors":
            save_file(own, folder / "model-00001-of-00001.safetensors")
        else:
            tensors = {name: paddle.to_tensor(value) for name, value in own.items()}
            paddle.save(tensors, str(folder / "model_state.pdparams"))
    assert outcome(model) == expected
    assert outcome(model, speculative_config=fixed_drafts(2, model / "mtp")) == expected
    assert ModelFiles(EngineConfig(str(model))).fingerprint == fingerprint


def test_copies_and_later_mtp_layers_are_passed_over(tmp_path):
    model = tiny.copy_saved_model(tmp_path, "glm4_moe")
    expected, weights = outcome(model), take_weights(model)
    weights["model.layers.2.embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    weights["model.layers.2.shared_head.head.weight"] = weights["lm_head.weight"]
    weights["model.layers.3.enorm.weight"] = weights["model.norm.weight"]
    save_file(weights, model / "model.safetensors")
    with pytest.raises(InputError, match=r"layers\.3\.enorm"):
        outcome(model)
    edit_json(model / "config.json", num_mtp_layers="drop", num_nextn_predict_layers=2)
    assert outcome(model) == expected
    assert outcome(model, speculative_config=fixed_drafts(2, model)) == expected


def test_a_dropped_mtp_layer_is_mentioned_and_can_be_borrowed(tmp_path):
    original = tiny.copy_saved_model(tmp_path, "glm4_moe")
    tuned = tiny.copy_saved_model(tmp_path / "tuned", "glm4_moe")
    (tuned / "model-main.safetensors").rename(tuned / "model.safetensors")
    assert "declares an MTP layer" in InProcess(tuned).ready.warnings[0]
    assert outcome(tuned, speculative_config=fixed_drafts(2, original)) == outcome(original)


@pytest.mark.parametrize("name", ["glm4_moe", "ernie4_5_moe"])
def test_the_mtp_shard_is_needed_only_to_draft_with_it(tmp_path, name):
    original = tiny.copy_saved_model(tmp_path, name)
    model = tiny.copy_saved_model(tmp_path / "partial", name)
    (model / "model-mtp.safetensors").unlink()
    expected, _ = outcome(original)
    for speculative in ({"method": "none"}, {"method": "suffix"}, fixed_drafts(2, original)):
        assert outcome(model, speculative_config=speculative)[0] == expected
    with pytest.raises(InputError, match=r"model-mtp\.safetensors is missing.*suffix"):
        InProcess(model)
    (model / "model-main.safetensors").unlink()
    with pytest.raises(InputError, match=r"model-main\.safetensors is missing"):
        InProcess(model, speculative_config={"method": "none"})


def test_ernies_own_configs_leave_out_what_the_model_lacks(tmp_path):
    """Such a model has no shared experts, and an LM head of its own."""
    model = tiny.copy_saved_model(tmp_path, "ernie4_5_moe")
    weights = {k: v for k, v in take_weights(model).items() if "shared_experts" not in k}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"][::-1].copy()
    save_file(weights, model / "model.safetensors")
    edit_json(model / "config.json", moe_num_shared_experts=0, tie_word_embeddings=False)
    expected = outcome(model)
    save_file(as_ernie_saves(weights), model / "model.safetensors")
    edit_json(model / "config.json", moe_num_shared_experts="drop", tie_word_embeddings="drop")
    assert outcome(model) == expected


def test_a_part_of_a_download_is_not_taken_for_the_whole(tmp_path):
    model = tiny.copy_saved_model(tmp_path, "mimo")
    assert _is_complete(model)
    (model / "mtp").mkdir()
    assert not _is_complete(model)
    (model / "mtp").rmdir()
    (model / "model.safetensors.index.json").unlink()
    assert not _is_complete(model)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_code_is_not_run(tmp_path):
    model = tiny.copy_saved_model(tmp_path, PDPARAMS)
    (model / "model_state.pdparams").write_bytes(pickle.dumps({"w": Trap(tmp_path / "sprung")}))
    with pytest.raises(InputError, match=r"model_state\.pdparams.*mkdir"):
        InProcess(model)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    "damage,named",
    [
        (lambda data: data[:20_000], "cut short"),
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<html>", "not a pickle"),
        (lambda data: pickle.dumps(pickle.loads(data), 2), "protocol 2"),
        (lambda data: pickle.dumps({"step": 3}), "step is not an array"),
    ],
)
def test_damaged_pdparams_are_named(tmp_path, damage, named):
    path = tiny.copy_saved_model(tmp_path, PDPARAMS) / "model_state.pdparams"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=rf"model_state\.pdparams.*{named}"):
        InProcess(path.parent)


def compressed(**weights):
    group = {"weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    "block,suffix,settings",
    [
        ((16, 12), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [16, 12]}),
        ((16, 16), "_scale", compressed(strategy="block", block_structure=[16, 16])),
        ((1, 999), "_scale", compressed(strategy="channel")),
        ((999, 999), "_scale", {"quant_method": "fp8", "activation_scheme": "static"}),
        ((999, 999), "_scale", {"quant_method": "modelopt", "quant_algo": "FP8"}),
        ((1, 999), "_scale", {"quantization": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}),
    ],
)
def test_fp8_weights_keep_their_codes_or_become_wint8(tmp_path, block, suffix, settings):
    model = tiny.copy_saved_model(tmp_path, "deepseek_v3")
    stored, rng = take_weights(model), np.random.default_rng(0)
    restored = dict(stored)
    for name in [each for each in stored if "_proj" in each and "eh_proj" not in each]:
        rows, columns = (
            np.arange(n) // size for n, size in zip(stored[name].shape, block, strict=True)
        )
        scales = rng.uniform(0.005, 0.02, (rows[-1] + 1, columns[-1] + 1)).astype(np.float32)
        factors = scales[rows][:, columns]
        stored[name] = (stored[name] / factors).astype(ml_dtypes.float8_e4m3fn)
        stored[name + suffix] = scales.reshape(()) if min(block) == 999 else scales
        stored[name.replace("weight", "input_scale")] = np.ones(1, np.float32)
        restored[name] = stored[name].astype(np.float32) * factors
    save_file(restored, model / "model.safetensors")
    expected = outcome(model, quantization="wint8")
    save_file(stored, model / "model.safetensors")
    if "quant_method" in settings:
        edit_json(model / "config.json", quantization_config=settings)
    else:
        (model / "hf_quant_config.json").write_text(json.dumps(settings))
    assert outcome(model, quantization="wint8") == expected
    checkpoint = open_checkpoint(model, read_model_config(model))
    kept = dequantize(checkpoint.packed(name, *stored[name].shape))
    np.testing.assert_allclose(kept, restored[name], rtol=2e-5)
    assert "FP8 weights as published" in InProcess(model).ready.summary

    del stored[name + suffix]
    save_file(stored, model / "model.safetensors")
    with pytest.raises(InputError, match=f"lack the tensor {name}_scale"):
        outcome(model)


def test_a_model_that_cannot_fit_is_refused_before_loading(monkeypatch):
    monkeypatch.setattr(CpuBackend, "available_memory", lambda _: 200 << 20)
    monkeypatch.setattr(CpuBackend, "matrix", None)
    with pytest.raises(InputError, match=r"need 26\d MiB, .* 200 MiB available.*wint8.* 13\d MiB"):
        InProcess(tiny.SMOLLM2)
    monkeypatch.setattr(CpuBackend, "available_memory", lambda _: 100 << 20)
    with pytest.raises(
        InputError, match=r"available\. With quantization wint4 they need \d\d MiB$"
    ):
        InProcess(tiny.SMOLLM2, quantization="wint8")


def test_a_slow_load_shows_progress(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(model_loader, "_QUIET_SECONDS", 0)
    InProcess(tiny_model)
    assert "loading: 100%" in capsys.readouterr().err
