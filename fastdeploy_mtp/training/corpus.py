"""The generated chats that a head learns from, kept on disk in shards."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.versioned import write_whole
from fastdeploy_mtp.self_chat.generator import Chat


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is damaged ({error}); remove it to go on without it") from None


class Corpus:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.chats: list[Chat] = []
        for path in sorted(folder.glob("chats-*.safetensors")):
            shard = read_tensors(path)
            ends = shard["ends"][:-1]
            self.chats += map(
                Chat,
                np.split(shard["token_ids"], ends),
                np.split(shard["hidden"], ends),
                np.split(shard.get("taps", shard["hidden"][:, :0]), ends),
                shard["answer_starts"].tolist(),
                shard["held_out"].tolist(),
            )
        self._num_saved = len(self.chats)

    def select(self, *, held_out: bool) -> list[Chat]:
        return [chat for chat in self.chats if chat.held_out == held_out]

    def save(self) -> None:
        """Writes the chats added since the last call."""
        fresh = self.chats[self._num_saved :]
        if not fresh:
            return
        shard = {
            "token_ids": np.concatenate([chat.token_ids for chat in fresh]),
            "hidden": np.concatenate([chat.hidden for chat in fresh]),
            "taps": np.concatenate([chat.aux for chat in fresh]),
            "ends": np.cumsum([len(chat.token_ids) for chat in fresh]),
            "answer_starts": np.array([chat.answer_start for chat in fresh]),
            "held_out": np.array([chat.held_out for chat in fresh]),
        }
        write_whole(self._folder / f"chats-{time.time_ns()}.safetensors", save(shard))
        self._num_saved = len(self.chats)


def count_tokens(chats: Sequence[Chat]) -> int:
    return sum(len(chat.token_ids) for chat in chats)
