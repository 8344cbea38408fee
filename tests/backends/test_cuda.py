"""The real cuda adapter and kernels, under Triton's interpreter."""

import logging
import random

import msgspec
import numpy as np
import pytest

from fastdeploy_mtp import LLM
from fastdeploy_mtp.backend import create_backend
from fastdeploy_mtp.config import INT8, EngineConfig
from fastdeploy_mtp.conformance import CHECKS, layers
from fastdeploy_mtp.conformance.support import floats, ints
from fastdeploy_mtp.errors import EngineError
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.speculative.chain_drafter import ChainDrafter
from tests import tiny
from tests.oracles import head_errors, share_of_drafts_as_trained
from tests.support import (
    InProcess,
    fixed_drafts,
    run,
    run_check,
    set_costs,
    spy_on_moves,
)
from tests.traffic import random_request

pytest.importorskip("triton", reason="Triton is not installed; it has wheels only for Linux")
SMALL = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "block_size": 16}


@pytest.fixture
def cuda():
    return create_backend(EngineConfig("unused", backend="cuda"))


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fastdeploy_mtp"), "propagate", True)
    return caplog


@pytest.fixture
def drafts_on_the_host(monkeypatch):
    """The tests cannot read a chain that stays on the device."""
    monkeypatch.setattr(ChainDrafter, "choose_length", lambda *_: None)


# The interpreter is slow. The quick tests check exactness and int8 through the whole engine.
@pytest.mark.parametrize(
    "check",
    [
        pytest.param(
            each,
            id=each.name,
            marks=[pytest.mark.slow] if each.is_exactness or each.kv_type else [],
        )
        for each in CHECKS
    ],
)
def test_conformance(cuda, check):
    run_check(cuda, check)


@pytest.mark.slow
def test_the_whole_engine_with_mtp_and_c8(tiny_model, tiny_head, tiny_scales):
    options = {"kv_cache_scales": tiny_scales[INT8], **SMALL}
    params = {"max_tokens": 12, "logprobs": 1, "logit_bias": {70: 50.0, 71: 50.0}}
    results = {}
    for backend, drafts in [("cuda", fixed_drafts(2, tiny_head)), ("cpu", {"method": "none"})]:
        with LLM(tiny_model, backend=backend, speculative_config=drafts, **options) as llm:
            results[backend] = run(llm, "Once upon a time", **params)
    ours, reference = (results[name].outputs for name in ("cuda", "cpu"))
    assert ours.token_ids == reference.token_ids
    logprobs = ([entry.logprob for entry in each.logprobs] for each in (ours, reference))
    np.testing.assert_allclose(*logprobs, atol=0.1)
    assert results["cuda"].metrics.num_accepted_tokens > 0


@pytest.mark.slow
def test_drafts_are_those_of_the_head_as_trained(tiny_model, tiny_head, drafts_on_the_host):
    drafts = fixed_drafts(2, tiny_head)
    engine = InProcess(tiny_model, backend="cuda", speculative_config=drafts, **SMALL)
    engine.finish(request := Request(0, [1, 2, 3], Sampling(14)))
    # Rounding to bf16 can decide a close call the other way.
    assert share_of_drafts_as_trained(engine, request, tiny_model, tiny_head) > 0.7


def test_trees_in_a_batch_give_the_bits_of_solo_runs(tiny_model, tiny_head, tiny_scales, unchecked):
    options = {"backend": "cuda", "quantization": "wint8", **SMALL}
    options["kv_cache_scales"] = tiny_scales[INT8]
    rng = random.Random(3)
    requests = [random_request(rng, i, [rng.choices(range(256), k=12)]) for i in range(1, 4)]
    for request in requests:
        request.sampling = msgspec.structs.replace(request.sampling, max_tokens=8, min_tokens=8)
    solo = InProcess(tiny_model, **options, speculative_config={"method": "none"})
    trees = {"model": tiny_head, "num_speculative_tokens": 5, "adaptive": False}
    busy = InProcess(tiny_model, **options, speculative_config=trees)
    set_costs(busy, free_tokens=64)
    moves = spy_on_moves(busy)
    busy.finish(*requests)
    for request in requests:
        solo.finish(request)
        assert busy.logprobs(request.request_id) == solo.logprobs(request.request_id)
    assert busy.branched and moves and sum(map(busy.accepted, range(1, 4))) > 4
    assert busy.runner.backend.clipping().written


