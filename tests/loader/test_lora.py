"""LoRA adapters that PEFT saved. See reference/record_adapters.py."""

import dataclasses
import json
import random
import shutil
import tracemalloc

import ml_dtypes
import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

from fastdeploy_mtp import LLM, InputError
from fastdeploy_mtp.config import INT8, EngineConfig
from fastdeploy_mtp.distributed.remote_worker import as_seen_here
from fastdeploy_mtp.loader import mtp_heads
from fastdeploy_mtp.loader.model_files import ModelFiles, with_local_folders
from fastdeploy_mtp.loader.model_source import find_model
from fastdeploy_mtp_backends.portable.weights import pack
from tests import tiny
from tests.loader.mock_hub import COMMIT, NAME
from tests.loader.test_downloads import hub  # noqa: F401
from tests.oracles import errors
from tests.support import InProcess, edit_json, fixed_drafts, run

ADAPTERS = tiny.SAVED_MODELS.parent / "adapters"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q_PROJ = "model.layers.0.self_attn.q_proj"
PLAIN = {"speculative_config": {"method": "none"}, "max_model_len": 64}


def copy_adapter(folder, name="qwen3.patterns"):
    base = tiny.copy_saved_model(folder, name.partition(".")[0])
    adapter = shutil.copytree(ADAPTERS / name, folder / name)
    edit_json(adapter / CONFIG, base_model_name_or_path=str(base))
    return adapter, base


def write_adapter(folder, base, module=Q_PROJ, others=None, **settings):
    """Returns what it adds to the module's weight."""
    outputs, inputs = files_of(base).checkpoint.tensors[f"{module}.weight"].shape
    rng = np.random.default_rng(0)
    a, b = (rng.normal(0, 0.1, shape).astype("f4") for shape in ((8, inputs), (outputs, 8)))
    tensors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b, **(others or {})}
    folder.mkdir(exist_ok=True)
    save_file({f"base_model.model.{k}": v for k, v in tensors.items()}, folder / WEIGHTS)
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(base), **settings}
    (folder / CONFIG).write_text(json.dumps(settings))
    return b @ a


def files_of(model, **options):
    return ModelFiles(EngineConfig.from_options({"model": model, **options}))


@pytest.mark.parametrize("name", sorted(each.name for each in ADAPTERS.iterdir()))
def test_logits_are_those_of_peft(tmp_path, name, monkeypatch):
    def unrounded(weight, *rest):
        """Rounding the merged weights to bf16 would hide small mistakes."""
        values = paddle.to_tensor(np.ascontiguousarray(weight, np.float32))
        return dataclasses.replace(pack(weight, *rest), values=values)

    monkeypatch.setattr("fastdeploy_mtp_backends.portable.adapter.pack", unrounded)
    adapter, base = copy_adapter(tmp_path, name)
    engine = InProcess(adapter, backend="portable", **PLAIN)
    assert errors(engine.runner, np.load(adapter / "expected.npz"), "causal").max() < 3e-4
    assert f"LoRA adapter merged into {base.name}" in engine.ready.summary


@pytest.mark.parametrize("name", ["qwen3.tokens", "qwen3.resized", "qwen3.tied-saved"])
def test_tied_tables_stay_one(tmp_path, name):
    assert files_of(copy_adapter(tmp_path, name)[0]).config.tie_word_embeddings


def test_a_folder_with_both_is_merged(tmp_path):
    adapter, base = copy_adapter(tmp_path)
    merged, plain = files_of(adapter).fingerprint, files_of(base).fingerprint
    edit_json(adapter / CONFIG, base_model_name_or_path="/gone")
    shutil.copy(adapter / CONFIG, base)
    assert files_of(base).fingerprint == plain != merged
    assert f"no {WEIGHTS}" in next(files_of(base).head_warnings())
    shutil.copy(adapter / WEIGHTS, base)
    assert files_of(base).fingerprint == merged
    edit_json(base / CONFIG, lora_alpha=4)
    assert files_of(base).fingerprint not in (plain, merged)


