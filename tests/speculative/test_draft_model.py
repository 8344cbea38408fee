"""A model that drafts for itself must always be right, which no miswired cache could be."""

import random

import numpy as np
import pytest
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from fastdeploy_mtp import LLM, InputError
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader import draft_models
from fastdeploy_mtp.speculative.budget import FixedBudget
from fastdeploy_mtp.speculative.draft_runner import DraftRunner
from fastdeploy_mtp.speculative.translation import DraftText
from fastdeploy_mtp.text.tokenizer import Tokenizer
from tests import tiny
from tests.support import (
    NO_SUFFIX,
    InProcess,
    all_logits,
    in_a_fresh_process,
    run,
    set_costs,
    spy_on_draft_logits,
)
from tests.traffic import SOLO, check_random_traffic, random_request

PROMPT = random.Random(0).choices(range(256), k=300)
# Attention alone, recurrent layers, windows with shared KV, and latent attention with experts
FAMILIES = ["llama", "qwen3_5", "gemma4", "deepseek_v3"]
TEXT = "In 2024 the naïve café sold 1234 crêpes.\n\nThen: 你好, 世界 🙂 and\n    so on. " * 3


@pytest.fixture
def model(tmp_path, family, tiny_model):
    return tiny_model if family == "llama" else tiny.copy_saved_model(tmp_path, family)


def drafted_by(model, **options):
    own = {"method": "draft_model", "model": model, "quantization": "bf16"}
    return {"speculative_config": own | NO_SUFFIX | options}


def chains(model, count=4):
    return drafted_by(model, adaptive=False, num_speculative_tokens=count)


@pytest.fixture
def computed(monkeypatch):
    """The number of tokens in each of the draft model's passes."""
    counts, describe = [], DraftRunner._describe

    def counting(self, rows, **options):
        counts.append(len(rows))
        return describe(self, rows, **options)

    monkeypatch.setattr(DraftRunner, "_describe", counting)
    return counts


@pytest.mark.parametrize("family", FAMILIES)
def test_every_draft_of_its_own_is_accepted(model):
    engine = InProcess(model, **chains(model), block_size=16)
    settings = [
        {},
        {"temperature": 1.0, "seed": 3},
        {"temperature": 0.7, "repetition_penalty": 1.5},
    ]
    lengths = (1, 20, 100)
    engine.finish(
        *(Request(n, PROMPT[:n], Sampling(41, **s)) for n, s in zip(lengths, settings, strict=True))
    )
    assert [engine.accepted(each) for each in lengths] == [32] * 3


@pytest.mark.parametrize("family", FAMILIES)
def test_every_node_of_a_tree_has_the_probability_of_its_own_path(model, monkeypatch):
    """Over several steps, so that drafts which were accepted and rejected are left in the cache."""
    engine, judge = InProcess(model, **chains(model, 12), block_size=16), InProcess(model, **SOLO)
    rng, found, choose = random.Random(0), [], FixedBudget.choose_to_verify

    def note(budget):
        for tree in budget._trees:
            found.extend((tree.sequence.token_ids[:], node) for node in tree.nodes)
        choose(budget)

    def some(_, source, tips, kind):
        return [tip for tip in tips if len(tip[1].path) < 3 and rng.random() < 0.8]

    monkeypatch.setattr(FixedBudget, "max_children", 2)
    monkeypatch.setattr(FixedBudget, "choose_to_extend", some)
    monkeypatch.setattr(FixedBudget, "choose_to_verify", note)
    engine.finish(Request(0, PROMPT[:30], Sampling(20)), Request(1, PROMPT[5:20], Sampling(20)))
    assert sum(len(node.path) == 3 for _, node in found) > 30
    for token_ids, node in rng.sample(found, 40):
        logits = all_logits(judge.runner, [*token_ids, *node.path[:-1]])[-1]
        expected = 1 / np.exp(logits - logits[node.path[-1]]).sum()
        assert node.probability == pytest.approx(expected, rel=1e-3)


def test_no_token_is_computed_twice_and_a_request_that_does_not_draft_costs_nothing(
    tiny_model, computed
):
    engine = InProcess(tiny_model, **chains(tiny_model), block_size=16)

    def passes(number, sampling, salt=""):
        computed.clear()
        engine.finish(Request(number, PROMPT[:100], sampling, cache_salt=salt))
        return computed

    assert passes(0, Sampling(11, speculative=False)) == passes(1, Sampling(1)) == []
    assert passes(2, Sampling(11)) == [100, 1, 1, 1, 1, 2, 1, 1, 1]
    assert passes(3, Sampling(6)) == [5, 1, 1, 1]
    assert passes(4, Sampling(6), "another user")[0] == 100


