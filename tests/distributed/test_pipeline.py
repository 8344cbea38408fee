"""A model split into stages, whose other workers are real processes, gives one worker's bits."""

import contextlib
import random
import shutil
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from fastdeploy_mtp import LLM, EngineError, InputError
from fastdeploy_mtp.backend import create_backend
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.distributed.identity import compare_identities, identify
from fastdeploy_mtp.distributed.pruning import survivors
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.models.probe import Probe, ProbeConfig, write_probes
from fastdeploy_mtp.training.draft_samples import DraftSample, join
from fastdeploy_mtp.training.probe import _fit
from tests import tiny
from tests.serving import child
from tests.support import (
    InProcess,
    fixed_drafts,
    is_gone,
    run,
    set_costs,
    spy_on_moves,
    stats,
    wait_until,
    write_random_head,
    write_scales,
)
from tests.traffic import SOLO, check_random_traffic, random_request

PRIOR_ONLY = np.array([1, 1, 0], np.float32)


def write_random_probes(path, layers, hidden_size=72):
    """They drop right and wrong drafts alike."""
    rng = np.random.default_rng(0)
    probe = Probe(rng.normal(0, 0.2, (hidden_size, 2, 3)), np.ones(3), np.ones(2), PRIOR_ONLY)
    config = ProbeConfig("tiny", "", hidden_size, 2, layers, {})
    write_probes(path, config, dict.fromkeys(layers, probe))
    return path


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Five layers, and a head that reads one in each of three stages."""
    folder = tmp_path_factory.mktemp("deep")
    model = tiny.write_model(folder / "model", num_hidden_layers=5)
    (folder / "head").mkdir()
    write_random_head(folder / "head", model, aux_layers=[0, 2, 4])
    write_scales(folder / "scales", model, speculative_config=fixed_drafts(1, folder / "head"))
    write_random_probes(folder / "probe", (0, 2))
    return folder


@pytest.mark.parametrize("layers,has_c8", [("1,2,2", True), ("3,2", False)])
def test_random_traffic_with_pruning_on_a_tight_pool(deep, layers, has_c8):
    rng = random.Random(layers)
    common = {"quantization": "wint8", "kv_cache_scales": deep / "scales"} if has_c8 else {}
    stem = rng.choices(range(256), k=140)
    requests = [random_request(rng, i, [stem, [*stem[:18], 7, *stem[19:]]]) for i in range(80)]
    solo = InProcess(deep / "model", **common, **SOLO)
    for request in requests:
        solo.finish(request)
    drafts = {"model": deep / "head", "probe": deep / "probe", "prune_below": 0.1}
    busy = InProcess(
        deep / "model",
        **common,
        speculative_config=drafts,
        pipeline_parallel_size=layers.count(",") + 1,
        pipeline_layers=layers,
        block_size=16,
        num_gpu_blocks_override=13,
        max_num_batched_tokens=64,
    )
    with contextlib.closing(busy):
        set_costs(busy, free_tokens=64)
        target, moves, overlaps = busy.runner.target, spy_on_moves(busy), []
        send = target.send
        target.send = lambda *args: (overlaps.append(len(target._in_flight)), send(*args))
        check_random_traffic(rng, requests, solo, busy)
        assert busy.scheduler.stats().traffic.pruned_drafts > 200 and len(moves) > 20
        assert max(overlaps) == layers.count(",")


@pytest.mark.parametrize(
    "family,layers,probed", [("qwen3_5", "1,1,1", (0, 1)), ("gemma4", "1,4", (0,))]
)
def test_states_windows_and_per_layer_inputs_cross_stages(tmp_path, family, layers, probed):
    model, rng = tiny.copy_saved_model(tmp_path, family), random.Random(family)
    stem = rng.choices(range(256), k=140)
    requests = [random_request(rng, i, [stem, [*stem[:40], 7, *stem[41:]]]) for i in range(80)]
    solo = InProcess(model, **SOLO)
    solo.finish(*requests)
    drafts = {"probe": write_random_probes(tmp_path / "probe", probed, 40), "prune_below": 0.1}
    options = {"block_size": 16, "num_gpu_blocks_override": 13, "max_num_batched_tokens": 64}
    options |= {"pipeline_parallel_size": len(probed) + 1, "pipeline_layers": layers}
    with contextlib.closing(InProcess(model, **options, speculative_config=drafts)) as busy:
        set_costs(busy, free_tokens=64)
        check_random_traffic(rng, requests, solo, busy)
        assert busy.scheduler.stats().traffic.pruned_drafts > 50


def test_layers_stay_with_the_caches_that_they_read(tmp_path):
    model = tiny.copy_saved_model(tmp_path, "gemma4")

    def stages(**options):
        options = {"model": model, "pipeline_parallel_size": 2} | options
        return LoadPlan(EngineConfig.from_options(options)).stages

    assert stages() == [range(1), range(1, 5)]
    for options in ({"pipeline_layers": "2,3"}, {"pipeline_parallel_size": 3}):
        with pytest.raises(InputError, match="last 4 layers share KV caches"):
            stages(**options)
    with pytest.raises(
        InputError, match=r"assistant .* cannot be used with pipeline_parallel_size"
    ):
        stages(speculative_config={"model": model / "assistant"})


@pytest.mark.parametrize("family", ["deep", "mimo", "deepseek_v3"])
def test_the_head_and_the_clipping_count_miss_nothing_of_other_stages(deep, tmp_path, family):
    """Verification would hide a head that was fed the wrong states."""
    model, head = deep / "model", deep / "head"
    if family != "deep":
        model, head = tiny.copy_saved_model(tmp_path, family), None
    options = {"speculative_config": fixed_drafts(3, head), "block_size": 16}
    options["kv_cache_scales"] = deep / "scales" if head else None
    rng = random.Random(0)
    stems = [rng.choices(range(256), k=70)]
    requests = [random_request(rng, request_id, stems) for request_id in range(12)]
    whole = InProcess(model, **options)
    with contextlib.closing(InProcess(model, **options, pipeline_parallel_size=2)) as split:
        for request in requests:
            whole.finish(request)
            split.finish(request)
        assert split.drafts == whole.drafts and sum(map(split.accepted, range(12))) > 10
        assert all(split.logprobs(each) == whole.logprobs(each) for each in range(12))
        wait_until(lambda: split.clipping() == whole.clipping())


def test_real_weights_through_all_processes_with_the_bundled_probe(plain):
    prompt, params = "The three largest cities of France are", {"max_tokens": 40, "logprobs": 1}
    with LLM(tiny.SMOLLM2, pipeline_parallel_size=2, speculative_config=fixed_drafts(6)) as llm:
        result, traffic = run(llm, prompt, **params), stats(llm).traffic
        summary = llm._engine.connection.ready.summary
    assert result.outputs.logprobs == run(plain, prompt, **params).outputs.logprobs
    drafted, accepted = result.metrics.num_draft_tokens, result.metrics.num_accepted_tokens
    assert traffic.pruned_drafts > 0.3 * drafted and accepted > 12
    # Each row that is left crosses two links, the second with the head's two auxiliary states.
    rows = len(result.prompt_token_ids) + 39 - accepted + drafted - traffic.pruned_drafts
    assert traffic.sent_bytes == pytest.approx(rows * 4 * 576 * 4, rel=0.05)
    # AVX-512 holds a bf16 weight in 12 bits.
    sizes = "109 MiB + 99 MiB" if "(avx512," in summary else "139 MiB + 129 MiB"
    assert "stages of 11 + 19 layers" in summary and f"weights {sizes}" in summary


def test_the_budget_is_told_the_links_time_but_not_the_wait_for_other_batches(deep):
    with contextlib.closing(InProcess(deep / "model", pipeline_parallel_size=2)) as engine:
        target, told = engine.runner.target, []
        assert 0 < target.latency < 0.1
        target.latency = 50.0
        engine.runner.drafter.learn = lambda *args: told.append(args[-1])
        for request_id in range(2):
            engine.scheduler.add(Request(request_id, [request_id], Sampling(4, speculative=False)))
        while engine.scheduler.has_work:
            engine.step()
            time.sleep(0.2)
    assert all(40 < seconds < 50 for seconds in told)
    assert told[2] == pytest.approx(told[3], abs=0.1)


@pytest.mark.parametrize("seed", range(10))
def test_a_dropped_draft_takes_its_subtree_and_nothing_else(seed):
    rng = np.random.default_rng(seed)
    parents = np.array(
        [-1 if rng.random() < 0.2 or not row else rng.integers(row) for row in range(40)]
    )
    priors = rng.random(40) / np.bincount(parents + 1)[parents + 1]
    neutral = Probe(np.zeros((8, 2, 2)), np.zeros(2), np.zeros(1), PRIOR_ONLY)
    judged = neutral.judge(rng.normal(size=(40, 8)), parents, priors)
    np.testing.assert_allclose(judged[parents >= 0], priors[parents >= 0], atol=2e-3)

    def chance(row):
        return 1 if parents[row] < 0 else judged[row] * chance(parents[row])

    assert survivors(parents, judged, 0.1).tolist() == [chance(row) >= 0.1 for row in range(40)]


def test_a_probe_learns_what_the_states_tell():
    """A draft is right if it agrees with its parent in one channel. Another channel is huge."""
    rng, parents = np.random.default_rng(0), np.arange(60) - 1
    parents[::2] = -1

    def sample():
        states = rng.normal(size=(60, 16)) + np.eye(16)[5] * 30
        is_right = (parents >= 0) & (states[:, 0] * states[parents, 0] > 0)
        states /= np.sqrt((states**2).mean(1, keepdims=True))
        return DraftSample(states[:, None].astype("f2"), parents, np.full(60, 0.5), is_right)

    probe, fresh = _fit([sample() for _ in range(600)], 0), join([sample() for _ in range(20)])
    judged = probe.judge(1000 * fresh.states[:, 0].astype("f4"), fresh.parents, fresh.priors)
    assert ((judged > 0.5) == fresh.is_right)[fresh.parents >= 0].mean() > 0.9


@pytest.mark.parametrize(
    "options,message",
    [
        ({"pipeline_parallel_size": 6}, "above the model's 5 layers"),
        ({"pipeline_layers": "2,3"}, "one number for each stage"),
        ({"pipeline_parallel_size": 2, "pipeline_layers": [2, 2]}, "adds up to 4"),
        ({"pipeline_parallel_size": 2, "pipeline_layers": "5,0"}, "numbers above 0"),
        ({"tensor_parallel_size": 7}, "above the model's 6 attention heads"),
        ({"distributed_executor_backend": "ray"}, "ray needs"),
        ({"distributed_executor_backend": "rey"}, "Did you mean 'ray'"),
        ({"link_timeout": float("nan")}, "link_timeout"),
        ({"speculative_config": {"prune": True}}, "set pipeline_parallel_size"),
        ({"pipeline_parallel_size": 2, "speculative_config": {"prune": True}}, "needs a probe"),
    ],
)
def test_a_split_that_cannot_be_is_refused(deep, options, message):
    with pytest.raises(InputError, match=message):
        LoadPlan(EngineConfig.from_options({"model": deep / "model", **options}))


@pytest.mark.parametrize(
    "drafts,prunes",
    [({}, False), ({"prune": True}, True), (fixed_drafts(4) | {"prune": False}, False)],
)
@pytest.mark.parametrize("layers", [None, "15,15"])
def test_only_a_probe_for_the_split_prunes_and_only_if_wanted(drafts, prunes, layers):
    options = {"pipeline_parallel_size": 2, "pipeline_layers": layers, "speculative_config": drafts}
    config = EngineConfig.from_options({"model": tiny.SMOLLM2, **options})
    with pytest.raises(InputError) if prunes and layers else contextlib.nullcontext():
        assert bool(LoadPlan(config).probes) == prunes


def test_a_probe_that_does_not_fit_is_refused(deep, tmp_path):
    (tmp_path / "cut").write_bytes((deep / "probe").read_bytes()[:-9])
    cases = {
        deep / "probe": r"end after \[1, 3\] layers, not \[2\]",
        write_random_probes(tmp_path / "wide", (1,), hidden_size=80): "another hidden size",
        deep / "head" / "model.safetensors": "is not a probe",
        tmp_path / "cut": "cut short",
        tmp_path: "does not exist",
    }
    for path, message in cases.items():
        options = {"pipeline_parallel_size": 2, "speculative_config": {"probe": path}}
        with pytest.raises(InputError, match=message):
            LoadPlan(EngineConfig.from_options({"model": deep / "model", **options}))


def test_machines_that_would_compute_differently_are_refused(deep):
    def identity(**options):
        options = {"model": deep / "model", "pipeline_parallel_size": 2, **options}
        config = EngineConfig.from_options(options)
        return identify(LoadPlan(config), create_backend(config))

    compare_identities(ours := identity(cpu_isa="plain"), identity(cpu_isa="plain"), "it")
    with pytest.raises(InputError, match=r"it would run on portable, but stage 0 on cpu \(plain"):
        compare_identities(ours, identity(backend="portable"), "it")
    for name, options in {
        "mtp head": {"speculative_config": {"model": deep / "head"}},
        "kv scales": {"kv_cache_scales": deep / "scales"},
    }.items():
        with pytest.raises(InputError, match=f"in its {name}"):
            compare_identities(ours, identity(cpu_isa="plain", **options), "it")


def test_a_frozen_first_stage_is_noticed_while_idle(deep):
    with LLM(deep / "model", pipeline_parallel_size=2, link_timeout=1) as llm:
        connection = llm._engine.connection
        (driver := child(connection._engine.process, "distributed.driver")).suspend()
        wait_until(lambda: is_gone(driver), 5)
        with pytest.raises(EngineError, match="from the engine to stage 0 was lost"):
            run(llm, "abc")


def test_a_fault_in_a_later_stages_weights_is_named(deep, tmp_path):
    model = shutil.copytree(deep / "model", tmp_path / "model")
    weights = tiny.make_weights(tiny.CONFIGS["llama"] | {"num_hidden_layers": 5})
    del weights["model.layers.4.mlp.up_proj.weight"]
    save_file(weights, model / "model.safetensors")
    with pytest.raises(
        InputError, match=r"stage 1: .* lack the tensor model\.layers\.4\.mlp\.up_proj"
    ):
        LLM(model, pipeline_parallel_size=2)
