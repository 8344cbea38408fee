"""Suffix drafts, their merging with the head's, and the options and results of speculation."""

import random
from types import SimpleNamespace

import pytest

from fastdeploy_mtp import LLM, InputError, SamplingParams
from fastdeploy_mtp.config import EngineConfig, SpeculativeConfig
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.speculative.acceptance import AcceptanceModel
from fastdeploy_mtp.speculative.proposer import DraftStep
from fastdeploy_mtp.speculative.proposers.suffix import (
    Match,
    OutputCache,
    Prediction,
    SuffixProposer,
    find_in_itself,
)
from fastdeploy_mtp.text.tokenizer import Tokenizer
from tests.support import CYCLE, InProcess, command, new_tree, run, set_costs
from tests.tiny import SMOLLM2

PROMPT = list(range(20))


def common_ending(first, second):
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


@pytest.mark.parametrize("seed", range(5))
def test_the_match_is_the_newest_of_the_longest(seed):
    rng = random.Random(seed)
    for _ in range(300):
        text = "".join(rng.choices("a\ud800\U00020000", k=rng.randint(1, 40)))
        shortest, longest = sorted(rng.choices(range(1, 9), k=2))
        ends = [(min(longest, common_ending(text, text[:end])), end) for end in range(len(text))]
        length, end = max(ends)
        expected = Match(length, (text[end:] * 5)[:5]) if length >= shortest else None
        assert find_in_itself(text, shortest, longest, 5) == expected


def test_the_output_cache_is_bounded_and_keeps_salts_apart():
    rng, cache = random.Random(0), OutputCache(200)
    for _ in range(500):
        salt, output = (
            rng.choice([b"a", b"b"]),
            "".join(rng.choices("abcdefgh", k=rng.randint(0, 260))),
        )
        cache.add(salt, output)
        assert sum(map(len, cache._places.values())) <= 2 * cache.num_tokens <= 2 * 200
        if len(output) > 20:
            assert cache.find(salt, output[:15], 1, 32, 4) == Match(15, output[15:19])
            assert cache.find(b"c", output[:15], 1, 32, 4) is None


@pytest.mark.parametrize("cache_tokens", [0, 1000])
def test_earlier_outputs_are_drafted_only_if_asked_and_under_the_same_salt(
    tiny_model, cache_tokens
):
    speculative = {"method": "suffix", "adaptive": False, "suffix_cache_tokens": cache_tokens}
    engine = InProcess(tiny_model, speculative_config=speculative)
    sampling = Sampling(60, temperature=9.0, seed=1)
    for request_id, salt in enumerate("abaa"):
        if request_id == 3:
            engine.scheduler.reset_caches()
        engine.finish(Request(request_id, PROMPT, sampling, cache_salt=salt))
        assert engine.tokens(request_id) == engine.tokens(0)
    recalled = [engine.accepted(request_id) > 35 for request_id in range(4)]
    assert recalled == [False, False, bool(cache_tokens), False]


@pytest.mark.parametrize(
    "min_chance,length,longest,is_drafted",
    [(0.1, 2, 32, True), (0.9, 2, 32, False), (0.9, 12, 32, True), (0.9, 12, 2, True)],
)
def test_short_matches_are_passed_over_when_drafts_are_costly(
    min_chance, length, longest, is_drafted
):
    tree = new_tree(PROMPT + PROMPT[:length], max_nodes=4)
    budget = SimpleNamespace(min_chance=min_chance, max_children=1)
    proposer = SuffixProposer(SpeculativeConfig(max_ngram_size=longest))
    proposer.propose(DraftStep(0, [tree], budget, AcceptanceModel(), vocab_size=20))
    assert list(tree.root.children) == [length] * is_drafted


def test_a_preempted_output_is_not_cached_until_it_ends(tiny_model):
    speculative = {"method": "suffix", "adaptive": False, "suffix_cache_tokens": 1000}
    engine = InProcess(tiny_model, speculative_config=speculative)
    [proposer] = engine.runner.drafter.proposers
    engine.add(Request(0, PROMPT, Sampling(30, temperature=9.0, seed=1)))
    while len(engine.tokens(0)) < 20:
        engine.step()
    engine.scheduler._preempt([*engine.scheduler._running][-1])
    assert engine.step().released == [0] and proposer._cache.num_tokens == 0
    engine.finish()
    assert proposer._cache.num_tokens == 30


def test_auto_uses_suffix_drafts_for_a_model_with_no_head(tiny_model):
    engine = InProcess(tiny_model)
    set_costs(engine, free_tokens=8)
    engine.finish(Request(0, PROMPT, Sampling(60, logit_bias={3: 100.0})))
    assert engine.accepted(0) > 45
    assert {source for delta in engine.deltas[0] for source in delta.accepted} == {"suffix"}


def test_auto_merges_both_sources_and_beats_either():
    prompt = "Here is a list: Quixotic Zebras Juggle 7391 Xylophones. Why is the sky blue? The sky"
    token_ids = Tokenizer(locate(SMOLLM2)).encode(prompt * 2 + " is blue because")
    steps = {}
    for method in ("mtp", "suffix", "auto"):
        engine = InProcess(SMOLLM2, quantization="wint8", speculative_config={"method": method})
        set_costs(engine, free_tokens=8)
        engine.finish(Request(0, token_ids, Sampling(40)), Request(1, token_ids[:30], Sampling(40)))
        steps[method] = len(engine.deltas[0]) + len(engine.deltas[1])
    sources = {each for deltas in engine.deltas.values() for d in deltas for each in d.accepted}
    assert sources == {"mtp", "suffix"} and steps["auto"] < min(steps["mtp"], steps["suffix"])