def test_the_budget_spares_a_long_prompt_with_a_short_answer(tiny_model, computed):
    engine = InProcess(tiny_model, **drafted_by(tiny_model))
    set_costs(engine, free_tokens=8, head_share=0.1)
    computed.clear()
    engine.finish(Request(0, PROMPT, Sampling(4)))
    assert not computed
    engine.finish(Request(1, PROMPT, Sampling(60)))
    assert computed[0] == len(PROMPT) and engine.accepted(1)


def test_a_text_longer_than_its_context_is_drafted_from_the_end(tiny_model):
    own = {"adaptive": False, "num_speculative_tokens": 1, "max_model_len": 128}
    engine = InProcess(tiny_model, **drafted_by(tiny_model, **own))
    found = spy_on_draft_logits(engine)
    engine.finish(Request(0, PROMPT, Sampling(60)))
    assert all(delta.num_drafted for delta in engine.deltas[0][1:-1])
    text = (PROMPT + engine.tokens(0))[: max(engine.drafts[0])]
    assert np.array_equal(
        found[-1][0], all_logits(InProcess(tiny_model).runner, text[:1] + text[257:])[-1]
    )


def trained_tokenizer(folder, kind, size):
    """Writes a model whose tokenizer has merges, which the tiny models' lacks."""
    tokenizer = RawTokenizer(models.BPE())
    if kind == "sentencepiece":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.pre_tokenizer = pre_tokenizers.Split("\n", "isolated")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=size, show_progress=False))
    tokenizer.save(str(tiny.write_model(folder, seed=1) / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_text_reaches_another_tokenizer_whole_however_it_arrives(tiny_model, tmp_path, kind):
    other = trained_tokenizer(tmp_path, kind, 70)
    translator = InProcess(tiny_model, **chains(other)).runner.drafter.proposers[-1]._translator
    token_ids, own, rng = Tokenizer(tiny_model).encode(TEXT), Tokenizer(other), random.Random(0)
    text, end = DraftText(), 0
    while end < len(token_ids):
        translator.read(text, token_ids[: (end := end + rng.randint(1, 5))])
        path = translator.after(text, token_ids[end : end + 3])
        spelled = b"".join(map(own.token_bytes, [*text.token_ids, *path]))
        assert spelled.decode() == TEXT.encode()[: end + 3].decode(errors="ignore")
    assert len(text.token_ids) < 1.15 * len(own.encode(TEXT))


@pytest.mark.parametrize(
    "family,tokens,split",
    [
        ("llama", "same", {}),
        ("llama", "other", {}),
        ("qwen3_5", "same", {}),
        pytest.param("qwen3_5", "other", {}, marks=pytest.mark.slow),
        pytest.param("gemma4", "same", {}, marks=pytest.mark.slow),
        pytest.param("llama", "same", {"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_exactness_in_random_traffic(tiny_model, model, tmp_path, tokens, split):
    """With other tokens, it is the target that has merges, so that the drafts must be joined."""
    target = tiny_model if tokens == "same" else trained_tokenizer(tmp_path / "t", "byte-level", 90)
    rng = random.Random(tokens)
    requests = [random_request(rng, number, [PROMPT]) for number in range(60)]
    solo = InProcess(target, **SOLO)
    for request in requests:
        solo.finish(request)
    sizes = {"block_size": 16, "num_gpu_blocks_override": 13, "max_num_batched_tokens": 45}
    busy = InProcess(target, **sizes, **split, speculative_config={"model": model}, num_threads=1)
    try:
        set_costs(busy, free_tokens=64)
        check_random_traffic(rng, requests, solo, busy)
    finally:
        busy.close()
    assert busy.branched > 20 and busy.sources()["draft_model"] > 20
    cache = busy.runner.drafter.proposers[-1]._cache
    assert cache._blocks.num_used == cache._states.num_used == 0


def accepted_with(tiny_model, options):
    sizes = {"num_gpu_blocks_override": 4, "max_num_batched_tokens": 16}
    engine = InProcess(tiny_model, **chains(tiny_model, 3), **options, **sizes)
    try:
        engine.finish(Request(0, PROMPT[:9], Sampling(9)))
    finally:
        engine.close()
    return engine.accepted(0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tensor_parallel_size": 2}, {"backend": "cuda"}], ids=str)
def test_it_drafts_with_ranks_and_in_triton(tiny_model, options):
    assert in_a_fresh_process(accepted_with, tiny_model, options) == 6


def test_a_real_model_drafts_numbers_for_a_tokenizer_that_joins_digits(tmp_path):
    """SmolLM2 writes one digit at a time. The target is random, so only drafts are checked."""
    target = tiny.write_model(tmp_path)
    vocabulary = {piece: at for at, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    raw = RawTokenizer(models.BPE(vocabulary | {"12": 256, "123": 257, "45": 258}, []))
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    raw.save(str(target / "tokenizer.json"))
    engine = InProcess(target, **chains(tiny.SMOLLM2, 3))
    *prompt, last = Tokenizer(target).encode("pin=12345;pin=12345;pin=12345;pin=")
    engine.runner.drafter.proposers[-1]._ranker._by_column = lambda spec: spec._replace(edits=None)
    engine.finish(Request(0, prompt, Sampling(9, logit_bias={last: 100.0})))
    assert engine.drafts[0][len(prompt) + 1] == [257, 258, vocabulary[";"]]


@pytest.mark.slow
def test_a_smaller_real_model_drafts_and_is_named(caplog):
    larger, prompt = "HuggingFaceTB/SmolLM2-360M-Instruct", "The three states of matter are"
    with LLM(larger, quantization="wint8", speculative_config={"method": "none"}) as llm:
        expected = run(llm, prompt, max_tokens=40)
    drafts = {"model": tiny.SMOLLM2, "adaptive": False}
    with LLM(larger, quantization="wint8", speculative_config=drafts) as llm:
        found = run(llm, prompt, max_tokens=40)
        assert f"({tiny.SMOLLM2})" in llm._engine.connection.ready.summary
    assert found.outputs == expected.outputs and found.metrics.tokens_per_step > 2


def test_a_ban_covers_every_token_of_another_tokenizer_that_stands_for_it(tiny_model, tmp_path):
    engine = InProcess(tiny_model, **chains(trained_tokenizer(tmp_path, "byte-level", 90), 1))
    columns = engine.runner.drafter.proposers[-1]._translator.token_of_column
    shared = np.flatnonzero(np.bincount(columns) > 1).tolist()
    engine.finish(Request(0, PROMPT[:9], Sampling(60, logit_bias=dict.fromkeys(shared, -100.0))))
    drafted = {token for each in engine.drafts[0].values() for token in each}
    assert len(shared) > 5 and drafted and drafted.isdisjoint(shared)


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_a_request_that_finds_no_free_state_goes_without_drafts(model):
    engine = InProcess(model, **chains(model, 1), max_num_seqs=2)
    states = engine.runner.drafter.proposers[-1]._cache._states
    states.allocate()
    engine.finish(Request(0, PROMPT[:9], Sampling(19)), Request(1, PROMPT[:5], Sampling(7)))
    assert (engine.accepted(0), engine.accepted(1)) == (9, 0)


def test_a_model_with_no_drafter_is_told_of_one(tiny_model, monkeypatch):
    assert "train-mtp" in InProcess(tiny_model).ready.summary
    monkeypatch.setattr(draft_models, "_PAIRS", [draft_models._Pair("llama", (259,), 1e4, "a/b")])
    assert """--speculative-config '{"model": "a/b"}'""" in InProcess(tiny_model).ready.summary


def test_a_draft_model_that_is_no_smaller_gets_a_warning(tiny_model):
    [warning] = InProcess(tiny_model, **chains(tiny_model)).ready.warnings
    assert "100% of the model's size" in warning


def test_a_wrong_method_or_precision_is_refused(tiny_model, tiny_head):
    for options, message in [
        ({"method": "draft_model"}, 'needs "model"'),
        ({"method": "draft_model", "model": tiny_head}, 'the method must be "mtp"'),
        ({"method": "eagle3", "model": tiny_model}, 'the method must be "draft_model"'),
        ({"method": "mtp", "model": tiny_model}, 'the method must be "draft_model"'),
        ({"model": tiny_model, "draft_tensor_parallel_size": 2}, "can only be 1"),
        ({"model": tiny_head, "max_model_len": 256}, "only for a draft model"),
        ({"model": tiny_head, "quantization": "wint4"}, "only for a draft model"),
        ({"model": tiny_model, "quantization": "fp3"}, "speculative quantization 'fp3'"),
    ]:
        with pytest.raises(InputError, match=message):
            InProcess(tiny_model, speculative_config=options)
