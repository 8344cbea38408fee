"""The ops that choose tokens and check drafts against them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fastdeploy_mtp.backend.layers import Rows
from fastdeploy_mtp.backend.memory import Buffer

REJECTED = -1


class LogitEdits(NamedTuple):
    """Changes to distinct columns: the repetition penalty is applied, then the bias is added."""

    columns: np.ndarray
    repetition_penalties: np.ndarray
    biases: np.ndarray


class SampleSpec(NamedTuple):
    """How to sample one row. A token's noise depends only on `noise_key` and the token's id."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    noise_key: int = 0  # below 2**63
    num_logprobs: int = -1  # 0 gives only the sampled token's; -1 gives none
    edits: LogitEdits | None = None
    allowed: bytes | None = None  # a bit for each token id, lowest first


@dataclass(frozen=True)
class Samples:
    """Column 0 is the sampled token; the likeliest tokens follow."""

    token_ids: Buffer
    logprobs: Buffer


class SamplingOps(Protocol):
    def sample(self, logits: Buffer, specs: Sequence[SampleSpec], out: Samples) -> None: ...

    def rank_drafts(
        self, logits: Buffer, specs: Sequence[SampleSpec], out: Samples, token_of_column: Buffer
    ) -> None:
        """Fills `out` with the tokens that would come nearest to being sampled, best first.

        A token's score is its edited logit plus the temperature times its noise, or -inf if it is
        filtered out. The logprobs are the log-softmax of the scores.
        """

    def verify_drafts(
        self, count: Buffer, sampled_rows: Buffer, samples: Samples, rows: Rows, next_tokens: Buffer
    ) -> None:
        """Sets each sampled row's next token: its sample, or REJECTED for a draft that fell."""
