"""Sampling and ranking of drafts. Each chunk of a row finds its best, and those are merged."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from fastdeploy_mtp.backend import SampleSpec

from . import EXACT, Array
from .scores import (
    FLOATS,
    INTS,
    gumbel,
    load_logits,
    own_filters,
    own_row,
    own_scale,
    padded,
    weights_of,
)
from .top_filters import CANDIDATES, find_floors

_CHUNK = 4096
_LEADERS = 32  # A chunk has room for the scores of its best, and the last place holds a sum.
_PLACES = tl.constexpr(_LEADERS)
_NONE = tl.constexpr(1 << 30)


class Recipes(NamedTuple):
    floats: Array
    ints: Array
    masks: Array
    keys: Array  # A row's noise key is the first value in its row of this.
    edits: tuple[Array, Array, Array]  # their columns, their values, and room for the old logits


@triton.jit(do_not_specialize=["undo"])
def _edit(
    logits: tl.tensor,
    ints: tl.tensor,
    columns: tl.tensor,
    edits: tl.tensor,
    saved: tl.tensor,
    size: tl.tensor,
    undo: tl.tensor,
) -> None:
    """Edits are made in place and then undone, which spares a copy of the logits."""
    logits += tl.program_id(0).to(tl.int64) * size
    ints += INTS * tl.program_id(0)
    end = tl.load(ints + 4).to(tl.int32)
    for first in range(tl.load(ints + 3).to(tl.int32), end, 1024):
        at = first + tl.arange(0, 1024)
        edited = logits + tl.load(columns + at, at < end, 0)
        if undo != 0:
            tl.store(edited, tl.load(saved + at, at < end), at < end)
        else:
            old, penalty = tl.load(edited, at < end, 0.0), tl.load(edits + 2 * at, at < end, 1.0)
            new = tl.where(old > 0, old / penalty, old * penalty)
            tl.store(saved + at, old, at < end)
            tl.store(edited, new + tl.load(edits + 2 * at + 1, at < end, 0.0), at < end)


@triton.jit
def _find_peaks(
    logits: tl.tensor,
    token_of_column: tl.tensor,
    floats: tl.tensor,
    ints: tl.tensor,
    masks: tl.tensor,
    peaks: tl.tensor,
    size: tl.tensor,
    block: tl.constexpr,
) -> None:
    if tl.load(floats + FLOATS * tl.program_id(0)) > 0:
        row, chunk = own_row(logits, size, ints, masks, 0), tl.program_id(1)
        values, _ = load_logits(row, token_of_column, chunk * block + tl.arange(0, block))
        tl.store(peaks + tl.program_id(0) * tl.num_programs(1) + chunk, tl.max(values))


@triton.jit
def _ranks_wanted(
    ints: tl.tensor, size: tl.tensor, ranks: tl.tensor, is_raw: tl.tensor
) -> tl.tensor:
    """Logprobs need the best token even if they name none, and nothing if they are not wanted."""
    logprobs = tl.minimum(tl.load(ints + INTS * tl.program_id(0) + 2).to(tl.int32), size)
    return tl.where(is_raw != 0, tl.where(logprobs < 0, 0, tl.maximum(logprobs, 1)), ranks)


@triton.jit
def _take_best(scores: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """By falling score and then by rising column. A column that was taken becomes _NONE."""
    score = tl.max(tl.where(columns < _NONE, scores, float("-inf")))
    column = tl.min(tl.where(scores == score, columns, _NONE))
    return score, column, tl.where(columns == column, _NONE, columns)


@triton.jit(do_not_specialize=["key_stride", "ranks", "is_raw"])
def _find_leaders(
    logits: tl.tensor,
    token_of_column: tl.tensor,
    floats: tl.tensor,
    ints: tl.tensor,
    masks: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    keys: tl.tensor,
    best_scores: tl.tensor,
    best_columns: tl.tensor,
    size: tl.tensor,
    key_stride: tl.tensor,
    ranks: tl.tensor,
    is_raw: tl.tensor,
    chunks: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Raw scores are the logits themselves, with no mask, temperature or filter."""
    index, wanted = tl.program_id(0), _ranks_wanted(ints, size, ranks, is_raw)
    if wanted == 0:
        return
    columns = tl.program_id(1) * block + tl.arange(0, block)
    row, scale = own_row(logits, size, ints, masks, is_raw), own_scale(floats, peaks, chunks)
    scores, tokens = load_logits(row, token_of_column, columns)
    if (scale[0] > 0) & (is_raw == 0):
        top_k, top_p = own_filters(floats, ints, size)
        floor = tl.load(floors + index, (top_k > 0) | (top_p < 1), 0.0)
        floor = tl.maximum(floor, tl.load(floats + FLOATS * index + 2))
        noisy = scores - scale[1] + scale[0] * gumbel(tokens, tl.load(keys + index * key_stride))
        weights = weights_of(scores, scale)
        scores = tl.where((weights >= floor) & (weights > 0), noisy, float("-inf"))

    first, top = (index * chunks + tl.program_id(1)) * _PLACES, tl.max(scores)
    total = tl.sum(tl.where(scores > float("-inf"), tl.exp(scores - top), 0.0))
    tl.store(best_scores + first + _PLACES - 1, total)
    columns = tl.where(columns < size, columns, _NONE)
    for rank in range(wanted):
        score, column, columns = _take_best(scores, columns)
        tl.store(best_scores + first + rank, score)
        tl.store(best_columns + first + rank, column)


