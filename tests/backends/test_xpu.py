"""The xpu adapter on the CPU, which an outside package adds through the entry point."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import paddle
import pytest

from fastdeploy_mtp.backend import create_backend
from fastdeploy_mtp.config import FP8, INT8, EngineConfig
from fastdeploy_mtp.errors import EngineError, InputError
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp_backends.paddle_builds import XPU
from fastdeploy_mtp_backends.xpu_kernels import NEEDED
from tests import tiny
from tests.serving import serving
from tests.support import CYCLE, ROOT, InProcess, every_check, fixed_drafts, run, run_check


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(Path(__file__).with_name("plugin"), folder / "source")
    options = ["--quiet", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        patch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
        yield "xpu-on-cpu"


@every_check
def test_conformance(plugin, check):
    run_check(create_backend(EngineConfig("unused", backend=plugin)), check)


def xpu3_kernels():
    """Paddle looks a kernel up under its present name and its legacy one."""
    lines = (tiny.REFERENCE / "xpu3_ops.txt").read_text().splitlines()
    table = dict(line.split(":") for line in lines if not line.startswith("#"))
    table["reshape"] = table["view_shape"]  # It is a view on every device.
    return {
        (kernel, dtype)
        for name, dtypes in table.items()
        for kernel in (name, paddle.base.core._get_phi_kernel_name(name))
        for dtype in dtypes.split()
    }


@pytest.mark.slow
def test_every_op_of_an_engine_run_exists_on_xpu3(
    plugin, tiny_model, tiny_head, tiny_scales, tmp_path
):
    arguments = [
        sys.executable,
        "-m",
        "tests.backends.xpu_run",
        tiny_model,
        tiny_head,
        tiny_scales[INT8],
    ]
    families = "deepseek_v3", "ernie4_5_moe", "qwen3_next", "gemma4", "gpt_oss-mxfp4"
    arguments += [tiny.copy_saved_model(tmp_path, name) for name in families]
    logging = {**os.environ, "GLOG_vmodule": "api=6"}
    result = subprocess.run(arguments, cwd=ROOT, env=logging, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    used = set(re.findall(r"(\w+) API kernel key: \[\w+, [\w()]+, (\w+)\]", result.stderr))
    assert {("matmul", "bfloat16"), ("gather", "int8"), ("bitwise_and", "int64")} <= used
    assert used - xpu3_kernels() == set()
    assert {each for each in used if each[0] != "reshape"} <= NEEDED


def test_the_table_lacks_what_xpu3_lacks():
    assert xpu3_kernels() >= NEEDED
    assert (
        not {("scatter", "int8"), ("topk", "bfloat16"), ("bitwise_xor", "int64")} & xpu3_kernels()
    )


def test_an_outside_back_end_serves_with_mtp_and_c8(plugin, plain):
    flags = ["--backend", plugin, "--kv-cache-quant-type", INT8, "--max-model-len", "64"]
    speculative = ["--speculative-config", json.dumps(fixed_drafts(3))]
    with serving(*flags, *speculative) as (client, _, process):
        reply = client.completions.create(model="m", prompt=CYCLE, max_tokens=8, temperature=0)
    assert f"{plugin} (cpu)" in process.start_log
    assert reply.choices[0].text == run(plain, CYCLE, max_tokens=8).outputs.text
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_the_ops_of_a_step_do_not_grow_with_its_requests(
    plugin, tiny_model, tiny_head, monkeypatch
):
    calls = []
    for name in ("to_tensor", "matmul"):
        original = getattr(paddle, name)
        monkeypatch.setattr(paddle, name, lambda *a, f=original, **k: calls.append(0) or f(*a, **k))
    engine = InProcess(tiny_model, backend=plugin, speculative_config=fixed_drafts(2, tiny_head))

    def calls_for(requests):
        calls.clear()
        sampling = Sampling(4, temperature=1.0, top_p=0.9, logit_bias={5: 99.0})
        engine.finish(*(Request(each, [each] * 5, sampling) for each in requests))
        return len(calls)

    calls_for([30])  # Constants are uploaded once.
    assert calls_for(range(2)) == calls_for(range(2, 20)) > 0


@pytest.mark.parametrize("family", ["36 layers", "deepseek_v3", "qwen3_next", "gemma4"])
def test_a_step_makes_few_copies_and_no_loop_over_experts(plugin, tmp_path, monkeypatch, family):
    if family == "36 layers":
        model = tiny.write_model(tmp_path, num_hidden_layers=36)
    else:
        model = tiny.copy_saved_model(tmp_path, family)
    engine, calls = (
        InProcess(model, backend=plugin, speculative_config={"method": "none"}),
        Counter(),
    )

    def count(owner, name):
        def counted(*arguments, original=getattr(owner, name), **options):  # noqa: B008
            calls[name] += "xpu_on_cpu" not in sys._getframe(1).f_code.co_filename
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count(paddle, "to_tensor")
    count(paddle.Tensor, "numpy")
    count(type(engine.runner.backend), "multiply_batches")
    for each in range(8):
        sampling = Sampling(9, temperature=1.0, top_p=0.9, repetition_penalty=1.1, seed=each)
        engine.add(Request(each, [each] * 5, sampling))
    for _ in range(4):
        calls.clear()
        engine.step()
    assert calls["to_tensor"] < 5 and calls["numpy"] == 1
    assert calls["multiply_batches"] <= 3 * engine.runner.target.model.config.num_hidden_layers


def test_only_attention_asks_for_true_float_products(plugin, tiny_model, monkeypatch):
    engine, seen = InProcess(tiny_model, backend=plugin), set()
    for owner, name in [(paddle, "matmul"), (type(engine.runner.backend), "multiply")]:

        def spy(*arguments, name=name, original=getattr(owner, name), **options):  # noqa: B008
            seen.add((name, "XPU_PADDLE_FC_FLOAT" in os.environ))
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, spy)
    engine.finish(Request(0, [1, 2], Sampling(2)))
    assert seen == {("matmul", True), ("multiply", False)}


def test_a_kv_write_that_gives_garbage_is_found_at_the_start(plugin, tiny_model, monkeypatch):
    expected = InProcess(tiny_model, backend=plugin)
    garbage = "fastdeploy_mtp_backends.portable.adapter.assign_rows"
    monkeypatch.setattr(garbage, lambda stored, *_: stored.fill_(1))
    engine = InProcess(tiny_model, backend=plugin)
    for each in (engine, expected):
        each.finish(Request(0, [1, 2, 3], Sampling(6, num_logprobs=1)))
    assert engine.logprobs(0) == expected.logprobs(0)
    with pytest.raises(InputError, match="cannot write to an int8 KV cache"):
        engine.runner.backend.kv_block_bytes(engine.worker.caches[0].shape, INT8)


@pytest.mark.parametrize(
    "options,message",
    [
        ({"backend": "xpu"}, "install paddlepaddle-xpu"),
        ({"backend": "cuda"}, "install paddlepaddle-gpu"),
        ({"backend": "xpu", "kv_cache_quant_type": FP8}, "use int8"),
        ({"backend": "cuda", "num_threads": 2}, "num_threads does not apply"),
        ({"backend": "xpu", "cpu_isa": "plain"}, "cpu_isa does not apply"),
    ],
)
def test_what_is_absent_is_named(options, message, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(InputError, match=message):
        create_backend(EngineConfig("unused", **options))


def test_a_back_end_that_fails_to_start_is_named(plugin, monkeypatch):
    monkeypatch.setattr("xpu_on_cpu.XpuOnCpu.open_device", lambda *_: paddle.set_device("npu:0"))
    with pytest.raises(EngineError, match=f"the {plugin} backend .* could not start: ValueError"):
        create_backend(EngineConfig("unused", backend=plugin))


def test_portable_says_that_it_widens_weights():
    backend = create_backend(EngineConfig("unused", backend="portable"))
    assert backend.description == "portable (cpu, widening weights to fp32)"


def test_the_default_follows_paddles_build(monkeypatch, caplog):
    def default(**options):
        return create_backend(EngineConfig("unused", **options)).description

    assert default().startswith("cpu")
    monkeypatch.setattr(paddle, "is_compiled_with_xpu", lambda: True)
    monkeypatch.setattr(paddle.device.xpu, "device_count", lambda: 0)
    assert default().startswith("cpu")
    with pytest.raises(InputError, match=r"finds no device.*XPU_VISIBLE_DEVICES"):
        default(backend="xpu")
    monkeypatch.setattr(paddle.device.xpu, "device_count", lambda: 1)
    monkeypatch.setattr(paddle, "set_device", lambda place: None)
    monkeypatch.setattr(paddle, "set_flags", (flags := {}).update)
    listed = defaultdict(list)
    for name, dtype in xpu3_kernels() - {("gather", "int8")}:
        listed[name].append(getattr(paddle, dtype))
    for name, result in [("get_xpu_device_version", 3), ("get_xpu_device_op_list", listed)]:
        monkeypatch.setattr(paddle.base.core, name, lambda _, result=result: result, raising=False)
    monkeypatch.setattr(logging.getLogger("fastdeploy_mtp"), "propagate", True)
    monkeypatch.setattr(paddle, "__version__", "3.3.1")
    assert default() == "xpu (xpu:0)" and flags == {"FLAGS_enable_api_kernel_fallback": False}
    assert "on the CPU, which is far slower: gather (int8)." in caplog.text
    monkeypatch.setattr(paddle.device.xpu, "empty_cache", lambda: emptied.append(dict(flags)))
    emptied = []
    XPU.empty_cache()
    assert emptied[0]["FLAGS_selected_xpus"] == "0"
    monkeypatch.setattr(paddle, "__version__", "3.2.2")
    with pytest.raises(InputError, match=r"needs paddlepaddle-xpu 3\.3"):
        default()
    assert default(cpu_isa="plain").startswith("cpu")
