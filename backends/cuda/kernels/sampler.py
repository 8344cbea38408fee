"""Sampling and ranking of drafts, with the noise of custom_ops/cpu/kernels/vocabulary.h.

A program owns a row, and nothing is sorted. The recipes are those of backends/sampler_inputs.py.
"""

import triton
import triton.language as tl

from . import EXACT, Array

_LARGEST_BLOCK = 4096
_NONE = tl.constexpr(1 << 30)
_ONE_AS_BITS = tl.constexpr(0x3F800000)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def _gumbel(tokens: tl.tensor, key: tl.tensor) -> tl.tensor:
    low, high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ low) + high) >> 1
    u = (bits.to(tl.float32) + 0.5) * (1 / 2147483648)
    # The winners have the smallest u, which 1 - u would lose.
    series = u * (1 + u * (0.5 + u * (1 / 3)))
    return -tl.log(tl.where(u < 0.01, series, -tl.log(tl.maximum(1 - u, 1e-9))))


@triton.jit
def _load(row: tl.tuple, token_of_column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The logits and tokens. What is masked, NaN or past the end is -inf."""
    logits, size, mask, masked_columns = row
    values, tokens = tl.load(logits + columns, columns < size, float("-inf")), columns
    if token_of_column is not None:
        tokens = tl.load(token_of_column + columns, columns < size, 0)
    bits = tl.load(mask + tokens // 8, columns < masked_columns, 255).to(tl.int32)
    return tl.where(
        (bits >> tokens % 8 & 1 != 0) & (values == values), values, float("-inf")
    ), tokens


@triton.jit
def _scores(
    row: tl.tuple, token_of_column: tl.tensor, columns: tl.tensor, noise: tl.tuple
) -> tl.tensor:
    temperature, peak, floor, key = noise
    values, tokens = _load(row, token_of_column, columns)
    if temperature > 0:
        noisy = values - peak + temperature * _gumbel(tokens, key)
        values = tl.where(tl.exp((values - peak) / temperature) >= floor, noisy, float("-inf"))
    return values


@triton.jit
def _best(
    row: tl.tuple, token_of_column: tl.tensor, noise: tl.tuple, after: tl.tuple, block: tl.constexpr
) -> tl.tensor:
    """The (score, column) that follows `after`, by falling score and then by rising column."""
    best, columns = tl.full((block,), float("-inf"), tl.float32), tl.full((block,), _NONE, tl.int32)
    for first in range(0, row[1], block):
        here = first + tl.arange(0, block)
        scores = _scores(row, token_of_column, here, noise)
        follows = (scores < after[0]) | (scores == after[0]) & (here > after[1])
        leads = follows & (here < row[1]) & ((scores > best) | (columns == _NONE))
        best, columns = tl.where(leads, scores, best), tl.where(leads, here, columns)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, columns, _NONE))


@triton.jit
def _log_total(
    row: tl.tuple, token_of_column: tl.tensor, noise: tl.tuple, top: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    totals = tl.zeros((block,), tl.float32)
    for first in range(0, row[1], block):
        totals += tl.exp(_scores(row, token_of_column, first + tl.arange(0, block), noise) - top)
    return tl.log(tl.sum(totals))


@triton.jit
def _weigh(
    row: tl.tuple,
    token_of_column: tl.tensor,
    noise: tl.tuple,
    bar: tl.tensor,
    counts: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """The number or the sum of the weights from `bar` up, and the nearest weight on each side.

    Weights are compared as their bits, which for floats from 0 to 1 keeps their order.
    """
    totals = tl.zeros((block,), tl.float32)
    above, below = tl.full((block,), _ONE_AS_BITS, tl.int32), tl.zeros((block,), tl.int32)
    for first in range(0, row[1], block):
        values, _ = _load(row, token_of_column, first + tl.arange(0, block))
        weights = tl.exp((values - noise[1]) / noise[0])
        bits = weights.to(tl.int32, bitcast=True)
        totals += tl.where(bits >= bar, 1.0 if counts else weights, 0.0)
        above = tl.where(bits >= bar, tl.minimum(above, bits), above)
        below = tl.where(bits >= bar, below, tl.maximum(below, bits))
    return tl.sum(totals), tl.min(above), tl.max(below)


@triton.jit
def _raise_floor(
    row: tl.tuple,
    token_of_column: tl.tensor,
    noise: tl.tuple,
    low: tl.tensor,
    goal: tl.tensor,
    counts: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """The greatest weight at which _weigh reaches the goal. Each bisection lands on a weight."""
    high = tl.full((), _ONE_AS_BITS, tl.int32)
    while low < high:
        middle = low + (high - low + 1) // 2
        total, above, below = _weigh(row, token_of_column, noise, middle, counts, block)
        low, high = tl.where(total >= goal, above, low), tl.where(total >= goal, high, below)
    return low


@triton.jit
def _edit(
    logits: tl.tensor,
    columns: tl.tensor,
    edits: tl.tensor,
    saved: tl.tensor,
    span: tl.tuple,
    undo: tl.constexpr,
) -> None:
    """Edits are made in place and then undone, which spares a copy of the logits."""
    tl.debug_barrier()
    for first in range(span[0], span[1], 1024):
        at = first + tl.arange(0, 1024)
        inside = at < span[1]
        edited = logits + tl.load(columns + at, inside, 0)
        if undo:
            tl.store(edited, tl.load(saved + at, inside), inside)
        else:
            old, penalty = tl.load(edited, inside, 0.0), tl.load(edits + 2 * at, inside, 1.0)
            new = tl.where(old > 0, old / penalty, old * penalty)
            tl.store(saved + at, old, inside)
            tl.store(edited, new + tl.load(edits + 2 * at + 1, inside, 0.0), inside)
    tl.debug_barrier()


@triton.jit
def _sample(
    logits: tl.tensor,
    token_of_column: tl.tensor,
    floats: tl.tensor,
    ints: tl.tensor,
    edit_columns: tl.tensor,
    edits: tl.tensor,
    saved: tl.tensor,
    masks: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    logits += index.to(tl.int64) * size
    floats, ints = floats + 3 * index, ints + 6 * index
    tokens, logprobs = tokens + index * width, logprobs + index * width
    key, top_k, top_p = tl.load(ints), tl.load(ints + 1), tl.load(floats + 1)
    span = tl.load(ints + 3).to(tl.int32), tl.load(ints + 4).to(tl.int32)
    first_mask_byte = tl.load(ints + 5)
    row = (
        logits,
        size,
        masks + tl.maximum(first_mask_byte, 0),
        tl.where(first_mask_byte < 0, 0, size),
    )
    zero = tl.zeros((), tl.float32)
    quiet, start = (zero, zero, zero, key), (zero + float("inf"), tl.full((), -1, tl.int32))

    _edit(logits, edit_columns, edits, saved, span, False)
    top, column = _best(row, token_of_column, quiet, start, block)
    temperature = tl.where(tl.abs(top) < float("inf"), tl.load(floats), 0.0)
    peak, floor = top, zero
    if temperature > 0:
        scale, bar = (temperature, peak), tl.full((), 1, tl.int32)
        if (top_k > 0) & (top_k < size):
            bar = _raise_floor(row, token_of_column, scale, bar, top_k.to(tl.float32), True, block)
        if top_p < 1:
            mass, _, _ = _weigh(row, token_of_column, scale, bar, False, block)
            bar = _raise_floor(row, token_of_column, scale, bar, top_p * mass, False, block)
        floor = tl.maximum(bar.to(tl.float32, bitcast=True), tl.load(floats + 2))
        top, column = _best(row, token_of_column, (temperature, peak, floor, key), start, block)

    if token_of_column is not None:
        noise = temperature, peak, floor, key
        log_total, score = _log_total(row, token_of_column, noise, top, block), top
        for rank in range(width):
            tl.store(tokens + rank, tl.load(token_of_column + tl.minimum(column, size - 1)))
            tl.store(logprobs + rank, score - top - log_total)
            if rank + 1 < width:
                score, column = _best(row, token_of_column, noise, (score, column), block)
        _edit(logits, edit_columns, edits, saved, span, True)
    else:
        tl.store(tokens, column)
        _edit(logits, edit_columns, edits, saved, span, True)
        # Logprobs describe the model: they come before edits, temperature and filters.
        wanted = tl.minimum(tl.load(ints + 2).to(tl.int32), size)
        if wanted >= 0:
            whole = logits, size, masks, size * 0
            likeliest, following = _best(whole, None, quiet, start, block)
            log_total, score = _log_total(whole, None, quiet, likeliest, block), likeliest
            tl.store(logprobs, tl.load(logits + column) - likeliest - log_total)
            for rank in range(1, wanted + 1):
                tl.store(tokens + rank, following)
                tl.store(logprobs + rank, score - likeliest - log_total)
                if rank < wanted:
                    score, following = _best(whole, None, quiet, (score, following), block)


def sample(
    rows: int,
    count: Array,
    logits: Array,
    token_of_column: Array | None,
    recipes: tuple[Array, Array, Array, Array, Array, Array],
    tokens: Array,
    logprobs: Array,
) -> None:
    """`rows` is exact here. Given `token_of_column`, it ranks drafts."""
    size = logits.shape[1]
    block = min(_LARGEST_BLOCK, triton.next_power_of_2(size))
    buffers = logits, token_of_column, *recipes, tokens, logprobs
    _sample[(rows,)](*buffers, size, tokens.shape[1], block, num_warps=16, **EXACT)
