import numpy as np
import pytest
from fastdeploy_mtp_backends.portable_ops import gumbel_noise
from scipy import special, stats

from fastdeploy_mtp.backend import LogitEdits, Samples, SampleSpec, filled_buffer
from fastdeploy_mtp.ipc.messages import Admission, Request, Sampling
from fastdeploy_mtp.worker.sequence import SequenceState, noise_key

LOGITS = np.random.default_rng(0).normal(0, 1.5, 45).astype(np.float32)


def sample(backend, logits, specs, token_ids=None):
    rows = filled_buffer(backend, np.tile(np.float32(logits), (len(specs), 1)))
    shape = (len(specs), 21)
    out = Samples(backend.buffer(shape, "int32"), backend.buffer(shape, "float32"))
    if token_ids is None:
        backend.sample(rows, specs, out)
    else:
        backend.rank_drafts(rows, specs, out, filled_buffer(backend, token_ids))
    return out.token_ids.read(len(specs)), out.logprobs.read(len(specs))


def distribution(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    p = special.softmax(np.float64(logits) / temperature)
    order = np.argsort(-p)
    p[order[top_k or len(p) :]] = 0
    p[order[np.cumsum(p[order]) - p[order] >= top_p * p.sum()]] = 0
    p[p < min_p * p.max()] = 0
    return p / p.sum()


FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_p": 0.9},
    {"temperature": 2.0, "top_k": 7},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 1.3, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
]


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_draws_follow_the_filtered_distribution(backend, options):
    draws = 40_000 if backend.exact else 2_000
    # Neighbouring seeds, choices and positions, as real requests have them.
    keys = [noise_key(i % 50, i // 50 % 2, i // 100) for i in range(draws)]
    tokens, _ = sample(backend, LOGITS, [SampleSpec(noise_key=key, **options) for key in keys])
    counts, expected = (
        np.bincount(tokens[:, 0], minlength=45),
        draws * distribution(LOGITS, **options),
    )
    assert not counts[expected == 0].any()
    rare = expected < 5
    observed = [*counts[~rare], counts[rare].sum()]
    wanted = [*expected[~rare], expected[rare].sum() + 1e-9]
    assert stats.chisquare(observed, wanted).pvalue > 1e-3


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_a_token_is_the_gumbel_argmax(backend, options):
    logits, keys = (
        np.random.default_rng(1).normal(0, 3, 5003),
        [noise_key(7, 0, i) for i in range(40)],
    )
    specs = [SampleSpec(noise_key=key, **options) for key in keys]
    with np.errstate(divide="ignore"):
        scores = np.log(distribution(logits, **options))
    expected = [np.argmax(scores + gumbel_noise(key, np.arange(5003))) for key in keys]
    assert sample(backend, logits, specs)[0][:, 0].tolist() == expected


@pytest.mark.parametrize("options", [{"temperature": 0}, *FILTERS], ids=str)
def test_drafts_are_ranked_under_the_noise_of_their_token_ids(backend, options):
    rng = np.random.default_rng(1)
    logits, temperature = rng.normal(0, 3, 5003), options["temperature"]
    token_ids = np.sort(rng.choice(50_000, 5003, replace=False)).astype(np.int32)
    keys = [noise_key(7, 0, position) for position in range(40)]
    specs = [SampleSpec(noise_key=key, **options) for key in keys]
    kept = distribution(logits, **options) > 0 if temperature else True
    for key, tokens, logprobs in zip(keys, *sample(backend, logits, specs, token_ids), strict=True):
        scores = np.where(kept, logits + temperature * gumbel_noise(key, token_ids), -np.inf)
        best = np.argsort(-scores)[:3]
        assert tokens[:3].tolist() == token_ids[best].tolist()
        np.testing.assert_allclose(logprobs[:3], special.log_softmax(scores)[best], atol=1e-3)


def test_extreme_settings_give_the_likeliest_token(backend):
    specs = [
        SampleSpec(),
        SampleSpec(1e-6),
        SampleSpec(5.0, top_p=0.0),
        SampleSpec(5.0, top_k=1),
        SampleSpec(5.0, min_p=1.0),
    ]
    assert set(sample(backend, LOGITS, specs)[0][:, 0]) == {LOGITS.argmax()}


def test_logprobs_come_before_edits_and_temperature(backend):
    logits = LOGITS * 30  # Most probabilities underflow, and must still be ranked.
    edits = LogitEdits(np.int32([3]), np.float32([1]), np.float32([1000]))
    tokens, logprobs = sample(backend, logits, [SampleSpec(0.5, num_logprobs=20, edits=edits)])
    assert tokens[0].tolist() == [3, *np.argsort(-logits)[:20]]
    np.testing.assert_allclose(logprobs[0], special.log_softmax(logits)[tokens[0]], atol=1e-4)


def test_repetition_penalty_divides_positive_logits_and_multiplies_negative_ones(backend):
    spec = SampleSpec(edits=LogitEdits(np.int32([0]), np.float32([2]), np.float32([0])))
    for logits, winner in [([3, 1.6], 1), ([3, 1.4], 0), ([-1, -1.9], 1), ([-1, -2.1], 0)]:
        assert sample(backend, logits, [spec])[0][0, 0] == winner


def test_edits_count_the_prompt_the_output_and_the_drafts():
    sampling = Sampling(
        9,
        presence_penalty=0.5,
        frequency_penalty=0.25,
        repetition_penalty=2.0,
        logit_bias={2: 10.0, 7: -3.0},
        min_tokens=4,
        stop_token_ids=frozenset([9]),
    )
    sequence = SequenceState(Admission(Request(0, [1, 2], sampling), [2, 3]))

    def edits(drafts):
        entries = zip(*sequence.sample_spec(drafts).edits, strict=True)
        return {
            token: (penalty, bias) for token, penalty, bias in entries if (penalty, bias) != (1, 0)
        }

    settled = {1: (2, 0), 2: (2, 9.25), 7: (1, -3)}
    assert edits([3, 5]) == {**settled, 3: (2, -1), 5: (2, -0.75)}
    assert edits([3]) == {**settled, 3: (2, -1), 9: (1, -np.inf)}
    assert edits([]) == {**settled, 3: (2, -0.75), 9: (1, -np.inf)}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_mask_acts_as_minus_infinity_for_the_target_and_the_head(backend, temperature):
    rng = np.random.default_rng(1)
    token_ids = np.sort(rng.choice(200, 45, replace=False)).astype(np.int32)
    for columns in (None, token_ids):
        masks = rng.random((20, 200)) < 0.3
        packed = [np.packbits(mask, bitorder="little").tobytes() for mask in masks]
        specs = [SampleSpec(temperature, top_k=5, noise_key=key) for key in range(20)]
        masked = [spec._replace(allowed=each) for spec, each in zip(specs, packed, strict=True)]
        tokens = sample(backend, LOGITS, masked, columns)[0][:, 0].copy()
        for spec, mask, token in zip(specs, masks, tokens, strict=True):
            logits = np.where(mask[:45] if columns is None else mask[columns], LOGITS, -np.inf)
            assert token == sample(backend, logits, [spec], columns)[0][0, 0]
