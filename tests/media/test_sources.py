"""Images come only from the places that the options allow."""

import asyncio
import base64
import os

import pytest

from fastdeploy_mtp import InputError
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.media import limits
from fastdeploy_mtp.media.sources import ImageSources, read_own
from tests.media.files import RED, data_url, image_host


def read(location, **options):
    return ImageSources(EngineConfig.from_options({"model": "m", **options})).read(location)


@pytest.fixture(scope="module")
def host():
    with image_host() as host:
        yield host


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "images").mkdir()
    (tmp_path / "images-private").mkdir()
    for path in (folder / "a b.png", tmp_path / "images-private/a.png"):
        path.write_bytes(RED)
    (folder / "inside").symlink_to("a b.png")
    (folder / "outside").symlink_to(tmp_path / "images-private")
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    with (folder / "large").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    return folder


def test_base64_may_be_wrapped_unpadded_or_for_urls():
    data = bytes(range(256))
    for text in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        assert read(f"DATA:;base64,{text.decode()}") == data


@pytest.mark.parametrize(
    "url,named",
    [
        ("data:image/png,abc", "base64,DATA"),
        ("data:;base64,a", "not valid base64"),
        ("data:;base64,é", "not valid base64"),
        ("cat.png", "must begin with"),
        ("file://host/a", "file:///absolute"),
    ],
)
def test_a_bad_url_is_named(url, named):
    with pytest.raises(InputError, match=named):
        read(url)


def test_data_has_a_limit():
    with pytest.raises(InputError, match="20 MiB"):
        read(data_url(bytes(limits.MAX_BYTES + 1)))


def test_by_default_only_the_users_own_argument_is_fetched_or_read(host, folder):
    host.asked.clear()
    path = folder / "a b.png"
    for location, flag in [
        (f"{host.url}/red", "--allowed-media-domains"),
        (path.as_uri(), "--allowed-local-media-path"),
        (path, "--allowed-local-media-path"),
    ]:
        with pytest.raises(InputError, match=flag):
            read(location)
    assert not host.asked
    assert read_own(f"{host.url}/red") == read_own(str(path)) == read_own(path.as_uri()) == RED


def test_an_allowed_host_is_followed_even_from_an_event_loop(host):
    async def fetch():
        url = f"http://localhost:{host.server_port}/to?{host.url}/red"
        return read(url, allowed_media_domains=["LocalHost", "127.0.0.1"])

    assert asyncio.run(fetch()) == RED


@pytest.mark.parametrize(
    "url,named",
    [
        ("http://localhost:PORT/red", "is on 'localhost', which is not among"),
        ("http://127.0.0.1@localhost:PORT/red", "is on 'localhost'"),
        ("HOST/to?http://localhost:PORT/red", "redirected to 'localhost'"),
        ("HOST/to?file:///absent.png", "not a valid http"),
        ("HOST/to", "more than 5 times"),
        ("HOST/absent", "status 404"),
        ("HOST/declared", "20 MiB"),
        ("HOST/endless", "20 MiB"),
        ("HOST/hang-up", "download failed"),
        ("http://127.0.0.1:x/red", "port"),
        ("http://127.0.0.1:99999/red", "valid|port"),
    ],
)
def test_a_download_is_refused_by_its_cause(host, url, named):
    host.asked.clear()
    url = url.replace("HOST", host.url).replace("PORT", str(host.server_port))
    with pytest.raises(InputError, match=named):
        read(url, allowed_media_domains="127.0.0.1")
    assert "/red" not in host.asked


def test_a_trickle_does_not_keep_a_download_alive(host, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DOWNLOAD_SECONDS", 0.3)
    with pytest.raises(InputError, match=r"more than 0\.3 s"):
        read(f"{host.url}/trickle", allowed_media_domains="127.0.0.1")


def test_files_under_the_folder_are_read(folder):
    (link := folder.with_name("link")).symlink_to(folder)
    for location in [(folder / "a b.png").as_uri(), folder / "inside", link / "inside"]:
        assert read(location, allowed_local_media_path=link) == RED
    with pytest.raises(InputError, match="not a folder"):
        read("", allowed_local_media_path=folder / "absent")


@pytest.mark.parametrize(
    "name,named",
    [
        ("../images-private/a.png", "not under"),
        ("%2e%2e/images-private/a.png", "not under"),
        ("outside/a.png", "not under"),
        ("outside/absent.png", "not under"),
        ("absent.png", "No such file"),
        ("", "regular file"),
        ("pipe", "regular file"),
        ("loop", "regular file"),
        ("loop/../outside/a.png", "not under"),
        ("large", "20 MiB"),
        ("a%00", "not valid"),
    ],
)
def test_other_files_are_refused(folder, name, named):
    with pytest.raises(InputError, match=named):
        read(f"{folder.as_uri()}/{name}", allowed_local_media_path=folder)
