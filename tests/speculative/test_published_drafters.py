"""EAGLE-3 and DFlash, against their own libraries' logits. See reference/record_drafters.py."""

import json
import pickle
import random
import shutil
import zipfile

import numpy as np
import pytest

from fastdeploy_mtp import InputError
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader import model_loader
from fastdeploy_mtp.quantization.settings import BF16
from tests.drafters import DEPTH, DRAFTERS, FORCED, LENGTHS, PROMPT, write_target
from tests.support import (
    NO_SUFFIX,
    InProcess,
    edit_json,
    in_a_fresh_process,
    set_costs,
    spy_on_draft_logits,
    write_rough_scales,
)
from tests.traffic import SOLO, check_random_traffic, random_request

NAMES = sorted(each.name for each in DRAFTERS.iterdir())


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"))


def chains(name):
    count = DEPTH if name.startswith("eagle3") else 4
    return {
        "model": DRAFTERS / name,
        "adaptive": False,
        "num_speculative_tokens": count,
    } | NO_SUFFIX


def first_logits(engine, name):
    """Of a batch of all the prompts. The bias makes every draft the token that was recorded."""
    found = spy_on_draft_logits(engine)
    for length in LENGTHS:
        engine.add(Request(length, PROMPT[:length], Sampling(9, logit_bias={FORCED: 100.0})))
    while not found:
        engine.step()
    expected = np.load(DRAFTERS / name / "expected.npy")
    ours = np.stack(found, 1) if name.startswith("eagle3") else found[0].reshape(expected.shape)
    return ours, expected


@pytest.mark.parametrize("name", NAMES)
def test_draft_logits(target, name, monkeypatch):
    ours, expected = first_logits(InProcess(target, speculative_config=chains(name)), name)
    assert np.median(np.abs(ours - expected)) < 0.03 * expected.std()
    monkeypatch.setattr(model_loader, "HEAD_PRECISION", BF16)
    engine = InProcess(target, speculative_config=chains(name), backend="portable", block_size=16)
    ours, expected = first_logits(engine, name)
    assert np.abs(ours - expected).max() < 2e-3


@pytest.mark.parametrize("name", NAMES)
def test_drafts_are_the_tokens_that_the_logits_stand_for(target, name):
    engine = InProcess(target, speculative_config=chains(name))
    found = spy_on_draft_logits(engine)
    engine.finish(Request(0, PROMPT, Sampling(9)))
    rows = np.concatenate(found[:DEPTH]) if name.startswith("eagle3") else found[0]
    columns, by_z_lab = rows.argmax(1), name in ("dflash", "dflash-scaled")
    assert engine.drafts[0][51] == (columns[1:] if by_z_lab else 1 + 3 * columns[:4]).tolist()


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_trees_chunks_and_prefix_hits_leave_the_drafters_cache_as_a_prefill_would(target, name):
    narrow = Sampling(60, temperature=3.0, logit_bias=dict.fromkeys((1, 4, 7), 40.0))
    drafts = {"model": DRAFTERS / name} | NO_SUFFIX
    warm = InProcess(target, speculative_config=drafts, block_size=16, max_num_batched_tokens=23)
    set_costs(warm, free_tokens=64)
    warm.finish(Request(0, PROMPT[:30], narrow))
    assert warm.branched > 5 and warm.accepted(0) > 10

    cold, logits = InProcess(target, speculative_config=chains(name)), []
    warm.runner.drafter.costs = None
    for engine in (warm, cold):
        found = spy_on_draft_logits(engine)
        engine.finish(Request(1, PROMPT[:30] + warm.tokens(0), Sampling(5)))
        logits.append(found[0])
    assert warm.deltas[1][0].num_cached_tokens == 80
    assert np.array_equal(*logits)


