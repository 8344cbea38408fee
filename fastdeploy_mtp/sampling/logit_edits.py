"""Penalties, biases and bans for one request, kept up as its tokens are committed."""

from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.backend import LogitEdits
from fastdeploy_mtp.ipc.messages import Sampling

_ENTRY = np.dtype(
    [("token_id", "i4"), ("bias", "f4"), ("in_prompt", "?"), ("stops", "?"), ("outputs", "i4")]
)


def only(token: int) -> LogitEdits:
    """Edits after which no other token can be chosen."""
    return LogitEdits(np.array([token], "i4"), np.ones(1, "f4"), np.array([1e30], "f4"))


class LogitEditor:
    """Repetition counts the prompt too; presence and frequency count only the output."""

    def __init__(self, sampling: Sampling, prompt_token_ids: Sequence[int]) -> None:
        self._sampling = sampling
        self._has_penalties = bool(
            sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
        )
        self._index_of_token: dict[int, int] = {}
        self._entries = np.zeros(0, _ENTRY)
        self._set("bias", list(sampling.logit_bias), list(sampling.logit_bias.values()))
        if sampling.min_tokens:
            self._set("stops", list(sampling.stop_token_ids), True)
        if sampling.repetition_penalty != 1:
            self._set("in_prompt", prompt_token_ids, True)
        self._set("bias", [run[0] for run in sampling.banned if len(run) == 1], -np.inf)
        self._banned_after: dict[tuple[int, ...], list[int]] = {}
        for *start, last in sampling.banned:
            if start:
                self._banned_after.setdefault(tuple(start), []).append(last)
        self._ban_lengths = set(map(len, self._banned_after))
        self._recent: tuple[int, ...] = ()
        self.reads_outputs = self._has_penalties or bool(self._ban_lengths)

    def commit(self, token_ids: Sequence[int]) -> None:
        if self._ban_lengths:
            self._recent = (*self._recent, *token_ids)[-max(self._ban_lengths) :]
        if self._has_penalties:
            indices = self._indices(token_ids)
            np.add.at(self._entries["outputs"], indices, 1)

    def edits(self, drafts: Sequence[int], may_stop: bool) -> LogitEdits | None:
        sampling = self._sampling
        if may_stop and not (self._has_penalties or sampling.logit_bias or sampling.banned):
            return None
        # A rejected draft leaves an entry behind, but one that changes nothing.
        drafted = self._indices(drafts if self._has_penalties else ())
        history = (*self._recent, *drafts)
        endings = (self._banned_after.get(history[-length:], ()) for length in self._ban_lengths)
        banned = self._indices([token for tokens in endings for token in tokens])
        entries = self._entries
        counts = entries["outputs"].astype(np.float32)
        np.add.at(counts, drafted, 1)
        in_output = counts > 0
        repetition = np.where(in_output | entries["in_prompt"], sampling.repetition_penalty, 1)
        biases = entries["bias"] - counts * np.float32(sampling.frequency_penalty)
        biases -= in_output * np.float32(sampling.presence_penalty)
        biases[banned] = -np.inf
        if not may_stop:
            biases[entries["stops"]] = -np.inf
        return LogitEdits(entries["token_id"].copy(), repetition.astype(np.float32), biases)

    def _set(self, field: str, token_ids: Sequence[int], values: object) -> None:
        indices = self._indices(token_ids)
        self._entries[field][indices] = values

    def _indices(self, token_ids: Sequence[int]) -> np.ndarray:
        """Where the tokens' entries are, adding those that are missing."""
        known = self._index_of_token
        indices = np.array([known.setdefault(each, len(known)) for each in token_ids], np.intp)
        if missing := len(known) - len(self._entries):
            self._entries = np.concatenate([self._entries, np.zeros(missing, _ENTRY)])
            self._entries["token_id"][indices] = token_ids
        return indices
