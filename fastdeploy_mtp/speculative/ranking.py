"""Turns a drafter's logits into the tokens that the target is likeliest to choose."""

from collections.abc import Sequence
from math import exp
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import Backend, Buffer, LogitEdits, Samples, SampleSpec, filled_buffer
from fastdeploy_mtp.speculative.budget import AdaptiveBudget
from fastdeploy_mtp.speculative.device_chains import DeviceChains, Link
from fastdeploy_mtp.speculative.proposer import DraftStep
from fastdeploy_mtp.speculative.tree import Node

LEAST_PROBABILITY = 1e-6
_ALWAYS_RATED = 3  # More pay only where verifying is nearly free, as behind a slow link.


class Ranking(NamedTuple):
    """Of one row of logits, best first."""

    token_ids: list[int]
    logprobs: list[float]

    def worth_offering(self, parent: Node, step: DraftStep) -> list[tuple[int, float]]:
        """Tokens with their probabilities."""
        alternatives = []
        for rank in range(step.max_children):
            probability = exp(self.logprobs[rank])
            is_wanted = rank < _ALWAYS_RATED or parent.chance * probability > step.min_chance / 2
            if rank and (probability < LEAST_PROBABILITY or not is_wanted):
                break
            probability = probability if probability > 0 else LEAST_PROBABILITY
            alternatives.append((self.token_ids[rank], probability))
        return alternatives


class DraftRanker:
    def __init__(
        self, backend: Backend, token_of_column: np.ndarray, vocab_size: int, max_rows: int
    ) -> None:
        """The drafter's logits may have other columns than the target has tokens."""
        self._backend, shape = backend, (max_rows, AdaptiveBudget.max_children)
        self._ranked = Samples(backend.buffer(shape, "int32"), backend.buffer(shape, "float32"))
        self._token_of_column = filled_buffer(backend, token_of_column)
        # A token may have no column, or with another tokenizer several.
        self._by_token = np.argsort(token_of_column, kind="stable").astype(np.int32)
        self._num_columns = np.bincount(token_of_column, minlength=vocab_size)
        self._ends = self._num_columns.cumsum()

    def rank(self, logits: Buffer, specs: Sequence[SampleSpec]) -> list[Ranking]:
        """Under the target's own sampling settings, noise included."""
        specs = list(map(self._by_column, specs))
        self._backend.rank_drafts(logits, specs, self._ranked, self._token_of_column)
        token_ids = self._ranked.token_ids.read(len(specs)).tolist()
        return list(map(Ranking, token_ids, self._ranked.logprobs.read(len(specs)).tolist()))

    def extend_chains(self, logits: Buffer, links: Sequence[Link], on_device: DeviceChains) -> None:
        """As rank(), but only the best token is kept, and the host does not wait for it."""
        specs = [self._by_column(chain.sample_spec(depth)) for chain, depth in links]
        on_device.draft(links, logits, specs, self._token_of_column)

    def _by_column(self, spec: SampleSpec) -> SampleSpec:
        edits = spec.edits
        if edits is None:
            return spec
        counts = self._num_columns[edits.columns]
        kept = np.repeat(np.arange(len(counts)), counts)
        firsts = self._ends[edits.columns] - counts.cumsum()
        columns = self._by_token[firsts[kept] + np.arange(len(kept))]
        edits = LogitEdits(columns, edits.repetition_penalties[kept], edits.biases[kept])
        return spec._replace(edits=edits)