@triton.jit(do_not_specialize=["width", "ranks", "is_raw"])
def _merge(
    logits: tl.tensor,
    token_of_column: tl.tensor,
    ints: tl.tensor,
    best_scores: tl.tensor,
    best_columns: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    ranks: tl.tensor,
    is_raw: tl.tensor,
    chunks: tl.constexpr,
) -> None:
    """Raw results go after the sampled token, whose logprob they also give."""
    index, wanted = tl.program_id(0), _ranks_wanted(ints, size, ranks, is_raw)
    if wanted == 0:
        return
    lanes = tl.arange(0, padded(chunks) * _PLACES)
    first, is_there = (
        index * chunks * _PLACES,
        (lanes < chunks * _PLACES) & (lanes % _PLACES < wanted),
    )
    scores = tl.load(best_scores + first + lanes, is_there, float("-inf"))
    columns = tl.load(best_columns + first + lanes, is_there, _NONE)
    totals = tl.load(
        best_scores + first + lanes + _PLACES - 1, is_there & (lanes % _PLACES == 0), 0.0
    )
    top = tl.max(scores)
    log_total = tl.log(tl.sum(totals * tl.exp(scores - top)))

    tokens, logprobs = tokens + index * width, logprobs + index * width
    if is_raw != 0:
        sampled = tl.load(logits + index.to(tl.int64) * size + tl.load(tokens))
        tl.store(logprobs, sampled - top - log_total)
    for place in range(is_raw, tl.minimum(is_raw + wanted, width)):
        score, token, columns = _take_best(scores, columns)
        token = tl.minimum(token, size - 1)
        if token_of_column is not None:
            token = tl.load(token_of_column + token)
        tl.store(tokens + place, token)
        tl.store(logprobs + place, score - top - log_total)


def work_space(rows: int, size: int) -> list[tuple[str, tuple[int, ...], str]]:
    """The role, shape and type of each buffer that sample() needs for logits of this shape."""
    chunks = rows, triton.cdiv(size, _CHUNK)
    return [
        ("peaks", chunks, "float32"),
        ("candidates", (*chunks, CANDIDATES), "float32"),
        ("summaries", (*chunks, 2), "float32"),
        ("floors", (rows,), "float32"),
        ("best scores", (*chunks, _LEADERS), "float32"),
        ("best columns", (*chunks, _LEADERS), "int32"),
    ]


def sample(
    rows: int,
    count: Array,
    logits: Array,
    token_of_column: Array | None,
    recipes: Recipes,
    specs: Sequence[SampleSpec],
    space: Sequence[Array],
    tokens: Array,
    logprobs: Array,
) -> None:
    """`rows` is exact here. Given `token_of_column`, it ranks drafts."""
    (peaks, candidates, summaries, floors, *best), (floats, ints, masks, keys, edits) = (
        space,
        recipes,
    )
    size, width, chunks = logits.shape[1], tokens.shape[1], peaks.shape[1]
    grid, block = (rows, chunks), min(_CHUNK, max(CANDIDATES, triton.next_power_of_2(size)))
    inputs = logits, token_of_column, floats, ints, masks, peaks
    key_stride = keys.shape[1] if keys.shape[1:] else 1
    assert width < _LEADERS

    def edit(undo: bool) -> None:
        if any(spec.edits for spec in specs):
            _edit[(rows,)](logits, ints, *edits, size, int(undo), **EXACT)

    def rank(ranks: int, is_raw: bool) -> None:
        sizes = key_stride, ranks, int(is_raw), chunks, block
        _find_leaders[grid](*inputs, floors, keys, *best, size, *sizes, num_warps=8, **EXACT)
        buffers = logits, token_of_column, ints, *best, tokens, logprobs
        _merge[(rows,)](*buffers, size, width, ranks, int(is_raw), chunks, **EXACT)

    edit(undo=False)
    if random := [spec for spec in specs if spec.temperature]:
        _find_peaks[grid](*inputs, size, block, num_warps=8, **EXACT)
    if any(spec.top_k > 0 or spec.top_p < 1 for spec in random):
        find_floors(grid, inputs, (candidates, summaries, floors), size, block)
    rank(1 if token_of_column is None else width, is_raw=False)
    edit(undo=True)
    # Logprobs describe the model: they come before edits, temperature and filters.
    if token_of_column is None and any(spec.num_logprobs >= 0 for spec in specs):
        rank(0, is_raw=True)
