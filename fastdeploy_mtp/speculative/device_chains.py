"""Chains of drafts whose tokens stay on the device, where the host has not waited to read them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import (
    AsyncOps,
    Backend,
    Buffer,
    Rows,
    Samples,
    SampleSpec,
    filled_buffer,
)
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.sampling.sequence import SequenceState, noise_key

_COPY_BUFFERS = 6


class Chain(NamedTuple):
    """A request's root and its drafts. Rows and positions are those before the shift."""

    sequence: SequenceState
    table: int
    block_ids: Sequence[int]
    position: int  # the root's
    length: int  # in drafts
    last_row: int  # of the target's last pass: the root is sampled from it
    unread_rows: int  # the request's in that pass, or 0 if the host knows the root

    def sample_spec(self, depth: int) -> SampleSpec:
        """For the token after its node at `depth`. Such a request's spec depends on no token."""
        return self.sequence.sample_spec((0,) * (bool(self.unread_rows) + depth))


Link = tuple[Chain, int]  # with a depth, which is 0 for the root


class DeviceChains:
    """Holds one step's chains, and fills in whatever depends on tokens that the host lacks."""

    def __init__(self, backend: Backend, ops: AsyncOps, limits: Limits, max_drafts: int) -> None:
        def ints(*shape: int, dtype: str = "int32") -> Buffer:
            return backend.buffer(shape, dtype)

        self._ops, self._block_size, self._width = ops, limits.block_size, 1 + max_drafts
        self._tokens = ints(limits.sequences * self._width)
        self._no_table = limits.sequences  # Its shift is always 0.
        self._spans, self._shifts = ints(limits.sequences, 2), ints(limits.sequences + 1)
        # Writing to a buffer that a queued launch reads would cost an upload of its own.
        self._copies = itertools.cycle([ints(limits.tokens, 3) for _ in range(_COPY_BUFFERS)])
        self._row_numbers = filled_buffer(backend, np.arange(limits.tokens, dtype=np.int32))
        self._possible_keys = ints(2 * limits.sequences * self._width, dtype="int64")
        self._keys = ints(limits.sampled_tokens, dtype="int64")
        self._best = Samples(ints(limits.sequences, 1), ints(limits.sequences, 1, dtype="float32"))
        self._first_key: dict[int, int] = {}  # by table
        self._may_shift = False

    def begin(self, chains: Sequence[Chain], num_tables: int, next_tokens: Buffer) -> None:
        """`next_tokens` still holds those of the target's last pass."""
        self._may_shift = any(chain.unread_rows > 1 for chain in chains)
        unread = [chain for chain in chains if chain.unread_rows]
        spans = [(0, 0)] * num_tables
        for chain in unread:
            spans[chain.table] = chain.last_row, chain.unread_rows
        self._spans.write(spans)
        self._ops.count_accepted(num_tables, self._spans, next_tokens, self._shifts)
        roots = [(self._place(chain, 0), chain.last_row, chain.table) for chain in unread]
        self._copy(roots, next_tokens, self._tokens)
        self._first_key = {}
        if self._may_shift and any(chain.sequence.sampling.temperature for chain in chains):
            self._write_possible_keys(chains)

    def write_last_rows(self, chains: Sequence[Chain], out: Buffer) -> None:
        copies = [(at, chain.last_row, chain.table) for at, chain in enumerate(chains)]
        self._copy(copies, self._row_numbers, out)

    def write_tokens(self, links: Sequence[tuple[int, Link]], out: Buffer) -> None:
        """Each link comes with its place in `out`."""
        copies = [(at, self._place(*link), self._no_table) for at, link in links]
        self._copy(copies, self._tokens, out)

    def shift(self, rows: Rows, size: int) -> None:
        if self._may_shift and size:
            self._ops.shift_rows(size, rows, self._shifts, self._block_size)

    def draft(
        self, links: Sequence[Link], logits: Buffer, specs: Sequence[SampleSpec], tokens: Buffer
    ) -> None:
        """The best token after each link becomes the next in its chain."""
        self._ops.sample_with_keys(logits, specs, self._best, tokens, self.noise_keys(links))
        places = (self._place(chain, depth + 1) for chain, depth in links)
        copies = [(place, row, self._no_table) for row, place in enumerate(places)]
        self._copy(copies, self._best.token_ids, self._tokens)

    def noise_keys(self, links: Sequence[Link]) -> Buffer | None:
        """For the token after each link, or None if the specs' own keys are right."""
        if not self._first_key:
            return None
        copies = [
            (row, self._first_key[chain.table] + depth, chain.table)
            for row, (chain, depth) in enumerate(links)
        ]
        self._copy(copies, self._possible_keys, self._keys)
        return self._keys

    def _write_possible_keys(self, chains: Sequence[Chain]) -> None:
        keys: list[int] = []
        for chain in chains:
            self._first_key[chain.table], sampling = len(keys), chain.sequence.sampling
            count = max(1, chain.unread_rows) + chain.length
            positions = range(chain.position + 1, chain.position + 1 + count)
            keys += [noise_key(sampling.seed, sampling.choice, each) for each in positions]
        self._possible_keys.write(keys)

    def _place(self, chain: Chain, depth: int) -> int:
        return chain.table * self._width + depth

    def _copy(self, copies: Sequence[tuple[int, int, int]], source: Buffer, out: Buffer) -> None:
        if copies:
            flat = np.fromiter(itertools.chain.from_iterable(copies), np.int32, 3 * len(copies))
            (buffer := next(self._copies)).write(flat.reshape(-1, 3))
            self._ops.copy_shifted(len(copies), buffer, self._shifts, source, out)
