"""What the CPU back end does differently on a large machine, tried with threads that it lacks."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from fastdeploy_mtp import host, native
from fastdeploy_mtp.backend import NO_PARENT, create_backend
from fastdeploy_mtp.config import FP8, INT8, EngineConfig
from fastdeploy_mtp.conformance.attention import Layer
from fastdeploy_mtp_backends import cpu_memory


@pytest.mark.parametrize("kv_type", [None, INT8, FP8])
@pytest.mark.parametrize("window", [2000, 500])
def test_one_streams_keys_are_shared_out_and_no_bit_changes(backend, device, kv_type, window):
    if not backend.exact:
        pytest.skip("this back end has no threads of ours")
    layer = Layer(backend, kv_type, context=1056)
    layer.sinks = layer.rng.normal(size=layer.heads)
    layer.fill(layer.random(1022))
    # A tree that crosses into a new tile of keys, which its root does not see.
    positions, parents = [1022, 1023, 1023, 1024, 1025], [NO_PARENT, 0, 0, 2, 3]
    ranges = [(max(0, each + 1 - window), each + 1) for each in positions]
    qkv, results, tasks = layer.random(5), [], []
    for threads in (1, 3, 16):
        create_backend(EngineConfig("unused", num_threads=threads, **device))
        native.take_job_counts()
        results.append(layer.run(qkv, positions, ranges, range(1022, 1027), parents))
        tasks.append(native.take_job_counts().most_chunks)
    assert np.isfinite(results[0]).all()
    assert all(np.array_equal(each, results[0]) for each in results)
    assert tasks[0] == layer.kv_heads and min(tasks[1:]) > 4 * layer.kv_heads


def test_only_nodes_with_a_usable_core_count(tmp_path, monkeypatch):
    for node, cores in enumerate([(0, 1), (2, 3), (), (10, 11)]):
        for name in ("cpulist", *(f"cpu{core}" for core in cores)):
            (tmp_path / f"sys/devices/system/node/node{node}/{name}").mkdir(parents=True)
    for cores, nodes in (({0, 1}, [0]), ({1, 2, 11}, [0, 1, 3])):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: cores)
        assert host.numa_nodes(tmp_path) == nodes
    assert host.numa_nodes(tmp_path / "no sysfs") == []


def test_weights_are_interleaved_over_the_nodes(monkeypatch):
    maps = Path("/proc/self/numa_maps")
    if not (maps.exists() and native.load().fdmtp_has_default_memory_policy()):
        pytest.skip("this system has no memory policies, or one is already set")
    # The kernel leaves out a node that the machine lacks.
    monkeypatch.setattr(host, "numa_nodes", lambda: [0, 1])
    monkeypatch.setattr(cpu_memory, "interleaved_nodes", cpu_memory.interleaved_nodes.__wrapped__)
    backend = create_backend(EngineConfig("unused", backend="cpu"))
    address = backend.matrix(np.ones((64, 64)), bits=8).memory.array.ctypes.data
    regions = [
        (int(at, 16), kind) for at, kind in re.findall(r"(?m)^(\w+) (\S+)", maps.read_text())
    ]
    assert max(each for each in regions if each[0] <= address)[1].startswith("interleave:0")
