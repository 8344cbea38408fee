"""Sampling, logprobs, and the ranking of drafts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastdeploy_mtp.backend import Backend, LogitEdits, Samples, SampleSpec
from fastdeploy_mtp.conformance.support import Check, expect_close, expect_equal, floats, ints

LOGITS = np.random.default_rng(0).normal(0, 1.5, 45).astype(np.float32)
FILTERS = [
    SampleSpec(1.0),
    SampleSpec(0.6, top_p=0.9),
    SampleSpec(2.0, top_k=7),
    SampleSpec(1.0, min_p=0.1),
    SampleSpec(1.3, top_k=20, top_p=0.8, min_p=0.05),
]


def gumbel_noise(key: int, token_ids: np.ndarray) -> np.ndarray:
    def scramble(x: np.ndarray) -> np.ndarray:
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        return x ^ x >> 16

    low, high = np.uint32(key & 0xFFFFFFFF), np.uint32(key >> 32)
    bits = scramble(scramble(token_ids.astype(np.uint32) ^ low) + high) >> 1
    return -np.log(-np.log1p(-(bits + 0.5) / 2**31))


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores.astype(np.float64) - scores.max()
    return shifted - np.log(np.exp(shifted).sum())


def distribution(logits: np.ndarray, spec: SampleSpec) -> np.ndarray:
    p = np.exp(log_softmax(logits / spec.temperature))
    order = np.argsort(-p)
    p[order[spec.top_k or len(p) :]] = 0
    p[order[np.cumsum(p[order]) - p[order] >= spec.top_p * p.sum()]] = 0
    p[p < spec.min_p * p.max()] = 0
    return p / p.sum()


def sample(
    backend: Backend, logits: Any, specs: Sequence[SampleSpec], token_ids: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Given `token_ids`, it ranks drafts."""
    given = np.broadcast_to(logits, (len(specs), np.shape(logits)[-1])).astype(np.float32)
    rows, shape = floats(backend, given), (len(specs), 21 if token_ids is None else 3)
    out = Samples(backend.buffer(shape, "int32"), backend.buffer(shape, "float32"))
    if token_ids is None:
        backend.sample(rows, specs, out)
    else:
        backend.rank_drafts(rows, specs, out, ints(backend, token_ids))
    expect_equal(rows.read(len(specs)), given)
    return out.token_ids.read(len(specs)), out.logprobs.read(len(specs))


def _mixed_specs(each: int) -> list[SampleSpec]:
    keys = np.random.default_rng(7).integers(0, 2**63, each * (1 + len(FILTERS))).tolist()
    specs = [SampleSpec(), *FILTERS] * each
    return [spec._replace(noise_key=key) for spec, key in zip(specs, keys, strict=True)]


def _scores(logits: np.ndarray, token_ids: np.ndarray, spec: SampleSpec) -> np.ndarray:
    if not spec.temperature:
        return logits
    noisy = logits + spec.temperature * gumbel_noise(spec.noise_key, token_ids)
    return np.where(distribution(logits, spec) > 0, noisy, -np.inf)


def draws(backend: Backend, each: int = 10) -> None:
    logits, specs = np.random.default_rng(1).normal(0, 3, 5003), _mixed_specs(each)
    expected = [_scores(logits, np.arange(5003), spec).argmax() for spec in specs]
    expect_equal(sample(backend, logits, specs)[0][:, 0], expected)


def ranking(backend: Backend, each: int = 5) -> None:
    rng = np.random.default_rng(1)
    logits, specs = rng.normal(0, 3, 5003), _mixed_specs(each)
    token_ids = np.sort(rng.choice(50_000, 5003, replace=False))
    results = sample(backend, logits, specs, token_ids)
    for spec, tokens, logprobs in zip(specs, *results, strict=True):
        scores = _scores(logits, token_ids, spec)
        best = np.argsort(-scores)[:3]
        expect_equal(tokens, token_ids[best])
        expect_close(logprobs, log_softmax(scores)[best], atol=1e-3)


