"""The ways to name a GGUF model: a file, any of its parts, a folder or a repository."""

import dataclasses
import shutil

import pytest
from huggingface_hub import constants

from fastdeploy_mtp import LLM, InputError
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.distributed.remote_worker import as_seen_here
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.sampling_params import GuidedDecodingParams
from tests import tiny
from tests.gguf_files import write_gguf
from tests.loader import test_downloads
from tests.loader.mock_hub import NAME
from tests.loader.test_downloads import GIB, download, set_room
from tests.support import run

hub = test_downloads.hub
SPLIT = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
WHOLE = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.Q4_K.gguf", "m-bf16.gguf", "mmproj-F16.gguf"]


@pytest.fixture
def repository(hub, tmp_path):
    write_gguf(tmp_path / "Q8_0/m-Q8_0.gguf", tensors_per_part=12)
    hub.files = {name: (tmp_path / name).read_bytes() for name in SPLIT}
    hub.files |= {name: write_gguf(tmp_path / name, {"name": name}).read_bytes() for name in WHOLE}
    hub.files["config.json"] = b"{}"
    return hub


def test_any_part_or_the_folder_names_a_split_model(tmp_path):
    first = write_gguf(tmp_path / "split/m.gguf", tensors_per_part=8)
    (first.parent / "mmproj-F16.gguf").touch()
    _, second, third = sorted(first.parent.glob("m-*"))
    assert locate(str(third)) == locate(str(first.parent)) == first
    whole = ModelFiles(EngineConfig(str(write_gguf(tmp_path / "blob"))))
    assert ModelFiles(EngineConfig(str(third))).fingerprint == whole.fingerprint
    shutil.copy(third, second)
    with pytest.raises(InputError, match=f"{second.name} is part 3 of 3"):
        ModelFiles(EngineConfig(str(first)))
    second.unlink()
    with pytest.raises(InputError, match=f"{second.name} is missing"):
        locate(str(first))


def test_a_folder_with_several_models(tmp_path):
    for name in ("a.gguf", "b.gguf"):
        write_gguf(tmp_path / name)
    with pytest.raises(InputError, match=r"Name one: a\.gguf, b\.gguf"):
        locate(str(tmp_path))
    assert locate(str(tiny.write_model(tmp_path))) == tmp_path
    with pytest.raises(InputError, match=r"the file c\.gguf does not exist"):
        locate("c.gguf")


@pytest.mark.slow
def test_guided_decoding_through_the_processes(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    with LLM(path) as llm:
        guide = GuidedDecodingParams(choice=["abé", "ba"])
        assert run(llm, "ab", guided_decoding=guide).outputs.text in guide.choice
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "tag,files",
    [
        ("", WHOLE[:1]),
        (":q4_k_m", WHOLE[:1]),
        (":UD-Q4_K_M", WHOLE[1:2]),
        (":Q4_K", WHOLE[2:3]),
        (":q8_0", SPLIT),
        (f":{SPLIT[1]}", SPLIT),
    ],
)
def test_only_the_named_files_are_downloaded(repository, monkeypatch, tag, files):
    config = download(NAME + tag)
    assert config.model.endswith(files[0]) and repository.downloaded == set(files)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository.files.clear()
    assert download(NAME + tag) == config
    assert ModelFiles(config).name == f"{NAME}:{files[0]}"


def test_a_similar_file_in_the_cache_does_not_stand_in(repository):
    download(f"{NAME}:UD-Q4_K_M")
    assert download(f"{NAME}:Q4_K_M").model.endswith(WHOLE[0])


def test_a_wrong_tag_gets_the_choices(repository):
    choices = "one of Q8_0, Q4_K_M, UD-Q4_K_M, BF16, Q4_K$"
    with pytest.raises(InputError, match=f"no file for F16.*{choices}"):
        download(f"{NAME}:F16")
    del repository.files[SPLIT[1]], repository.files[WHOLE[0]], repository.files[WHOLE[1]]
    with pytest.raises(InputError, match="no file for Q4_K_M"):
        download()
    with pytest.raises(InputError, match=f"lacks {SPLIT[1]}"):
        download(f"{NAME}:Q8_0")
    assert not repository.downloaded


def test_safetensors_come_first_without_a_tag(hub):
    with pytest.raises(InputError, match="holds no GGUF model"):
        download(f"{NAME}:Q4_K_M")
    hub.files[WHOLE[0]] = b"GGUF"
    assert download(f"{NAME}:Q4_K_M").model.endswith(".gguf")
    assert not download().model.endswith(".gguf")


@pytest.mark.parametrize(
    "tag,room,named",
    [
        ("Q8_0", (15, 99), "need 16,384 MiB of memory.*not downloaded$"),
        ("BF16", (15, 99), "need 16,384 MiB of memory.*wint8 they need 8,192 MiB"),
        ("Q8_0", (99, 15), "needs 16,384 MiB of disk"),
    ],
)
def test_what_cannot_fit_is_not_downloaded(repository, monkeypatch, tag, room, named):
    repository.sizes = dict.fromkeys(SPLIT, 8 * GIB) | {"m-bf16.gguf": 16 * GIB}
    set_room(monkeypatch, *room)
    with pytest.raises(InputError, match=named):
        LLM(f"{NAME}:{tag}")
    assert not repository.downloaded


def test_another_machine_downloads_the_same_files(repository, tmp_path):
    config = download(f"{NAME}:Q8_0")
    shutil.rmtree(tmp_path / "cache")
    assert as_seen_here(config) == dataclasses.replace(config, model=f"{NAME}:{SPLIT[0]}")
    assert str(ModelFiles(as_seen_here(config)).folder) == config.model
