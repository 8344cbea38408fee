"""What the hub can tell about a model's weights before they are downloaded."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from fastdeploy_mtp.formats.model_folder import listed_weight_files

_REQUESTS_AT_ONCE = 8


class RemoteTensor(NamedTuple):
    name: str
    dtype: str
    size: int


class RemoteWeights:
    """A mirror may serve files but no listing or headers. What it does not tell counts as 0."""

    def __init__(self, model: str, snapshot: Path) -> None:
        """`snapshot` is the folder in the cache, which holds the settings so far."""
        from huggingface_hub import HfApi
        from huggingface_hub.hf_api import RepoFile

        self._model, self._commit, self._api = model, snapshot.name, HfApi()
        wanted = {path.name for path in listed_weight_files(snapshot)} or {"model.safetensors"}
        self._sizes: dict[str, int] = {}
        with contextlib.suppress(Exception):  # The hub client passes on its HTTP library's errors.
            for each in self._api.list_repo_tree(model, revision=self._commit):
                if isinstance(each, RepoFile) and each.path in wanted:
                    self._sizes[each.path] = each.size
        self.stored_bytes = sum(self._sizes.values())

    def tensors(self) -> list[RemoteTensor]:
        paths = [path for path in self._sizes if path.endswith(".safetensors")]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            return [tensor for header in threads.map(self._header, paths) for tensor in header]

    def _header(self, path: str) -> list[RemoteTensor]:
        try:
            header = self._api.parse_safetensors_file_metadata(
                self._model, path, revision=self._commit
            )
        except Exception:  # As above
            return []
        return [
            RemoteTensor(name, each.dtype, each.parameter_count)
            for name, each in header.tensors.items()
        ]
