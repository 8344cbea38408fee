import json
import os
import threading
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from fastdeploy_mtp import InputError, host
from fastdeploy_mtp.backend import create_backend
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.formats.stored_tensor import StoredTensor
from fastdeploy_mtp.ipc.messages import DRIVER
from fastdeploy_mtp.loader.model_loader import ModelLoader
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.models.layers import weight_loader
from fastdeploy_mtp.models.sharding import Shard
from fastdeploy_mtp_backends import cpu_weight_cache, lru_folder
from fastdeploy_mtp_backends.cpu_weights import WeightPacker
from tests import tiny


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FD_WEIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FD_WEIGHT_CACHE_GB", "1")
    monkeypatch.setattr(weight_loader, "_LEAST_CACHED_WEIGHTS", 0)
    monkeypatch.setattr(cpu_weight_cache, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(lru_folder, "_FREE_BYTES_KEPT", 0)
    monkeypatch.setattr(cpu_weight_cache, "_CHUNK_BYTES", 1000)
    return tmp_path / "cache"


def load(model, ranks=None, **options):
    """Every packed matrix, and how many of those that may be cached were quantised afresh."""
    config = EngineConfig.from_options(
        {"model": model, "backend": "cpu", "num_threads": 3, "quantization": "wint8"} | options
    )
    stack, pack, matrices, fresh = WeightPacker.stack, WeightPacker._pack, [], []

    def stacking(self, *arguments):
        matrices.append(packed := stack(self, *arguments))
        return packed

    def packing(self, packed, *rest):
        fresh.append(packed.shape[2] in (4, 8))
        return pack(self, packed, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WeightPacker, "stack", stacking)
        patch.setattr(WeightPacker, "_pack", packing)
        ModelLoader(LoadPlan(config), backend := create_backend(config), DRIVER, ranks).load()
    if backend._packer.cache:
        backend._packer.cache.wait_until_idle()
    return [each.memory.array.tobytes() for each in matrices], sum(fresh)


def test_each_way_of_packing_has_entries_of_its_own(tmp_path, cache, monkeypatch):
    model = tiny.copy_saved_model(tmp_path, "qwen3_moe")
    ways = [{}, {"quantization": "wint4"}, {"cpu_isa": "plain"}]
    ways += [{"ranks": mock.Mock(shard=Shard(rank, 2))} for rank in (0, 1)]
    with monkeypatch.context() as patch:
        patch.setenv("FD_WEIGHT_CACHE_GB", "0")
        expected = [load(model, **way)[0] for way in ways]
    assert not cache.exists()
    assert [load(model, **way)[0] for way in ways] == expected
    assert [load(model, **way) for way in ways] == [(each, 0) for each in expected]


def test_cached_matrices_are_not_read_from_the_model(tiny_model, cache):
    reads = []
    for _ in range(2):
        with mock.patch.object(
            StoredTensor, "in_place", autospec=True, side_effect=StoredTensor.in_place
        ) as in_place:
            load(tiny_model)
        reads.append(in_place.call_count)
    assert reads[0] > 0 == reads[1]


def test_a_changed_weight_is_noticed_even_if_the_files_time_is_set_back(tmp_path, cache):
    model = tiny.write_model(tmp_path / "model")
    before, _ = load(model)
    status, path = (model / "model.safetensors").stat(), model / "model.safetensors"
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        entry = json.loads(file.read(size))["model.layers.0.mlp.down_proj.weight"]
        file.seek(8 + size + entry["data_offsets"][1] - 4)
        file.write(b"\x80\x40\x80\x40")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after, _ = load(model)
    assert sum(old != new for old, new in zip(before, after, strict=True)) == 1


def test_damaged_and_missing_entries_are_made_again(tiny_model, cache):
    expected, _ = load(tiny_model)
    files = sorted(cache.iterdir(), key=lambda each: each.stat().st_size)
    cut, flipped, zeroed, empty, gone = files[:5]
    swapped, twin = next(
        pair for pair in pairwise(files[5:]) if len({each.stat().st_size for each in pair}) == 1
    )
    swapped.write_bytes(twin.read_bytes())
    os.truncate(cut, cut.stat().st_size // 2)
    flipped.write_bytes((stored := flipped.read_bytes())[:-1] + bytes([stored[-1] ^ 1]))
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    empty.write_bytes(b"")
    gone.unlink()
    assert load(tiny_model) == (expected, 6)
    assert load(tiny_model) == (expected, 0)


def test_files_are_mapped_and_then_copied_under_a_reader(cache, monkeypatch):
    def files_mapped():
        return Path("/proc/self/maps").read_text().count(str(cache))

    backend = create_backend(EngineConfig("unused", backend="cpu"))
    weights = backend._packer.cache
    values = np.random.default_rng(0).integers(256, size=5_000_001, dtype=np.uint8)
    weights.write_later(path := weights.path_of(b"key"), values)
    weights.wait_until_idle()
    monkeypatch.setattr(host, "available_memory", lambda: 10**7)
    weights._background.submit((may_copy := threading.Event()).wait, 30)
    descriptors = len(os.listdir("/proc/self/fd"))
    mapped = [weights.read(path, len(values)) for _ in range(2)]
    assert files_mapped() == 2 and len(os.listdir("/proc/self/fd")) <= descriptors
    assert backend.available_memory() == 0

    weights._write(path, values[:100])  # as another process might
    may_copy.set()
    while weights.bytes_to_copy:
        assert np.array_equal(mapped[1], values)
    assert files_mapped() == 0 and backend.available_memory() == 10**7
    assert all(np.array_equal(each, values) for each in mapped)


def test_a_file_overwritten_before_it_is_copied_ends_the_process(cache, monkeypatch):
    weights = cpu_weight_cache.open_weight_cache(1)
    weights.write_later(path := weights.path_of(b"key"), np.ones(10_000, np.uint8))
    weights.wait_until_idle()
    monkeypatch.setattr(os, "_exit", (statuses := []).append)
    weights._background.submit((may_copy := threading.Event()).wait, 30)
    weights.read(path, 10_000)
    with path.open("r+b") as file:
        file.write(b"junk")
    may_copy.set()
    weights.wait_until_idle()
    assert statuses == [1]
    assert weights.read(path, 10_000) is None
    assert str(cache) not in Path("/proc/self/maps").read_text()


def test_the_model_used_longest_ago_makes_room(tmp_path, cache, monkeypatch):
    first, second, third = (tiny.write_model(tmp_path / name) for name in "abc")
    load(first)
    size = sum(each.stat().st_size for each in cache.iterdir())
    (cache / "notes.txt").write_text("not ours")
    monkeypatch.setenv("FD_WEIGHT_CACHE_GB", str(2 * size / 1e9))
    for model in (second, first, third):
        load(model)
    assert sum(each.stat().st_size for each in cache.glob("*.packed")) == 2 * size
    assert [load(model)[1] > 0 for model in (first, third, second)] == [False, False, True]
    assert (cache / "notes.txt").exists()


def test_nothing_is_evicted_in_vain_or_from_under_another_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(lru_folder, "_FREE_BYTES_KEPT", 0)
    folder = lru_folder.LruFolder(tmp_path, "*", 100)
    for name, age in (("old", 100), ("used by another since", -100)):
        (tmp_path / name).write_bytes(bytes(50))
        os.utime(tmp_path / name, (0, time.time() - age))
    with pytest.raises(OSError, match="need more"):
        folder.make_room(51)
    assert (tmp_path / "old").exists()
    folder.make_room(50)
    assert [each.name for each in tmp_path.iterdir()] == ["used by another since"]


@pytest.mark.parametrize("cause", ["more than 1e-05 GB", "of the disk", "File exists"])
def test_a_cache_that_cannot_be_filled_costs_one_warning(tiny_model, cache, monkeypatch, cause):
    if cause == "File exists":
        cache.touch()
    elif cause == "of the disk":
        monkeypatch.setattr(lru_folder, "_FREE_BYTES_KEPT", 10**18)
    else:
        monkeypatch.setenv("FD_WEIGHT_CACHE_GB", "0.00001")
    monkeypatch.setattr(cpu_weight_cache.logger, "warning", (warnings := []).append)
    load(tiny_model)
    assert len(warnings) == 1 and cause in warnings[0]


@pytest.mark.parametrize(
    "name,value",
    [("FD_WEIGHT_CACHE", "here"), *(("FD_WEIGHT_CACHE_GB", x) for x in ("off", "-1", "nan"))],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=f"{name} must be .*{value}"):
        create_backend(EngineConfig("unused", backend="cpu"))
