"""A folder saved by other software gives the stock output, or an error that names the cause."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fastdeploy_mtp import LLM, InputError, SamplingParams
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.stored_tensor import DTYPES
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader.hub import locate
from tests import tiny
from tests.support import InProcess, edit_json, fixed_drafts, run

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path, tiny_model):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")


def logprobs(folder):
    engine = InProcess(folder)
    engine.finish(Request(0, list(range(30)), Sampling(5, num_logprobs=2)))
    return engine.logprobs(0)


def shard(folder, index=True):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def as_dtype(dtype):
    return lambda w: w.update({name: value.astype(dtype) for name, value in w.items()})


LAYOUTS = {
    "sharded": shard,
    "sharded without an index": lambda folder: shard(folder, index=False),
    "fp32": lambda folder: edit_weights(folder, as_dtype(np.float32)),
    "tied and stored": lambda folder: edit_weights(
        folder, lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"]})
    ),
    "tied under the other name": lambda folder: edit_weights(
        folder, lambda w: w.update({"lm_head.weight": w.pop("model.embed_tokens.weight")})
    ),
    "stored frequencies": lambda folder: edit_weights(
        folder, lambda w: w.update({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(6)})
    ),
    "a window as wide as the context": lambda folder: edit_json(
        folder / "config.json", use_sliding_window=True, sliding_window=512
    ),
    "nulls": lambda folder: edit_json(folder / "config.json", head_dim=None, rope_scaling=None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_keep_the_output_and_the_fingerprint(tiny_model, folder, layout):
    LAYOUTS[layout](folder)
    assert logprobs(folder) == logprobs(tiny_model)
    assert Checkpoint.open(folder).fingerprint() == Checkpoint.open(tiny_model).fingerprint()


def test_fp16_weights(tiny_model, folder):
    edit_weights(folder, as_dtype(np.float16))  # The smallest weights lose bits.
    for ours, stock in zip(logprobs(folder), logprobs(tiny_model), strict=True):
        assert (ours.token_id, ours.logprob) == (
            stock.token_id,
            pytest.approx(stock.logprob, abs=0.02),
        )


@pytest.mark.slow
def test_smollm2_as_newer_software_or_a_windows_editor_saves_it(tmp_path, plain):
    for path in locate(tiny.SMOLLM2).iterdir():
        if path.suffix == ".json":
            shutil.copyfile(path, tmp_path / path.name)
        elif path.suffix == ".safetensors":
            (tmp_path / path.name).symlink_to(path.resolve())
    template = json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"]
    (tmp_path / "chat_template.jinja").write_text(template + "\n")
    edit_json(tmp_path / "tokenizer_config.json", chat_template="drop")
    rope = {"rope_type": "default", "rope_theta": 100000}
    edit_json(
        tmp_path / "config.json", rope_theta="drop", rope_scaling="drop", rope_parameters=rope
    )
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, 30], do_sample=False)
    truncation = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit_json(tmp_path / "tokenizer.json", truncation=truncation)
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")

    messages = [{"role": "user", "content": "Tell me about the sea. " * 50}]
    options = {"max_tokens": 60, "logprobs": 1}
    [stock] = plain.chat(messages, SamplingParams(temperature=0, ignore_eos=True, **options), False)
    with LLM(tmp_path) as llm:
        [lifted] = llm.chat(messages, SamplingParams(ignore_eos=True, **options), False)
        [stopped] = llm.chat(messages, SamplingParams(**options), False)
    assert lifted.prompt_token_ids == stock.prompt_token_ids
    assert lifted.outputs == stock.outputs
    assert lifted.metrics.num_accepted_tokens > 0
    first_period = stock.outputs.token_ids.index(30)
    assert stopped.outputs.token_ids == stock.outputs.token_ids[: first_period + 1]


@pytest.mark.parametrize(
    "changes,named",
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 3}}, "AWQ"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "BITSANDBYTES"),
        ({"quantization_config": {"quantization": "mix_quant", "moe_quant_type": "w4a8"}}, "W4A8"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn' needs a factor"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"hidden_size": "drop"}, "hidden_size"),
        ({"vocab_size": "many"}, "vocab_size"),
    ],
)
def test_unsupported_configs_are_named(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InputError, match=rf"config\.json.*{named}"):
        LLM(folder)


@pytest.mark.parametrize(
    "change,named",
    [
        (lambda w: w.pop(UP), f"lack the tensor {UP}"),
        (lambda w: w.update({UP: w[UP][:5]}), rf"{UP} in .*model.safetensors has shape"),
        (lambda w: w.update({UP: w[UP].astype(np.int8)}), rf"{UP} in .* is I8"),
        (lambda w: w[UP].put(7, np.nan), rf"{UP} in .* holds NaN"),
        (lambda w: w.update({"model.extra": w[UP]}), r"model.safetensors holds model.extra"),
        (lambda w: w.update({"model.up_proj.qweight": w.pop(UP)}), "qweight .* is packed"),
    ],
)
def test_wrong_tensors_are_named(folder, change, named):
    edit_weights(folder, change)
    with pytest.raises(InputError, match=named):
        InProcess(folder)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn"])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_one_weight_that_is_not_finite_is_named(tmp_path, dtype, value):
    limit = float(ml_dtypes.finfo(dtype).max)
    good = np.tile(np.array([limit, -limit, -0.0], dtype), (100_000, 1))
    bad = good.copy()
    bad[-1, -1] = value
    save_file({"good": good, "bad": bad}, tmp_path / "model.safetensors")
    checkpoint = Checkpoint.open(tmp_path)
    checkpoint.tensor("good", *good.shape, dtypes=tuple(DTYPES))
    word = "NaN" if np.isnan(bad[-1, -1]) else "infinity"
    with pytest.raises(InputError, match=rf"bad in .*model\.safetensors holds {word}"):
        checkpoint.tensor("bad", *good.shape, dtypes=tuple(DTYPES))


def test_logprobs_are_valid_json_after_an_overflow(folder):
    edit_weights(folder, lambda w: w["model.norm.weight"].fill(3e38))
    json.dumps([vars(each) for each in logprobs(folder)], allow_nan=False)


def test_a_shard_cut_short_is_named_through_the_processes(folder):
    shard(folder)
    damaged = folder / "model-1.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"model-1\.safetensors"):
        LLM(folder)


@pytest.mark.parametrize("file,named", [("m.gguf", "GGUF"), ("adapter_config.json", "LoRA")])
def test_other_kinds_of_folder_are_named(tmp_path, file, named):
    (tmp_path / file).write_text("{}")
    with pytest.raises(InputError, match=named):
        LLM(tmp_path)


@pytest.mark.parametrize(
    "options,named",
    [
        ({"quantization": "w4a8"}, "w4a8"),
        ({"max_num_seq": 4}, "Did you mean 'max_num_seqs'"),
        ({"max_num_seqs": "4"}, "max_num_seqs"),
        ({"block_size": 10}, "multiple of 16"),
        ({"speculative_config": "{"}, "not valid JSON"),
        ({"speculative_config": {"method": "eagle"}}, "eagle"),
        ({"speculative_config": {"num_steps": 2}}, "num_steps"),
        ({"speculative_config": {"method": "mtp"}}, "train-mtp"),
        ({"max_model_len": 513}, "max_position_embeddings"),
        ({"backend": "tpu"}, "tpu"),
        ({"backend": "gpu"}, "Did you mean 'cuda'"),
        ({"cpu_isa": "sse"}, "sse"),
        ({"num_gpu_blocks_override": 10**9}, "MiB is available"),
    ],
)
def test_bad_options_are_named(tiny_model, options, named):
    with pytest.raises(InputError, match=named):
        InProcess(tiny_model, **options)


def test_a_head_for_other_weights_warns_and_changes_nothing(tmp_path, tiny_head, caplog):
    tuned = tiny.write_model(tmp_path, seed=5)
    with LLM(tuned, speculative_config=fixed_drafts(2, tiny_head)) as llm:
        result = run(llm, "abc", max_tokens=9)
    assert "trained for other weights" in caplog.text
    assert result.metrics.num_draft_tokens > 0
    engine = InProcess(tuned)
    engine.finish(Request(0, result.prompt_token_ids, Sampling(9)))
    assert result.outputs.token_ids == engine.tokens(0)


def test_bad_heads_are_refused(tmp_path, tiny_model, tiny_head):
    head = shutil.copytree(tiny_head, tmp_path / "head")
    with pytest.raises(InputError, match="hidden size"):
        InProcess(tiny.write_model(tmp_path / "wider", "qwen2"), speculative_config={"model": head})
    edit_weights(head, lambda w: w.update({"h_norm.weight": w.pop("hidden_norm.weight")}))
    with pytest.raises(InputError, match=r"hidden_norm\.weight"):
        InProcess(tiny_model, speculative_config={"model": head})
    edit_json(head / "config.json", format_version=3)
    with pytest.raises(InputError, match="format_version 3"):
        InProcess(tiny_model, speculative_config={"model": head})
