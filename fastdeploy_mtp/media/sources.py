"""Gets the bytes that an image's URL or path stands for, if the options allow that place."""

import base64
import os
import stat
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.media.limits import MAX_BYTES, check_bytes

_WEB_SCHEMES = ("http", "https")
_SEND_ITSELF = "To send the image itself, write data:image/png;base64,DATA"


def scheme_of(location: str) -> str | None:
    """None for what can only be a path."""
    scheme, colon, _ = location[:8].lower().partition(":")
    return scheme if colon and scheme in ("data", "file", *_WEB_SCHEMES) else None


class ImageSources:
    def __init__(self, config: EngineConfig) -> None:
        self._hosts = {each.lower().strip("[]") for each in config.allowed_media_domains}
        self._folder: Path | None = None
        if (folder := config.allowed_local_media_path) is not None:
            self._folder = Path(os.path.realpath(os.path.expanduser(folder)))
            if not self._folder.is_dir():
                raise InputError(f"allowed_local_media_path {folder} is not a folder")

    def read(self, location: str | Path) -> bytes:
        """A string must be a URL."""
        if isinstance(location, Path):
            return self._read_file(location)
        if (scheme := scheme_of(location)) is None:
            raise InputError(
                f"its URL must begin with data:, http:, https: or file:. {_SEND_ITSELF}. A path "
                "must be written file:///path, and lie under --allowed-local-media-path"
            )
        if scheme == "data":
            return _read_data_url(location)
        if scheme == "file":
            return self._read_file(_path_in(location))
        if not self._hosts:
            raise InputError(
                "URLs are fetched only from --allowed-media-domains, and none is set. "
                + _SEND_ITSELF
            )
        return _download(location, self._hosts)

    def _read_file(self, path: Path) -> bytes:
        if self._folder is None:
            raise InputError(
                "files are read only under --allowed-local-media-path, which is not set. "
                + _SEND_ITSELF
            )
        try:
            real = Path(os.path.realpath(path))
        except ValueError:
            raise InputError("its path is not valid") from None
        # This comes first, so that no answer tells which files exist elsewhere.
        # After a loop of links, realpath leaves the rest of a path unresolved.
        if not real.is_relative_to(self._folder) or os.path.realpath(real) != str(real):
            raise InputError("its file is not under --allowed-local-media-path")
        return _read_path(real, must_be_regular=True)


def read_own(location: str) -> bytes:
    """For a path or URL that the person who runs the program gave, which may be anywhere."""
    if (scheme := scheme_of(location)) in _WEB_SCHEMES:
        return _download(location, None)
    if scheme == "data":
        return _read_data_url(location)
    path = _path_in(location) if scheme else Path(os.path.expanduser(location))
    return _read_path(path, must_be_regular=False)


def _download(url: str, hosts: Collection[str] | None) -> bytes:
    from fastdeploy_mtp.media.download import download  # Most runs need not import httpx.

    return download(url, hosts)


def _read_data_url(url: str) -> bytes:
    """The declared type is passed over: clients often get it wrong, and the bytes tell."""
    header, _, text = url.partition(",")
    if header[-7:].lower() != ";base64":
        raise InputError("a data URL must have the form data:image/png;base64,DATA")
    if text.startswith("b'"):
        raise InputError("its data is Python's spelling of bytes, b'...'. Call .decode() on them")
    check_bytes((len(text) - text.count("\n") - text.count("\r") - text[-2:].count("=")) * 3 // 4)
    try:
        return base64.urlsafe_b64decode(text + "==")  # It takes both alphabets.
    except ValueError:
        raise InputError("its data is not valid base64") from None


def _path_in(url: str) -> Path:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = None
    if not parts or parts.netloc not in ("", "localhost") or not parts.path.startswith("/"):
        raise InputError("a file URL must have the form file:///absolute/path")
    return Path(unquote(parts.path))


def _read_path(path: Path, must_be_regular: bool) -> bytes:
    try:
        # Even opening a pipe or a device can block.
        if must_be_regular and not stat.S_ISREG(path.lstat().st_mode):
            raise InputError("its path is not that of a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"its file cannot be read: {error.strerror}") from None
    check_bytes(len(data))
    return data
