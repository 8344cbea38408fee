"""Finds a model's folder or GGUF file, on disk or on the Hugging Face Hub."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.gguf.files import first_part, is_gguf, only_model_in
from fastdeploy_mtp.formats.model_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    FASTDEPLOY_SCALES,
    MODEL_CARD,
    MODELOPT_CONFIG,
    MTP_FOLDER,
    PROBE_FILE,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    TORCH_WEIGHTS,
    holds_adapter,
    listed_weight_files,
    published_drafter,
    weight_files,
)
from fastdeploy_mtp.formats.text_files import read_json
from fastdeploy_mtp.loader import gguf_hub
from fastdeploy_mtp.loader.gguf_hub import CheckDownload, Listing
from fastdeploy_mtp.loader.remote_weights import RemoteWeights

_SETTINGS_FILES = [
    "config.json",
    ADAPTER_CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
    FASTDEPLOY_SCALES,
    PROBE_FILE,
    *PROCESSOR_FILES,
    "model*.index.json",
    f"{MTP_FOLDER}/*.json",
]
# A copy that an earlier release downloaded is complete without these.
_OPTIONAL_FILES = [MODEL_CARD, MODELOPT_CONFIG]
_SAFETENSORS = ["model*.safetensors", "gptq_model*.safetensors", f"{MTP_FOLDER}*.safetensors"]
_PDPARAMS = ["model*.pdparams", f"{MTP_FOLDER}/*.pdparams"]
_OLDER_TOKENIZER_FILES = [*TOKENIZER_FILES, "merges.txt", "added_tokens.json"]
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
Check = Callable[[Path], None]
_Downloader = Callable[..., Any]


def locate(
    model: str,
    *,
    weights: bool = True,
    check: Check | None = None,
    revision: str | None = None,
    may_be_adapter: bool = False,
    check_gguf: CheckDownload | None = None,
    download_dir: str | None = None,
) -> Path:
    """The folder for a path or a hub name, downloading what is missing.

    `check` is given the folder before the weights are downloaded into it, and may refuse them.
    A GGUF model is given by its first file, and has no settings apart from its weights.
    """
    folder = Path(model).expanduser()
    if not revision and (gguf := _locate_gguf(model, check_gguf, download_dir)):
        return gguf.absolute()
    if revision and (folder.is_file() or gguf_hub.split_tag(model)[1] is not None):
        raise InputError(f"a revision cannot be chosen for the GGUF model {model}")
    if folder.is_file():
        raise InputError(f"{model} is a file, but not GGUF; give the folder that holds config.json")
    if not folder.is_dir():
        if model.count("/") > 1 or model.startswith((".", "/", "~")):
            raise InputError(f"the folder {model} does not exist")
        folder = _download(_downloader(model, revision, download_dir), model, weights, check)
    if not may_be_adapter and holds_adapter(folder):
        raise InputError(f"{model} holds a LoRA adapter, which only `model` may name")
    return folder.absolute()


def hub_name(folder: Path) -> str | None:
    """The name of the model, if the folder is in Hugging Face's cache."""
    pattern = r".*/models--([^/]+)/snapshots/[^/]+(?:/(.*\.(?i:gguf)))?"
    if not (cached := re.fullmatch(pattern, folder.as_posix())):
        return None
    return cached[1].replace("--", "/") + (f":{cached[2]}" if cached[2] else "")


def _locate_gguf(model: str, check: CheckDownload | None, download_dir: str | None) -> Path | None:
    """None for a model in another form, which comes first where there are both."""
    path = Path(model).expanduser()
    if path.is_dir():
        has_others = any(path.glob("*config.json")) and weight_files(path)
        return None if has_others else only_model_in(path)
    if path.exists():
        return first_part(path) if is_gguf(path) else None
    repository, tag = gguf_hub.split_tag(model)
    if tag is None:
        if model.lower().endswith(".gguf"):
            raise InputError(f"the file {model} does not exist")
        if model.count("/") != 1 or model.startswith((".", "/", "~")):
            return None
        if _complete_copy(_downloader(model, None, download_dir)):
            return None
    cache = gguf_hub.cache_folder(download_dir)
    if tag is not None and (cached := gguf_hub.find_cached(cache, repository, tag)):
        return cached
    try:
        with _explaining_failure(repository):
            listing = gguf_hub.list_repository(repository)
    except InputError:
        # Without a tag it may be a model in another form, whose download will say what is wrong.
        if (cached := gguf_hub.find_cached(cache, repository, tag, loosely=True)) or tag is None:
            return cached
        raise
    if tag is None and not listing.has_only_gguf:
        return None
    return _download_gguf(cache, repository, listing, tag, check)


