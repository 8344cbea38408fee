"""Scores every row's tokens at once, with the noise of custom_ops/cpu/kernels/vocabulary.h."""

import functools
from collections.abc import Sequence

import numpy as np
import paddle

from fastdeploy_mtp.backend import SampleSpec

from .uploads import upload

_MOST_ROWS = 64  # The noise's temporaries take about 60 bytes for each logit.


def noisy_scores(
    logits: paddle.Tensor, token_ids: np.ndarray, tokens: paddle.Tensor, specs: Sequence[SampleSpec]
) -> paddle.Tensor:
    """The edited logits plus the temperature times the noise, or -inf where filtered out.

    `token_ids` and `tokens` are each column's token, on the host and on the device.
    """
    edits = [
        (np.full(len(spec.edits.columns), row), *spec.edits)
        for row, spec in enumerate(specs)
        if spec.edits and len(spec.edits.columns)
    ]
    is_random, size = any(spec.temperature for spec in specs), len(token_ids)
    if not (edits or is_random):
        return _masked(logits, token_ids, specs)
    # Everything goes up as floats, which hold these whole numbers exactly.
    recipes = [
        (
            *(spec.temperature, spec.temperature or 1, spec.min_p),
            # In float32 a running sum may reach the whole mass early, which must not cut at 1.
            *(min(spec.top_k or size, size), spec.top_p if spec.top_p < 1 else 2),
            *(spec.noise_key >> shift & 0xFFFF for shift in (0, 16, 32, 48)),
        )
        for spec in specs
    ]
    table, *changes = upload([recipes, *map(np.concatenate, zip(*edits, strict=True))], "float32")
    scores = _masked(_edited(logits, *changes) if edits else logits, token_ids, specs)
    if not is_random:
        return scores
    parts = (slice(first, first + _MOST_ROWS) for first in range(0, len(specs), _MOST_ROWS))
    tokens = tokens.astype("int64")
    return paddle.concat([_with_noise(scores[at], tokens, table[at], specs[at]) for at in parts])


def _with_noise(
    scores: paddle.Tensor, tokens: paddle.Tensor, table: paddle.Tensor, specs: Sequence[SampleSpec]
) -> paddle.Tensor:
    temperature, divisor, floor, top_k, top_p, *key = table.split(table.shape[1], 1)
    scores = scores - scores.max(-1, keepdim=True)
    weights = (scores / divisor).exp()
    if any(spec.temperature and (spec.top_k or spec.top_p < 1) for spec in specs):
        floor = floor.maximum(_least_kept(weights, top_k.astype("int64"), top_p))
    noise = _gumbel(tokens, [each.astype("int64") for each in key])
    return _only(weights >= floor, scores + temperature * noise)


@functools.cache
def _integer(value: int) -> paddle.Tensor:
    """Paddle takes a Python factor for a float32."""
    return paddle.to_tensor(value)


def _only(kept: paddle.Tensor, scores: paddle.Tensor) -> paddle.Tensor:
    return paddle.where(kept, scores, paddle.full_like(scores, -np.inf))


def _edited(
    logits: paddle.Tensor,
    rows: paddle.Tensor,
    columns: paddle.Tensor,
    penalties: paddle.Tensor,
    biases: paddle.Tensor,
) -> paddle.Tensor:
    places = rows.astype("int64") * _integer(logits.shape[1]) + columns.astype("int64")
    old = logits.flatten().gather(places)
    new = paddle.where(old > 0, old / penalties, old * penalties) + biases
    return logits.flatten().scatter(places, new).reshape(logits.shape)


def _masked(
    logits: paddle.Tensor, token_ids: np.ndarray, specs: Sequence[SampleSpec]
) -> paddle.Tensor:
    if not (size := max(len(spec.allowed or b"") for spec in specs)):
        return logits
    masks = b"".join(spec.allowed or b"\xff" * size for spec in specs)
    packed = np.frombuffer(masks, np.uint8).reshape(-1, size)
    allowed = np.unpackbits(packed, axis=1, bitorder="little")[:, token_ids].astype(bool)
    return _only(paddle.to_tensor(np.ascontiguousarray(allowed)), logits)


def _least_kept(
    weights: paddle.Tensor, top_k: paddle.Tensor, top_p: paddle.Tensor
) -> paddle.Tensor:
    """By top_k and then top_p."""
    ranked = weights.sort(descending=True)
    running = ranked.cumsum(-1)
    goal = running.take_along_axis(top_k - 1, 1) * top_p
    last = (running < goal).astype("int64").sum(-1, keepdim=True).minimum(top_k - 1)
    return ranked.take_along_axis(last, 1)


def _gumbel(tokens: paddle.Tensor, key: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """Paddle has no uint32, and XPU has neither xor nor shifts, so int64 arithmetic stands in."""
    constants = [0x7FEB352D, 0x846CA68B - 2**32, 2**32 - 1, 2**16, 2**15, 2]
    first, second, low_bits, by_16, by_15, by_1 = map(_integer, constants)

    def xor(x: paddle.Tensor, y: paddle.Tensor) -> paddle.Tensor:
        both = x & y
        return (x - both) + (y - both)

    def scramble(x: paddle.Tensor) -> paddle.Tensor:
        x = xor(x, x // by_16) * first & low_bits
        x = xor(x, x // by_15) * second & low_bits
        return xor(x, x // by_16)

    low, high = key[0] + key[1] * by_16, key[2] + key[3] * by_16
    mixed = scramble(xor(tokens.unsqueeze(0), low))
    u = ((scramble(mixed + high & low_bits) // by_1).astype("float32") + 0.5) * 2.0**-31
    # The winners have the smallest u, which 1 - u would lose.
    series = u * (1 + u * (0.5 + u * (1 / 3)))
    return -paddle.where(u < 0.01, series, -(1 - u).clip(min=1e-9).log()).log()