def test_a_base_that_cannot_be_loaded_gets_advice(tmp_path):
    adapter, base = copy_adapter(tmp_path)
    original = shutil.copytree(base, tmp_path / "original")
    edit_json(base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    shutil.copy(base / "config.json", adapter)
    with pytest.raises(InputError, match=r"cannot load the base.*BITSANDBYTES.*--base-model"):
        LLM(adapter)
    shutil.rmtree(base)
    with pytest.raises(InputError, match=r"does not exist.*--base-model"):
        LLM(adapter)
    assert files_of(adapter, base_model=str(original)).folder == original
    with pytest.raises(InputError, match="is not one"):
        files_of(original, base_model=str(original))
    with pytest.raises(InputError, match="holds a LoRA adapter"):
        files_of(adapter, base_model=str(adapter))


@pytest.mark.parametrize(
    "settings,named",
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        *(({"init_lora_weights": x}, x) for x in ("pissa_niter_4", "olora", "loftq", "corda")),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"use_newer": True}, "use_newer"),
        ({"revision": "v2"}, "revision 'v2'"),
        ({"r": 5}, "rank 5"),
        ({"rank_pattern": {"(": 1}}, "regular expression"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj"]}, "not among target_modules"),
    ],
)
def test_refusals(tmp_path, settings, named):
    adapter, _ = copy_adapter(tmp_path)
    edit_json(adapter / CONFIG, **settings)
    with pytest.raises(InputError, match=named):
        files_of(adapter)


