"""A fine-tune drafts with the head that is bundled for its base."""

import json
import shutil

import pytest

from fastdeploy_mtp import InputError
from fastdeploy_mtp.config import INT8, EngineConfig
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader import bundled_heads, mtp_heads, scale_sources
from fastdeploy_mtp.loader.model_files import ModelFiles, with_local_folders
from tests import tiny
from tests.gguf_files import CONFIG, write_gguf
from tests.support import InProcess, edit_json, fixed_drafts, write_random_head

BASE = "owner/Tiny-Instruct"


@pytest.fixture(autouse=True)
def bundled(tmp_path, tiny_head, monkeypatch):
    head = shutil.copytree(tiny_head, tmp_path / "heads" / "Tiny-Instruct")
    edit_json(head / "config.json", base_model=BASE)
    monkeypatch.setattr(mtp_heads, "BUNDLED_HEADS", head.parent)


@pytest.fixture
def gguf_head(tmp_path):
    head = tmp_path / "heads" / "Tiny-Instruct"
    write_random_head(head, tiny.write_model(tmp_path / "original", **CONFIG))
    edit_json(head / "config.json", base_model=BASE)


def head_of(folder, **speculative):
    config = EngineConfig.from_options({"model": folder, "speculative_config": speculative})
    return ModelFiles(with_local_folders(config)).head


@pytest.mark.parametrize(
    "card,saved_from,is_found",
    [
        (f"---\nbase_model: {BASE}\n---\n# Tuned", None, True),
        ("---\r\nbase_model:\r\n- other/model\r\n- copier/tiny-instruct\r\n---\r\n", None, True),
        ("", BASE, True),
        ("", "/data/Tiny-Instruct/", True),
        ("", "/cache/models--owner--Tiny-Instruct/snapshots/0a1b", True),
        ("---\nbase_model: [\n---\n", BASE, True),
        ("---\nbase_model: owner/Tiny\n---\n", 5, False),
        (f"base_model: {BASE}", None, False),
    ],
)
def test_a_folder_may_name_its_base(tmp_path, card, saved_from, is_found):
    tuned = tiny.write_model(tmp_path / "tuned", seed=5, _name_or_path=saved_from)
    (tuned / "README.md").write_text(card)
    assert bool(head_of(tuned)) == is_found
    assert head_of(tuned, model="bundled")


@pytest.mark.parametrize(
    "key,name,is_found",
    [
        ("general.name", "Tiny Instruct", True),
        ("general.base_model.0.repo_url", f"https://example.org/{BASE}", True),
        ("general.name", "Tiny", False),
    ],
)
def test_a_gguf_file_may_name_its_base(tmp_path, gguf_head, key, name, is_found):
    assert bool(head_of(write_gguf(tmp_path / "m.gguf", {key: name}))) == is_found


def test_a_quantised_copy_is_known_by_its_norm(tmp_path, gguf_head, monkeypatch):
    digest = bundled_heads.norm_digest(Checkpoint.open(tmp_path / "original"))
    monkeypatch.setitem(bundled_heads._BASE_OF_NORM, digest, BASE)
    files = ModelFiles(EngineConfig(str(write_gguf(tmp_path / "m.gguf", kind="Q4_0"))))
    assert files.head and not list(files.head_warnings())


def test_the_norm_of_smollm2_is_listed():
    digest = bundled_heads.norm_digest(ModelFiles(EngineConfig(tiny.SMOLLM2)).checkpoint)
    assert bundled_heads._BASE_OF_NORM[digest] == tiny.SMOLLM2


def test_a_head_of_another_shape_is_not_used(tmp_path):
    wider = tiny.write_model(tmp_path / "wider", "qwen2", _name_or_path=BASE)
    assert not head_of(wider)
    with pytest.raises(InputError, match=f"no bundled head suits.*{BASE}"):
        head_of(wider, model="bundled")


def test_scales_that_were_made_without_the_head_still_serve(tmp_path, tiny_scales, monkeypatch):
    shutil.copy(tiny_scales[INT8], tmp_path / "base.int8.json")
    monkeypatch.setattr(scale_sources, "BUNDLED_SCALES", tmp_path)
    tuned = tiny.write_model(tmp_path / "tuned", seed=5, _name_or_path=BASE)
    own = json.loads(tiny_scales[INT8].read_text())
    own["scales"] = {key: value for key, value in own["scales"].items() if "mtp" not in key}
    fingerprint = ModelFiles(EngineConfig(str(tuned))).fingerprint
    own |= {"base_fingerprint": fingerprint, "head_fingerprint": None}
    (path := tmp_path / "own.json").write_text(json.dumps(own))
    engine = InProcess(tuned, kv_cache_scales=path, speculative_config=fixed_drafts(2))
    engine.finish(Request(0, [1, 2, 3], Sampling(9)))
    assert engine.drafts[0] and "the bundled head" in engine.ready.summary
