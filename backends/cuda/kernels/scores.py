"""A row of logits as the sampler's kernels see it: masked, weighed, and with its noise added.

The noise is that of custom_ops/cpu/kernels/vocabulary.h, and the recipes are those of
backends/sampler_inputs.py. A program takes one chunk of a row, whose size no batch changes.
"""

import triton
import triton.language as tl

FLOATS, INTS = tl.constexpr(3), tl.constexpr(6)  # in a row's recipe


@triton.constexpr_function
def padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def gumbel(tokens: tl.tensor, key: tl.tensor) -> tl.tensor:
    low, high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ low) + high) >> 1
    u = (bits.to(tl.float32) + 0.5) * (1 / 2147483648)
    # The winners have the smallest u, which 1 - u would lose.
    series = u * (1 + u * (0.5 + u * (1 / 3)))
    return -tl.log(tl.where(u < 0.01, series, -tl.log(tl.maximum(1 - u, 1e-9))))


@triton.jit
def own_row(
    logits: tl.tensor, size: tl.tensor, ints: tl.tensor, masks: tl.tensor, is_raw: tl.tensor
) -> tl.tensor:
    """This program's logits, their number, their mask, and the columns that it covers."""
    first_mask_byte = tl.load(ints + INTS * tl.program_id(0) + 5)
    covered = tl.where((first_mask_byte < 0) | (is_raw != 0), 0, size)
    logits += tl.program_id(0).to(tl.int64) * size
    return logits, size, masks + tl.maximum(first_mask_byte, 0), covered


@triton.jit
def load_logits(row: tl.tuple, token_of_column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """With their tokens. What is masked, NaN or past the end is -inf."""
    logits, size, mask, masked_columns = row
    values, tokens = tl.load(logits + columns, columns < size, float("-inf")), columns
    if token_of_column is not None:
        tokens = tl.load(token_of_column + columns, columns < size, 0)
    bits = tl.load(mask + tokens // 8, columns < masked_columns, 255).to(tl.int32)
    is_allowed = (bits >> tokens % 8 & 1 != 0) & (values == values)
    return tl.where(is_allowed, values, float("-inf")), tokens


@triton.jit
def own_scale(floats: tl.tensor, peaks: tl.tensor, chunks: tl.constexpr) -> tl.tensor:
    """The row's temperature, which is 0 if it is greedy, and its largest logit."""
    index, lanes = tl.program_id(0), tl.arange(0, padded(chunks))
    temperature = tl.load(floats + FLOATS * index)
    is_there = lanes < tl.where(temperature > 0, chunks, 0)
    peak = tl.max(tl.load(peaks + index * chunks + lanes, is_there, float("-inf")))
    return tl.where(tl.abs(peak) < float("inf"), temperature, 0.0), peak


@triton.jit
def own_filters(floats: tl.tensor, ints: tl.tensor, size: tl.tensor) -> tl.tensor:
    """top_k, which is 0 if it cuts nothing, and top_p."""
    top_k = tl.load(ints + INTS * tl.program_id(0) + 1)
    top_k = tl.where(top_k < size, top_k, 0).to(tl.float32)
    return top_k, tl.load(floats + FLOATS * tl.program_id(0) + 1)


@triton.jit
def weights_of(values: tl.tensor, scale: tl.tuple) -> tl.tensor:
    """From 0 to 1, where comparing their bits keeps their order."""
    return tl.exp((values - scale[1]) / scale[0])