@pytest.mark.parametrize(
    "name,values,named",
    [
        ("score.weight", np.ones((2, 2)), "score.weight, which the base"),
        ("model.visual.norm.weight", np.ones(2), "which the base"),
        ("model.norm.weight", np.ones(3), "Is this the adapter's base"),
        (f"{Q_PROJ}.lora_A.weight", np.ones((8, 3)), "Is this the adapter's base"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, tiny_model, name, values, named):
    write_adapter(tmp_path, tiny_model, others={name: values.astype("f4")})
    with pytest.raises(InputError, match=named):
        files_of(tmp_path)


def test_damaged_copies_load_whole_or_get_one_line(tmp_path):
    rng, junk = random.Random(0), [None, -1, 0, 1e99, "", "(", [], [None], {"a": "b"}, [999], True]
    for name in ("phi3.dora", "qwen3.resized-tokens", "qwen2-window.biases", "qwen3_5.fused"):
        adapter, _ = copy_adapter(tmp_path, name)
        for _ in range(40):
            data, settings = (adapter / WEIGHTS).read_bytes(), (adapter / CONFIG).read_text()
            tensors = load_file(adapter / WEIGHTS)
            key = rng.choice(sorted(each for each in tensors if "lora_" in each))
            tensor = tensors.pop(key)
            damage = rng.choice(["cut", "header", "setting", "drop", "shape", "nan"])
            if damage == "cut":
                (adapter / WEIGHTS).write_bytes(data[: rng.randrange(len(data))])
            elif damage == "header":
                at = rng.randrange(int.from_bytes(data[:8], "little"))
                (adapter / WEIGHTS).write_bytes(data[:at] + rng.randbytes(1) + data[at + 1 :])
            elif damage == "setting":
                keys = sorted(json.loads(settings).keys() - {"base_model_name_or_path"})
                edit_json(adapter / CONFIG, **{rng.choice(keys): rng.choice(junk)})
            else:
                shapes = [tensor[1:], tensor[..., 1:], tensor[None, None, :1]]
                changed = {"shape": rng.choice(shapes), "nan": np.full_like(tensor, np.nan)}
                tensors |= {key: changed[damage].copy()} if damage in changed else {}
                save_file(tensors, adapter / WEIGHTS)
            try:
                checkpoint = files_of(adapter).checkpoint
            except InputError as error:
                assert "\n" not in str(error)
            else:
                assert damage in ("header", "setting") or "visual" in key, (damage, key)
                assert all(each.read().shape == each.shape for each in checkpoint.tensors.values())
            (adapter / WEIGHTS).write_bytes(data)
            (adapter / CONFIG).write_text(settings)


def test_an_fp8_base_is_scaled_first(tmp_path):
    base, name = tiny.copy_saved_model(tmp_path, "qwen3"), f"{Q_PROJ}.weight"
    stored = load_file(base / "model.safetensors")
    stored[name] = (stored[name].astype("f4") * 64).astype(ml_dtypes.float8_e4m3fn)
    save_file(stored | {f"{name}_scale": np.array([1 / 64], "f4")}, base / "model.safetensors")
    expected = stored[name].astype("f4") / 64 + write_adapter(tmp_path / "adapter", base)
    checkpoint = files_of(tmp_path / "adapter").checkpoint
    assert np.allclose(checkpoint.weight(name, *expected.shape), expected, atol=1e-6)
    assert f"{name}_scale" not in checkpoint.tensors


def test_a_gptq_base_loses_only_the_codes_that_change(tmp_path):
    """AutoGPTQ gave every projection a bias of zeros, which this model does not use."""
    write_adapter(tmp_path, tiny.REFERENCE / "quantized/gptq-desc_act")
    ready = InProcess(tmp_path, **PLAIN).ready
    [warning] = ready.warnings
    assert "4-bit weights as published" in ready.summary
    assert "changes 1 of" in warning and "bf16" in warning


@pytest.mark.parametrize("name", ["mistral3.transposed", "qwen3_5.fused", "qwen3.patterns"])
def test_a_gguf_base_needs_no_encoder(name):
    base = tiny.REFERENCE / "gguf" / f"{name.partition('.')[0]}.gguf"
    engine = InProcess(ADAPTERS / name, base_model=str(base), backend="portable", **PLAIN)
    assert errors(engine.runner, np.load(ADAPTERS / name / "expected.npz"), "causal").mean() < 0.02


def test_a_merge_holds_one_tensor(tmp_path):
    base = tiny.write_model(tmp_path / "base", intermediate_size=8192)
    size = write_adapter(tmp_path, base, module := "model.layers.0.mlp.up_proj").size
    tensor = files_of(tmp_path).checkpoint.tensors[f"{module}.weight"]
    tracemalloc.start()
    tensor.read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * 4 * size


def test_the_base_s_mtp_layer_drafts(tmp_path):
    assert files_of(copy_adapter(tmp_path, "deepseek_v3.latent")[0]).head


@pytest.mark.slow
def test_the_base_s_head_drafts_but_its_scales_do_not_serve(
    tmp_path, tiny_model, tiny_head, tiny_scales, monkeypatch
):
    head = shutil.copytree(tiny_head, tmp_path / "heads" / "tiny")
    monkeypatch.setattr(mtp_heads, "BUNDLED_HEADS", head.parent)
    stored = load_file(tiny_model / "model.safetensors")
    tables = [name for name in stored if "embed_tokens" in name or "lm_head" in name]
    grown = {name: np.concatenate([stored[name], stored[name][:5]]) for name in tables}
    for others in (None, grown):
        write_adapter(adapter := tmp_path / "adapter", tiny_model, others=others)
        assert (
            "bundled head" in InProcess(adapter, speculative_config=fixed_drafts(2)).ready.summary
        )
        with pytest.raises(InputError, match="made for other weights"):
            InProcess(adapter, kv_cache_scales=tiny_scales[INT8])


def test_the_adapter_s_own_files_win(tmp_path):
    adapter, base = copy_adapter(tmp_path)
    source = find_model(EngineConfig(str(adapter)))
    assert source.tokenizer_folder == source.template_folder == source.generation_folder == base
    (tiny.write_tokenizer(adapter) / "tokenizer_config.json").write_text("{}")
    assert (source.tokenizer_folder, source.template_folder) == (adapter, base)
    (adapter / "chat_template.jinja").write_text("x")
    (adapter / "generation_config.json").write_text("{}")
    assert source.template_folder == source.generation_folder == adapter


@pytest.mark.slow
def test_a_split_engine_finds_a_relative_base(tmp_path, monkeypatch):
    adapter, base = copy_adapter(tmp_path, "qwen3.resized")
    monkeypatch.chdir(tmp_path)
    edit_json(adapter / CONFIG, base_model_name_or_path=base.name)
    (adapter / "chat_template.jinja").write_text("abc")
    (adapter / "generation_config.json").write_text('{"max_new_tokens": 3, "do_sample": false}')
    outputs = []
    for stages in (1, 2):
        with LLM(adapter.name, pipeline_parallel_size=stages) as llm:
            [result] = llm.chat([{"role": "user", "content": "Hi"}], use_tqdm=False)
            assert len(result.prompt_token_ids) == len(result.outputs.token_ids) == 3
            outputs.append(run(llm, "one two", temperature=0, max_tokens=8).outputs.token_ids)
    assert outputs[0] == outputs[1]


def test_another_machine_downloads_the_base_at_its_revision(hub, tmp_path, tiny_model):  # noqa: F811
    write_adapter(tmp_path, tiny_model, base_model_name_or_path=NAME, revision="v2")
    local = with_local_folders(EngineConfig(str(tmp_path)))
    expected = ModelFiles(local).fingerprint
    shutil.rmtree(tmp_path / "cache")
    assert ModelFiles(as_seen_here(local)).fingerprint == expected
    [ref] = (tmp_path / "cache").glob("*/refs/*")
    assert (ref.name, ref.read_text()) == ("v2", COMMIT)


@pytest.mark.parametrize("holds_base", [False, True])
def test_an_adapter_on_the_hub(hub, tmp_path, tiny_model, holds_base):  # noqa: F811
    write_adapter(adapter := tmp_path / "adapter", tiny_model)
    hub.files = hub.files if holds_base else {"config.json": b"{}"}
    hub.publish(adapter)
    source = find_model(config := EngineConfig(NAME), weights=False)
    assert source.base == (source.folder if holds_base else tiny_model)
    hub.downloaded.clear()
    assert ModelFiles(config).fingerprint == files_of(adapter).fingerprint
    assert not hub.downloaded