@pytest.mark.slow
def test_experts_latent_attention_and_a_native_head(tmp_path, drafts_on_the_host):
    model = tiny.copy_saved_model(tmp_path, "deepseek_v3")
    engine = InProcess(
        model, backend="cuda", speculative_config=fixed_drafts(1), max_num_batched_tokens=4
    )
    reference = InProcess(model, speculative_config=fixed_drafts(1))
    for each in (engine, reference):
        each.finish(Request(0, [5, 6, 7], Sampling(4, num_logprobs=0, logit_bias={70: 50.0})))
    logprobs = ([entry.logprob for entry in each.logprobs(0)] for each in (engine, reference))
    np.testing.assert_allclose(*logprobs, atol=0.1)
    assert np.median(head_errors(engine, model, rows=[2, 5])) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gpt_oss-mxfp4"])
def test_states_and_windows_under_drafts(tmp_path, family, warnings):
    """A graph's first run is repeated eagerly, which must not advance a state twice."""
    model = tiny.copy_saved_model(tmp_path, family)
    drafts = {"model": next(model.glob("assistant"), None), "num_speculative_tokens": 3}
    sampling = Sampling(7, num_logprobs=1, logit_bias={70: 50.0, 71: 50.0})
    engines = [
        InProcess(model, backend="cuda", speculative_config=drafts | {"adaptive": False}, **SMALL),
        InProcess(model, backend="portable"),
    ]
    # With some prompts, rounding to bf16 decides a close call between experts the other way.
    for engine in engines:
        engine.finish(Request(0, [*range(20, 40), 70, 70, 71, 71], sampling))
    assert engines[0].tokens(0) == engines[1].tokens(0) and engines[0].accepted(0)
    logprobs = ([entry.logprob for entry in engine.logprobs(0)] for engine in engines)
    np.testing.assert_allclose(*logprobs, atol=0.1)
    assert not warnings.records


def test_chains_that_run_ahead_give_the_bits_of_a_solo_run(tiny_model, tiny_head, unchecked):
    sampling = Sampling(11, 1.0, top_p=0.9, num_logprobs=1, logit_bias={70: 50.0, 71: 50.0})
    solo, ahead = (
        InProcess(tiny_model, backend="cuda", speculative_config=each, **SMALL)
        for each in ({"method": "none"}, fixed_drafts(2, tiny_head))
    )
    for engine in (solo, ahead):
        engine.finish(Request(0, [1, 2, 3], sampling))
    assert ahead.logprobs(0) == solo.logprobs(0) and ahead.accepted(0) > 1


def test_products_keep_to_one_tile_on_a_card_whose_tiles_disagree(cuda, monkeypatch, warnings):
    from triton.runtime.interpreter import InterpreterBuilder

    from fastdeploy_mtp_backends.cuda.tile_check import choose_tiles

    choose_tiles(cuda)
    assert not cuda.has_one_tile and not warnings.records
    exact_dot = InterpreterBuilder.create_dot

    def dot(*arguments):
        total = exact_dot(*arguments)
        total.data *= np.float32(1 + 1e-7 * total.data.shape[1])
        return total

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
    choose_tiles(cuda)
    assert cuda.has_one_tile and "depend on the size of their tiles" in warnings.text
    assert cuda.exact


def no_graph(launch, load):
    raise EngineError("capture failed")


@pytest.mark.parametrize(
    "capture,message",
    [(lambda *_: lambda: None, "differs from an eager run"), (no_graph, "capture failed")],
)
def test_a_bad_graph_falls_back_to_eager_with_a_warning(cuda, capture, message, warnings):
    cuda._device.capture = capture
    layers.replay(cuda)
    assert message in warnings.text


def test_writes_and_launches_keep_their_order(cuda):
    """Small and large buffers take different ways to the device."""
    rng = np.random.default_rng(0)
    for width in (3, 20_000):
        mirrors = [np.zeros((4, width), np.float32) for _ in range(3)]
        buffers = [floats(cuda, mirror) for mirror in mirrors]
        count, order = ints(cuda, [0]), ints(cuda, range(4))
        for _ in range(150):
            first, second = rng.permutation(3)[:2]
            rows, values = rng.integers(1, 5), rng.normal(size=(4, width)).astype(np.float32)
            match rng.integers(4):
                case 0:
                    buffers[first].write(values[:rows])
                    mirrors[first][:rows] = values[:rows]
                case 1:
                    buffers[first].write_row(rows - 1, values[0, :2])
                    mirrors[first][rows - 1, :2] = values[0, :2]
                case 2:
                    count.write([rows])
                    order.write(indices := rng.permutation(4))
                    cuda.gather_rows(count, buffers[first], order, buffers[second])
                    mirrors[second][:rows] = mirrors[first][indices[:rows]]
                case 3:
                    assert np.array_equal(buffers[first].read(rows), mirrors[first][:rows])