def test_fastdeploys_keys_are_honoured(tiny_model, tiny_head):
    def drafts(prompt, **keys):
        engine = InProcess(tiny_model, speculative_config={"adaptive": False, **keys})
        engine.finish(Request(0, prompt, Sampling(12, logit_bias={3: 100.0})))
        return engine.deltas[0][1].num_drafted, engine.accepted(0)

    mtp = {
        "method": "mtp",
        "model": tiny_head,
        "num_speculative_tokens": 5,
        "quantization": "WINT8",
    }
    assert drafts([3] * 9, **mtp, verify_strategy="target_match") == (5, 9)
    assert drafts([3] * 9, **mtp, num_model_steps=2)[0] == 2
    assert drafts([3] * 9, **mtp, num_model_steps=1, mtp_strategy="with_ngram")[0] == 5
    assert drafts([3] * 9, **mtp, benchmark_mode=True) == (5, 0)
    assert drafts([3] * 9, method="naive") == (0, 0)
    assert drafts([3] * 3, method="ngram", min_ngram_size=3, max_ngram_size=5)[0] == 4
    assert drafts([3] * 3, method="ngram_match", min_ngram_size=4)[0] == 0


@pytest.mark.parametrize(
    "keys,named",
    [
        ({"verify_strategy": "topp"}, "topp"),
        ({"quantization": "wint2"}, "wint2"),
        ({"mtp_strategy": "both"}, "mtp_strategy"),
        ({"min_ngram_size": 6, "max_ngram_size": 5}, "min_ngram_size"),
        ({"num_model_steps": 0}, "num_model_steps"),
        ({"method": "ngram", "model": "x"}, "names a model"),
        ({"method": "mtp", "suffix_cache_tokens": 9}, "suffix_cache_tokens"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused(keys, named):
    with pytest.raises(InputError, match=named):
        EngineConfig.from_options({"model": "m", "speculative_config": keys})


@pytest.mark.parametrize("limits", [(1, 1, 2), (2, 2, 3), (3, 32, 512), (512, 1, 20)], ids=str)
def test_the_smallest_limits_start_and_serve(tiny_model, tiny_head, limits):
    options = dict(
        zip(["max_num_batched_tokens", "max_num_seqs", "max_model_len"], limits, strict=True)
    )
    engine = InProcess(
        tiny_model, speculative_config={"model": tiny_head}, block_size=16, **options
    )
    engine.finish(Request(0, [3], Sampling(min(19, limits[2] - 1), logit_bias={3: 100.0})))
    assert engine.tokens(0) == [3] * min(19, limits[2] - 1)


def test_a_request_can_do_without_drafts_and_results_say_where_tokens_came_from():
    params = [SamplingParams(temperature=0, max_tokens=30, speculative=on) for on in (True, False)]
    with LLM(SMOLLM2, speculative_config={"method": "ngram", "adaptive": False}) as llm:
        drafted, plain = llm.generate([CYCLE] * 2, params, use_tqdm=False)
        stopped = run(llm, CYCLE, max_tokens=30, stop="ur five s")
    assert drafted.outputs == plain.outputs and plain.metrics.num_draft_tokens == 0
    for result in (drafted, plain, stopped):
        texts, sources = zip(*result.sources, strict=True)
        assert "".join(texts) == result.outputs.text and len(texts) == len(result.outputs.token_ids)
        assert sources.count("suffix") == result.metrics.num_accepted_tokens
    assert drafted.metrics.num_accepted_tokens > 20


def test_show_drafts_colours_accepted_tokens():
    flags = ["--model", SMOLLM2, "--temperature", "0", "--max-tokens", "4", "--show-drafts"]
    fixed = '{"method": "suffix", "num_speculative_tokens": 2, "adaptive": false}'
    done = command("complete", *flags, "--speculative-config", fixed, input=CYCLE)
    assert done.stdout == " three\x1b[36m four\x1b[0m\x1b[36m five\x1b[0m six\n"


def test_common_text_does_not_hide_a_long_match():
    cache, wanted = OutputCache(1000), "a long and unusual sentence that goes on"
    cache.add(b"", wanted)
    for other in "12345":
        cache.add(b"", f"{other} that{other}")
    assert cache.find(b"", wanted[:-8], 1, 64, 5) == Match(32, " goes")


def test_a_prediction_is_drafted_and_found_again_after_an_edit(tiny_model):
    def generate(prediction):
        engine = InProcess(tiny_model, speculative_config={"method": "suffix"})
        set_costs(engine, free_tokens=16)
        engine.finish(Request(0, PROMPT, Sampling(200, 50.0, prediction=prediction)))
        return engine.tokens(0), engine.accepted(0)

    output, unaided = generate([])
    assert unaided < 5
    edited = output[:50] + [7] * 30 + output[50:120] + output[140:]
    for prediction, least in [(output, 180), (edited, 150), (output[::-1], 0)]:
        tokens, accepted = generate(prediction)
        assert tokens == output and accepted >= least


def test_of_like_places_in_a_prediction_the_next_one_is_drafted():
    prediction = Prediction(list(map(ord, "head def a; def b; def c;")))
    assert prediction.find("head def a", 1, 4, 1) == Match(4, ";")
    assert prediction.find("head def a! def ", 1, 4, 1) == Match(4, "b")
