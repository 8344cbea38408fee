"""Picks one of a repository's GGUF models, from the cache or the hub, and downloads it."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.gguf.files import models_among, part_names, type_tag

_DEFAULT_TAG = "Q4_K_M"  # as in llama.cpp
_TAGGED = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*):(?P<tag>.*)")
_OTHER_WEIGHTS = re.compile(r"(adapter_)?model[^/]*\.(safetensors|pdparams)")


class Download(NamedTuple):
    """What is about to be downloaded. A size that the hub does not tell counts as 0."""

    cache: Path
    tag: str | None
    stored_bytes: int
    missing_bytes: int


CheckDownload = Callable[[Download], None]


class Listing(NamedTuple):
    commit: str
    names: list[str]

    @property
    def has_only_gguf(self) -> bool:
        has_others = any(map(_OTHER_WEIGHTS.fullmatch, self.names))
        return bool(models_among(self.names)) and not has_others


def split_tag(model: str) -> tuple[str, str | None]:
    """Such as owner/name and Q4_K_M."""
    found = _TAGGED.fullmatch(model)
    return (found["repository"], found["tag"]) if found else (model, None)


def list_repository(repository: str) -> Listing:
    from huggingface_hub import HfApi

    info = HfApi().model_info(repository)
    return Listing(info.sha or "main", [each.rfilename for each in info.siblings or ()])


def find_cached(
    cache: Path, repository: str, tag: str | None, *, loosely: bool = False
) -> Path | None:
    """The newest complete copy. The hub may have a better match than one that is found loosely."""
    snapshots = (cache / _folder_name(repository) / "snapshots").glob("*")
    for snapshot in sorted(snapshots, key=os.path.getmtime, reverse=True):
        names = [each.relative_to(snapshot).as_posix() for each in snapshot.rglob("*")]
        found = _matching(models_among(names), tag, loosely)
        if len(found) == 1 and all((snapshot / each).exists() for each in part_names(found[0])):
            return snapshot / found[0]
    return None


def choose(repository: str, listing: Listing, tag: str | None) -> str:
    """The name of its first part."""
    if not (models := models_among(listing.names)):
        raise InputError(f"{repository} holds no GGUF model. Name it without :{tag}")
    if len(found := _matching(models, tag, loosely=True)) == 1:
        if missing := sorted({*part_names(found[0])} - {*listing.names}):
            raise InputError(f"{repository} lacks {missing[0]}, which is a part of that model")
        return found[0]
    tags = [type_tag(name) for name in models]
    choices = [
        own if own and tags.count(own) == 1 else name
        for name, own in zip(models, tags, strict=True)
        if not found or name in found
    ]
    raise InputError(
        f"{repository} has {'several files' if found else 'no file'} for {tag or _DEFAULT_TAG}. "
        f"Name it as {repository}:TAG, with one of {', '.join(choices)}"
    )


def _matching(models: Sequence[str], tag: str | None, loosely: bool) -> list[str]:
    """By the whole path, or else by the type, or else loosely, by any words of the path."""
    if loosely and not tag and len(models) == 1:
        return list(models)
    wanted = (tag or _DEFAULT_TAG).upper()
    words = re.compile(rf"(?<![A-Z0-9]){re.escape(wanted)}(?!\w)")
    return (
        [name for name in models if wanted in map(str.upper, part_names(name))]
        or [name for name in models if type_tag(name) == wanted]
        or [name for name in models if loosely and words.search(name.upper())]
    )


def plan_download(cache: Path, repository: str, commit: str, name: str) -> Download:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    parts, sizes = set(part_names(name)), {}
    with contextlib.suppress(Exception):  # A mirror may serve files but no sizes.
        for each in HfApi().list_repo_tree(repository, revision=commit, recursive=True):
            if isinstance(each, RepoFile) and each.path in parts:
                sizes[each.path] = each.size
    snapshot = cache / _folder_name(repository) / "snapshots" / commit
    missing = sum(size for path, size in sizes.items() if not (snapshot / path).exists())
    return Download(cache, type_tag(name), sum(sizes.values()), missing)


def download(cache: Path, repository: str, commit: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    paths = [
        hf_hub_download(repository, each, revision=commit, cache_dir=cache)
        for each in part_names(name)
    ]
    return Path(paths[0])


def cache_folder(download_dir: str | None) -> Path:
    from huggingface_hub import constants

    return (
        Path(download_dir or os.environ.get("FD_MODEL_CACHE") or constants.HF_HUB_CACHE)
        .expanduser()
        .absolute()
    )


def _folder_name(repository: str) -> str:
    return f"models--{repository.replace('/', '--')}"
