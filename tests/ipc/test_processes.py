"""Lifetimes, limits of the host, and the guards around the build."""

import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import paddle
import psutil
import pytest

from fastdeploy_mtp import LLM, EngineError, SamplingParams, host, native
from tests.support import ROOT, is_gone, run, wait_until
from tests.tiny import SMOLLM2


@pytest.fixture
def private_tmp(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


def processes_of(llm):
    engine = psutil.Process(llm._engine.connection._engine.process.pid)
    return [engine, *engine.children()]


def test_two_engines_run_together_and_leave_nothing(tiny_model, private_tmp):
    first, second = LLM(tiny_model), LLM(tiny_model)
    engine, _ = children = processes_of(first)
    children += processes_of(second)
    assert run(first, "a", max_tokens=5).outputs == run(second, "a", max_tokens=5).outputs
    assert not any("paddle" in region.path for region in engine.memory_maps())
    first.close()
    first.close()
    with pytest.raises(EngineError, match="closed"):
        run(first, "a")
    del second
    gc.collect()
    assert all(map(is_gone, children))
    assert not list(private_tmp.iterdir())


def test_an_unguarded_script_runs_once_and_its_children_die_with_it(
    tiny_model, tmp_path, private_tmp
):
    # The children must not import the user's modules in place of their own.
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "zmq.py").write_text("raise SystemExit(3)")
    script = tmp_path / "script.py"
    script.write_text(
        "from fastdeploy_mtp import LLM\n"
        f"llm = LLM({str(tiny_model)!r})\n"
        "print('started', flush=True)\n"
        "input()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], cwd=tmp_path / "work", **pipes) as process:
        assert process.stdout.readline() == "started\n"
        children = psutil.Process(process.pid).children(recursive=True)
        assert len(children) == 2
        process.kill()
        wait_until(lambda: all(map(is_gone, children)))
        assert process.stdout.read() == ""
    assert not list(private_tmp.iterdir())


@pytest.mark.parametrize("victim,role", [(0, "engine"), (1, "worker")])
def test_a_killed_child_is_an_error_not_a_hang(tiny_model, victim, role):
    with LLM(tiny_model, max_num_seqs=1) as llm:
        children = processes_of(llm)
        stream = llm.stream(["a"] * 200, SamplingParams(ignore_eos=True))
        next(stream)
        children[victim].kill()
        with pytest.raises(EngineError, match=f"{role} process was killed"):
            list(stream)
        with pytest.raises(EngineError):
            llm.reset_caches()
    wait_until(lambda: all(map(is_gone, children)))


def test_the_kv_pool_takes_memory_only_when_used():
    with LLM(SMOLLM2, num_gpu_blocks_override=1500) as llm:  # 2.2 GB
        run(llm, "Hi", max_tokens=2)
        assert processes_of(llm)[1].memory_info().rss < 1.3e9


CGROUPS = {
    "v2": {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/cpu.max": "200000 100000",
        "sys/fs/cgroup/pod/memory.max": "9000",
        "sys/fs/cgroup/pod/memory.current": "5000",
        "sys/fs/cgroup/pod/memory.stat": "anon 4000\ninactive_file 1000",
    },
    "v1": {
        "proc/self/cgroup": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "4000",
    },
}


@pytest.mark.parametrize("layout", CGROUPS)
def test_container_limits_bound_threads_and_memory(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(48))
    assert host.usable_cores(tmp_path) == 48
    for name, text in CGROUPS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.usable_cores(tmp_path) == 2
    assert host.available_memory(tmp_path) == 5000


def test_ops_built_against_another_paddle_give_the_rebuild_command(monkeypatch):
    built_against = paddle.__version__
    monkeypatch.setattr(paddle, "__version__", "3.9.9")
    with pytest.raises(
        EngineError, match=rf"(?s){built_against}, but 3\.9\.9.*pip install --no-build"
    ):
        native.check_build(native.LIBRARY)


def test_ops_built_without_cuda_beside_a_gpu_paddle_give_it_too(monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    with pytest.raises(EngineError, match=r"(?s)without CUDA.*pip install --no-build"):
        native.check_build(native.LIBRARY)


def test_a_missing_compiler_is_explained(tmp_path):
    build = subprocess.run(
        [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path],
        cwd=ROOT,
        env={**os.environ, "PATH": str(tmp_path), "CXX": ""},
        capture_output=True,
        text=True,
    )
    assert build.returncode != 0
    assert "no C++ compiler was found" in build.stderr