@pytest.mark.parametrize(
    "name,split",
    [
        ("eagle3", {}),
        ("dflash", {}),
        pytest.param("eagle3-speculators", {"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("dflash-speculators", {"pipeline_parallel_size": 3}, marks=pytest.mark.slow),
    ],
)
def test_exactness_in_random_traffic(target, tmp_path, name, split):
    write_rough_scales(scales := tmp_path / "scales.json", target, max_model_len=200)
    rng, common = random.Random(name), {"kv_cache_scales": scales, "max_model_len": 200}
    requests = [random_request(rng, number, [PROMPT * 3]) for number in range(60)]
    solo = InProcess(target, **common, **SOLO)
    for request in requests:
        solo.finish(request)
    sizes = {"block_size": 16, "num_gpu_blocks_override": 13, "max_num_batched_tokens": 45}
    drafts = {"model": DRAFTERS / name}
    busy = InProcess(target, **common, **sizes, **split, speculative_config=drafts, num_threads=1)
    try:
        set_costs(busy, free_tokens=64)
        check_random_traffic(rng, requests, solo, busy)
    finally:
        busy.close()
    assert busy.branched > 20 and busy.sources()[name.partition("-")[0]] > 20


def first_logits_with(target, name, options):
    sizes = {"num_gpu_blocks_override": 8, "max_num_batched_tokens": 66}
    engine = InProcess(target, speculative_config=chains(name), **options, **sizes)
    try:
        return first_logits(engine, name)
    finally:
        engine.close()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3", "dflash"])
@pytest.mark.parametrize("options", [{"tensor_parallel_size": 2}, {"backend": "cuda"}], ids=str)
def test_draft_logits_with_ranks_and_in_triton(target, name, options):
    ours, expected = in_a_fresh_process(first_logits_with, target, name, options)
    assert np.median(np.abs(ours - expected)) < 0.03 * expected.std()


def test_specforge_names_layers_by_their_outputs(target, tmp_path):
    folder = shutil.copytree(DRAFTERS / "eagle3", tmp_path / "head")
    edit_json(folder / "config.json", eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 3, 4]})
    engine = InProcess(target, speculative_config=chains("eagle3") | {"model": folder})
    ours, expected = first_logits(engine, "eagle3")
    assert np.median(np.abs(ours - expected)) < 0.03 * expected.std()


@pytest.mark.parametrize(
    "name,changes,options,message",
    [
        ("eagle3", {}, {"method": "dflash"}, 'an EAGLE-3 head, so the method must be "eagle3"'),
        ("eagle3", {}, {"quantization": "wint4"}, "only for a draft model"),
        ("eagle3", {"target_hidden_size": 64}, {}, r"\(259, 64\); this model has \(259, 72\)"),
        ("eagle3", {"num_hidden_layers": 2}, {}, "several layers"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 30]}, {}, "layers 0 to 7"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, {}, "'dflash2', which is not"),
        ("dflash", {"dflash_config": {}}, {}, "mask_token_id"),
        ("dflash-speculators", {"speculators_model_type": "dspark"}, {}, "'dspark', which is not"),
    ],
)
def test_what_cannot_draft_is_refused(target, tmp_path, name, changes, options, message):
    edit_json(shutil.copytree(DRAFTERS / name, tmp_path / name) / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        InProcess(target, speculative_config={"model": tmp_path / name, **options})
    with pytest.raises(InputError, match='name it as "model" in speculative_config'):
        InProcess(tmp_path / name)


def test_a_torch_file_runs_no_code_and_a_damaged_one_is_named(target, tmp_path):
    folder = shutil.copytree(DRAFTERS / "eagle3", tmp_path / "head")
    whole = (path := folder / "pytorch_model.bin").read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="cannot be read as PyTorch's weights"):
        InProcess(target, speculative_config={"model": folder})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights/data.pkl", pickle.dumps(json.dumps))
    with pytest.raises(InputError, match=r"names json.dumps, and pickled code is never run"):
        InProcess(target, speculative_config={"model": folder})
