"""A model that cannot be had or served is refused before its weights are downloaded."""

import json
import shutil
import socket
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download

from fastdeploy_mtp import InputError, host
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.loader import before_download
from fastdeploy_mtp.loader.device_memory import memory_of_workers
from fastdeploy_mtp.loader.model_files import ModelFiles, with_local_folders
from tests import tiny
from tests.loader.mock_hub import NAME, TOKEN, serving

GIB = 1 << 30
DENSE = {"model.layers.0.mlp.up_proj.weight": ("BF16", 8, GIB)}  # 16 GiB


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    resolve = socket.getaddrinfo

    def only_loopback(address, *rest, **options):
        assert address == "127.0.0.1"
        return resolve(address, *rest, **options)

    with serving() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        for module in (constants, file_download):  # Older clients keep a copy in the second.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("FD_MODEL_CACHE", str(tmp_path / "cache"))
        hub.publish(tiny_model)
        yield hub


def download(model=NAME, **options):
    return with_local_folders(EngineConfig.from_options({"model": model, **options}))


def set_room(monkeypatch, memory, disk=1000):
    monkeypatch.setattr(before_download, "memory_of_workers", lambda _: memory * GIB)
    usage = SimpleNamespace(total=1000 * GIB, free=disk * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def test_a_gated_model_says_how_to_log_in(hub, monkeypatch):
    hub.is_gated = True
    with pytest.raises(InputError, match=rf"gated.*No token.*{hub.url}/{NAME}.*hf auth login"):
        download()
    with pytest.raises(InputError, match=r"Check the name.*private.*HF_TOKEN"):
        download("owner/other")
    monkeypatch.setenv("HF_TOKEN", "refused")
    with pytest.raises(InputError, match=r"gated.*Your token has no access"):
        download()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert ModelFiles(EngineConfig(NAME)).name == NAME


def test_a_copy_without_the_model_card_is_complete(hub, tmp_path):
    hub.files["README.md"] = b"# A model"
    folder = download().model
    [card] = tmp_path.rglob("README.md")
    card.unlink()
    hub.is_gated = True
    assert download().model == folder


@pytest.mark.parametrize(
    "file,contents,named",
    [
        ("config.json", tiny.CONFIGS["llama"] | {"model_type": "gpt2"}, "gpt2"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
    ],
)
def test_what_is_not_supported_is_not_downloaded(hub, file, contents, named):
    hub.files[file] = json.dumps(contents).encode()
    with pytest.raises(InputError, match=f"{named}.* not supported"):
        download()
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize(
    "room,options,named",
    [
        ((10,), {}, r"16,384 MiB .* 10,240 MiB .*wint8 they need 8,192 .*wint4 they need 4,608"),
        ((5,), {"quantization": "wint8"}, r"need 8,192 MiB.*downloaded. With quantization wint4"),
        ((4,), {"tensor_parallel_size": 2}, "available to 2 workers"),
        ((20, 15), {}, r"needs 16,38\d MiB of disk.* 15,360 MiB free.*FD_MODEL_CACHE"),
    ],
)
def test_what_cannot_fit_is_not_downloaded(hub, monkeypatch, room, options, named):
    hub.publish_header(DENSE)
    set_room(monkeypatch, *room)
    with pytest.raises(InputError, match=named):
        download(**options)
    assert "model.safetensors" not in hub.downloaded


PACKED = {"model.layers.0.mlp.experts.down_proj_blocks": ("U8", 8, GIB)}
NEVER_LOADED = dict.fromkeys(
    ("model.visual.layers.0.weight", "model.layers.2.enorm.weight", "lm_head.weight"),
    ("BF16", 8, GIB),
)


@pytest.mark.parametrize(
    "tensors,memory,options",
    [
        (DENSE, 9, {"quantization": "wint8"}),
        (DENSE, 1, {"pipeline_parallel_size": 2, "distributed_executor_backend": "ray"}),
        ({"model.layers.0.mlp.up_proj.weight": ("F32", 4, GIB)}, 9, {}),
        (PACKED | NEVER_LOADED, 9, {}),
    ],
)
def test_what_may_fit_is_downloaded(hub, monkeypatch, tensors, memory, options):
    hub.publish_header(tensors)
    set_room(monkeypatch, memory)
    download(**options)
    assert "model.safetensors" in hub.downloaded


def test_packed_experts_do_not_shrink_and_missing_headers_refuse_nothing(hub, monkeypatch):
    hub.publish_header(PACKED)
    set_room(monkeypatch, 7)
    with pytest.raises(InputError, match=r"need 8,192 MiB.*not downloaded$"):
        download()
    hub.serves_headers = False
    download()


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_back_end_is_asked_for_its_memory(stages):
    config = EngineConfig("m", backend="cpu", pipeline_parallel_size=stages)
    assert memory_of_workers(config) == pytest.approx(host.available_memory(), rel=0.3)


def test_a_back_end_that_cannot_start_stops_the_download(hub):
    hub.publish_header({"model.layers.0.mlp.up_proj.weight": ("BF16", 1, GIB)})
    with pytest.raises(InputError, match="backend 'absent'"):
        download(backend="absent")
    assert "model.safetensors" not in hub.downloaded


def test_a_revision_a_download_dir_and_another_tokenizer(hub, tiny_model, tmp_path):
    config = download(revision="v2", download_dir=tmp_path / "mine", tokenizer=tiny_model)
    assert config.model.startswith(str(tmp_path / "mine")) and not (tmp_path / "cache").exists()
    assert [path.name for path in tmp_path.glob("mine/*/refs/*")] == ["v2"]
    assert ModelFiles(config).source.tokenizer_folder == tiny_model
    with pytest.raises(InputError, match="not the folder"):
        download(tiny_model, revision="v2")