def long_rows(backend: Backend) -> None:
    """A back end may work on parts of a row, and filter among each part's likeliest tokens."""
    logits = np.random.default_rng(2).normal(0, 1, 13_001)
    logits[:4000] += 2
    filters = [(1, 0.1), (300, 0.9), (3000, 0.5), (0, 0.02), (0, 0.6)]
    specs = [SampleSpec(1.0, p, top_k=k, noise_key=key) for key in (1, 2) for k, p in filters]
    expected = [_scores(logits, np.arange(len(logits)), spec).argmax() for spec in specs]
    expect_equal(sample(backend, logits, specs)[0][:, 0], expected)
    [tokens], [values] = sample(backend, logits[::-1], [SampleSpec(num_logprobs=20)])
    expect_equal(tokens[1:], np.argsort(-logits[::-1])[:20])
    expect_close(values, log_softmax(logits[::-1])[tokens], atol=1e-4)


def extreme_settings(backend: Backend) -> None:
    specs = [
        SampleSpec(),
        SampleSpec(1e-6),
        SampleSpec(5.0, top_p=0.0),
        SampleSpec(5.0, top_k=1),
        SampleSpec(5.0, min_p=1.0),
    ]
    expect_equal(sample(backend, LOGITS, specs)[0][:, 0], [LOGITS.argmax()] * 5)


def _edit(column: int, penalty: float, bias: float) -> LogitEdits:
    return LogitEdits(np.array([column], "i4"), np.array([penalty], "f4"), np.array([bias], "f4"))


def logprobs(backend: Backend) -> None:
    logits = LOGITS * 30  # Most probabilities underflow, and must still be ranked.
    spec = SampleSpec(0.5, num_logprobs=20, edits=_edit(3, 1, 1000))
    [tokens], [values] = sample(backend, logits, [spec])
    expect_equal(tokens, [3, *np.argsort(-logits)[:20]])
    expect_close(values, log_softmax(logits)[tokens], atol=1e-4)


def repetition_penalty(backend: Backend) -> None:
    logits = [[3, 1.6], [3, 1.4], [-1, -1.9], [-1, -2.1]]
    tokens, _ = sample(backend, logits, [SampleSpec(edits=_edit(0, 2, 0))] * 4)
    expect_equal(tokens[:, 0], [1, 0, 1, 0])


def masks(backend: Backend) -> None:
    """A mask acts as -inf, for the target and for the head."""
    rng = np.random.default_rng(1)
    for columns in (None, np.sort(rng.choice(200, 45, replace=False))):
        allowed = rng.random((12, 200)) < 0.3
        allowed[5] = True
        specs = [SampleSpec(key % 2, top_k=5, noise_key=key) for key in range(12)]
        masked = [
            spec
            if mask.all()
            else spec._replace(allowed=np.packbits(mask, bitorder="little").tobytes())
            for spec, mask in zip(specs, allowed, strict=True)
        ]
        logits = np.where(
            allowed[:, :45] if columns is None else allowed[:, columns], LOGITS, -np.inf
        )
        expected = sample(backend, logits, specs, columns)[0][:, 0]
        expect_equal(sample(backend, LOGITS, masked, columns)[0][:, 0], expected)


def alone_and_together(backend: Backend) -> None:
    specs = [spec._replace(num_logprobs=2) for spec in _mixed_specs(1)]
    logits = np.random.default_rng(0).normal(0, 3, (len(specs), 5003))
    for row, spec, *together in zip(logits, specs, *sample(backend, logits, specs), strict=True):
        for [alone], expected in zip(sample(backend, row, [spec]), together, strict=True):
            expect_equal(alone[:3], expected[:3])


CHECKS = [
    Check("a token is the argmax under its noise", draws),
    Check("drafts are ranked under the same noise", ranking),
    Check("filters and logprobs over a long row", long_rows),
    Check("extreme settings give the likeliest token", extreme_settings),
    Check("logprobs come before edits and temperature", logprobs),
    Check("repetition penalty", repetition_penalty),
    Check("token masks", masks),
    Check("exact: sampling in any batch", alone_and_together, is_exactness=True),
]
