"""Scores every row's tokens at once, with the noise of custom_ops/cpu/kernels/vocabulary.h."""

from collections.abc import Sequence

import numpy as np
import paddle

from fastdeploy_mtp.backend import SampleSpec


def noisy_scores(
    logits: paddle.Tensor, token_ids: np.ndarray, specs: Sequence[SampleSpec]
) -> paddle.Tensor:
    """The edited logits plus the temperature times the noise, or -inf where filtered out."""
    scores = _edited(logits, token_ids, specs)
    if not any(spec.temperature for spec in specs):
        return scores
    scores -= scores.max(-1, keepdim=True)
    weights = (scores / _column([spec.temperature or 1 for spec in specs])).exp()
    noise = _gumbel(token_ids, np.array([spec.noise_key for spec in specs]))
    noisy = scores + _column([spec.temperature for spec in specs]) * noise
    return _only(weights >= _weight_floor(weights, specs), noisy)


def _column(values: Sequence[float] | np.ndarray, dtype: str = "float32") -> paddle.Tensor:
    return paddle.to_tensor(np.array(values, dtype)[:, None])


def _only(kept: paddle.Tensor, scores: paddle.Tensor) -> paddle.Tensor:
    return paddle.where(kept, scores, paddle.full_like(scores, -np.inf))


def _edited(
    logits: paddle.Tensor, token_ids: np.ndarray, specs: Sequence[SampleSpec]
) -> paddle.Tensor:
    edits = [
        spec.edits._replace(columns=spec.edits.columns.astype(np.int64) + row * len(token_ids))
        for row, spec in enumerate(specs)
        if spec.edits and len(spec.edits.columns)
    ]
    if edits:
        places, penalties, biases = (
            paddle.to_tensor(np.concatenate(each)) for each in zip(*edits, strict=True)
        )
        old = logits.flatten().gather(places)
        new = paddle.where(old > 0, old / penalties, old * penalties) + biases
        logits = logits.flatten().scatter(places, new).reshape(logits.shape)
    if size := max(len(spec.allowed or b"") for spec in specs):
        masks = b"".join(spec.allowed or b"\xff" * size for spec in specs)
        packed = np.frombuffer(masks, np.uint8).reshape(-1, size)
        allowed = np.unpackbits(packed, axis=1, bitorder="little")[:, token_ids].astype(bool)
        logits = _only(paddle.to_tensor(np.ascontiguousarray(allowed)), logits)
    return logits


def _weight_floor(weights: paddle.Tensor, specs: Sequence[SampleSpec]) -> paddle.Tensor:
    """The least weight that top_k, then top_p, then min_p keep. The heaviest weighs 1."""
    floor, columns = _column([spec.min_p for spec in specs]), weights.shape[1]
    if not any(spec.temperature and (spec.top_k or spec.top_p < 1) for spec in specs):
        return floor
    top_k = _column([min(spec.top_k or columns, columns) for spec in specs], "int64")
    ranked = weights.sort(descending=True)
    running = ranked.cumsum(-1)
    mass = running.take_along_axis(top_k - 1, 1)
    # In float32 the running sum may reach the whole mass early, which must not cut a top_p of 1.
    goal = mass * _column([spec.top_p if spec.top_p < 1 else 2 for spec in specs])
    last = (running < goal).astype("int64").sum(-1, keepdim=True).minimum(top_k - 1)
    return floor.maximum(ranked.take_along_axis(last, 1))


def _gumbel(token_ids: np.ndarray, keys: np.ndarray) -> paddle.Tensor:
    """Paddle has no uint32, and XPU has neither xor nor shifts, so int64 arithmetic stands in."""
    # As tensors, since Paddle takes a Python factor for a float32. The second is 0x846CA68B.
    constants = [0x7FEB352D, 0x846CA68B - 2**32, 2**32 - 1, 2**16, 2**15, 2]
    first, second, low_bits, by_16, by_15, by_1 = map(paddle.to_tensor, constants)

    def xor(x: paddle.Tensor, y: paddle.Tensor) -> paddle.Tensor:
        both = x & y
        return (x - both) + (y - both)

    def scramble(x: paddle.Tensor) -> paddle.Tensor:
        x = xor(x, x // by_16) * first & low_bits
        x = xor(x, x // by_15) * second & low_bits
        return xor(x, x // by_16)

    low, high = _column(keys & 0xFFFFFFFF, "int64"), _column(keys >> 32, "int64")
    mixed = scramble(xor(paddle.to_tensor(token_ids.astype(np.int64)[None]), low))
    u = ((scramble(mixed + high & low_bits) // by_1).astype("float32") + 0.5) * 2.0**-31
    # The winners have the smallest u, which 1 - u would lose.
    series = u * (1 + u * (0.5 + u * (1 / 3)))
    return -paddle.where(u < 0.01, series, -(1 - u).clip(min=1e-9).log()).log()