def _download_gguf(
    cache: Path, repository: str, listing: Listing, tag: str | None, check: CheckDownload | None
) -> Path:
    name = gguf_hub.choose(repository, listing, tag)
    if cached := gguf_hub.find_cached(cache, repository, name):
        return cached
    if check:
        check(gguf_hub.plan_download(cache, repository, listing.commit, name))
    with _explaining_failure(repository):
        return gguf_hub.download(cache, repository, listing.commit, name)


def _is_complete(folder: Path) -> bool:
    if (folder / ADAPTER_CONFIG).exists():  # Its weights are downloaded last.
        return all(map(Path.exists, [folder / ADAPTER_WEIGHTS, *listed_weight_files(folder)]))
    config = read_json(folder / "config.json", required=False)
    if published_drafter(config) and (folder / TORCH_WEIGHTS).exists():
        return True
    for each in [folder, *folder.glob(f"{MTP_FOLDER}/")]:
        if not (files := listed_weight_files(each)) or not all(map(Path.exists, files)):
            return False
    is_head = "base_fingerprint" in config or bool(published_drafter(config))
    return bool(config) and (is_head or any((folder / name).exists() for name in TOKENIZER_FILES))


def _downloader(model: str, revision: str | None, download_dir: str | None) -> _Downloader:
    from huggingface_hub import snapshot_download

    cache = gguf_hub.cache_folder(download_dir)
    return functools.partial(snapshot_download, model, revision=revision, cache_dir=cache)


def _complete_copy(download: _Downloader) -> Path | None:
    """It starts at once, and starts offline."""
    with contextlib.suppress(OSError, ValueError):
        folder = Path(download(local_files_only=True, allow_patterns=_SETTINGS_FILES))
        if _is_complete(folder):
            return folder
    return None


def _download(download: _Downloader, model: str, weights: bool, check: Check | None) -> Path:
    if folder := _complete_copy(download):
        return folder
    with _explaining_failure(model):
        folder = Path(download(allow_patterns=_SETTINGS_FILES + _OPTIONAL_FILES))
        # The rest must be of the same commit as the settings.
        download = functools.partial(download, revision=folder.name)
        # The older forms are often published beside the newer.
        if not (folder / "tokenizer.json").exists():
            download(allow_patterns=_OLDER_TOKENIZER_FILES)
    # Only an adapter's weights tell its vocabulary's size, and whether its base is beside it.
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    if not weights and not is_adapter:
        return folder
    if is_adapter and not RemoteWeights(model, folder).stored_bytes:
        check = None  # Some trainers save a config.json that describes no weights here.
    if check and (folder / "config.json").exists():
        check(folder)
    with _explaining_failure(model):
        download(allow_patterns=_SAFETENSORS)
        if not any(folder.glob("*.safetensors")):
            is_drafter = published_drafter(read_json(folder / "config.json", required=False))
            download(allow_patterns=[TORCH_WEIGHTS] if is_drafter else _PDPARAMS)
        if is_adapter:
            download(allow_patterns=[ADAPTER_WEIGHTS])
    return folder


@contextlib.contextmanager
def _explaining_failure(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub client passes on its HTTP library's own errors.
        raise InputError(_explain(model, error)) from error


def _explain(model: str, error: BaseException) -> str:
    from huggingface_hub import constants, errors, get_token

    cause: BaseException | None = error
    while cause and not isinstance(cause, errors.HfHubHTTPError):
        cause = cause.__cause__  # A refusal may be reported as a file that the cache lacks.
    if isinstance(cause, errors.GatedRepoError):
        token = "Your token has no access to it" if get_token() else "No token is set"
        return (
            f"{model} is a gated model. {token}. Ask for access at {constants.ENDPOINT}/{model}, "
            f"and then {_LOG_IN}"
        )
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status in (401, 403) or isinstance(cause, errors.RepositoryNotFoundError):
        whom = "your token" if get_token() else "those who are not logged in"
        return (
            f"{model!r} is not a folder, and Hugging Face shows no such model to {whom} (status "
            f"{status}). Check the name. If the model is private, {_LOG_IN}"
        )
    reason = str(error).strip().partition("\n")[0]
    return f"{model!r} is not a folder, and could not be downloaded from Hugging Face: {reason}"
