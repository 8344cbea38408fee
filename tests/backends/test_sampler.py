import numpy as np
import pytest
from scipy import stats

from fastdeploy_mtp.conformance.sampling import FILTERS, LOGITS, distribution, sample
from fastdeploy_mtp.ipc.messages import Admission, Request, Sampling
from fastdeploy_mtp.sampling.sequence import SequenceState, noise_key


@pytest.mark.parametrize("spec", FILTERS, ids=lambda spec: str(spec[:4]))
def test_draws_follow_the_filtered_distribution(backend, spec):
    draws = 40_000 if backend.exact else 2_000
    # Neighbouring seeds, choices and positions, as real requests have them.
    keys = [noise_key(i % 50, i // 50 % 2, i // 100) for i in range(draws)]
    tokens, _ = sample(backend, LOGITS, [spec._replace(noise_key=key) for key in keys])
    counts, expected = np.bincount(tokens[:, 0], minlength=45), draws * distribution(LOGITS, spec)
    assert not counts[expected == 0].any()
    rare = expected < 5
    observed = [*counts[~rare], counts[rare].sum()]
    wanted = [*expected[~rare], expected[rare].sum() + 1e-9]
    assert stats.chisquare(observed, wanted).pvalue > 1e-3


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
