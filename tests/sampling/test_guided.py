"""Grammars, tool calls and thoughts. A random model follows a grammar only if it is enforced."""

import json
import random
import re
import threading
from unittest import mock

import jsonschema
import pytest

from fastdeploy_mtp import LLM, GuidedDecodingParams, InputError, SamplingParams, ToolCall
from fastdeploy_mtp.chat.answer_format import AnswerFormat
from fastdeploy_mtp.chat.grammar import write_grammar
from fastdeploy_mtp.ipc.messages import Grammar, Request, Sampling
from fastdeploy_mtp.sampling import grammar as worker_grammar
from fastdeploy_mtp.text.tokenizer import Tokenizer
from tests import tiny
from tests.support import InProcess, fixed_drafts, run, set_costs

HI = [{"role": "user", "content": "Hi"}]
EOS = 258
SCHEMA = {
    "type": "object",
    "$defs": {"size": {"type": "integer", "minimum": 1, "maximum": 99}},
    "properties": {
        "colour": {"enum": ["crimson", "turquoise"]},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 4},
        "note": {"type": "string", "maxLength": 6},
    },
    "required": ["colour", "sizes", "note"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "paint", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "rest"}},
]
FORMATS = [
    ({"json": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    ({"json": json.dumps(SCHEMA)}, lambda text: json.loads(text)["colour"]),
    ({"regex": r"\d{3}/[a-c]{2,9} é"}, re.compile(r"[0-9]{3}/[a-c]{2,9} é").fullmatch),
    ({"choice": ['say "yes"', "不\n", "🦜"]}, ['say "yes"', "不\n", "🦜"].__contains__),
    ({"choice": ["a</think></s>b"]}, "a</think></s>b".__eq__),
    ({"grammar": 'start: "a" <think> "b"'}, "a<think>b".__eq__),
    ({"grammar": 'start: "(" N ")"\nN: /[0-9]{1,3}/'}, re.compile(r"\(\d+\)").fullmatch),
    ({"grammar": 'root ::= "ab" tail\ntail ::= [xy] "!"'}, re.compile("ab[xy]!").fullmatch),
]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("thinker"), thinker=True)


@pytest.fixture(scope="module")
def llm(thinker):
    with LLM(thinker, reasoning_parser="auto", max_model_len=512) as llm:
        yield llm


def chat(llm, options=None, **params):
    params = SamplingParams(**{"seed": 1, "temperature": 3, "max_tokens": 200, **params})
    return [each.outputs for each in llm.chat(HI, params, use_tqdm=False, **options or {})]


@pytest.mark.parametrize("given,holds", FORMATS, ids=range(len(FORMATS)))
def test_output_has_the_form_with_and_without_drafts(llm, given, holds):
    params = {"guided_decoding": GuidedDecodingParams(**given), "temperature": 3, "min_tokens": 150}
    for seed in range(5):
        fast, slow = (run(llm, "a", **params, seed=seed, speculative=on) for on in (True, False))
        assert holds(fast.outputs.text) and fast.outputs.finish_reason == "stop"
        assert fast.outputs == slow.outputs


def test_a_batch_writes_a_shared_grammar_once(llm):
    yes, no = (
        SamplingParams(guided_decoding=GuidedDecodingParams(choice=[word]))
        for word in ("yes", "no")
    )
    with mock.patch("fastdeploy_mtp.client.sampling.write_grammar", wraps=write_grammar) as write:
        results = llm.generate(["a", "b", "c", "d"], [yes, yes, yes, no], use_tqdm=False)
    assert [each.outputs.text for each in results] == ["yes", "yes", "yes", "no"]
    assert write.call_count == 2


def test_forced_tokens_come_as_drafts(llm):
    sentence = "There is only one way to say this."
    result = run(llm, "a", guided_decoding=GuidedDecodingParams(choice=[sentence]))
    assert "".join(text for text, _ in result.sources) == sentence
    assert sum(source == "grammar" for _, source in result.sources) > 20


@pytest.mark.parametrize("shape", ["chains", "trees", "slow grammars"])
def test_random_guided_traffic_is_exact(tiny_model, tiny_head, shape, monkeypatch):
    rng, tokenizer = random.Random(0), Tokenizer(tiny_model)
    kinds = [{"json": SCHEMA}, {"regex": "(abc|abd|x{1,3}y ){3,30}"}, {"json_object": True}]
    written = [
        write_grammar(tokenizer, GuidedDecodingParams(**each), AnswerFormat()) for each in kinds
    ]
    grammars = [None, *(Grammar(each, [EOS]) for each in written)]
    requests = []
    for number in range(60):
        sampling = Sampling(70, rng.choice([0, 2.0]), seed=number, num_logprobs=0)
        sampling.stop_token_ids, sampling.grammar = frozenset([EOS]), rng.choice(grammars)
        requests.append(
            Request(number, tokenizer.encode("abc abd xy " * rng.randint(1, 4)), sampling)
        )
    solo = InProcess(tiny_model, speculative_config={"method": "none"})
    for request in requests:
        solo.finish(request)

    if shape == "slow grammars":
        monkeypatch.setattr(worker_grammar, "_QUICK_SECONDS", 0)
    speculative = fixed_drafts(5, tiny_head) if shape == "chains" else {"model": tiny_head}
    busy = InProcess(
        tiny_model, speculative_config=speculative, block_size=16, num_gpu_blocks_override=20
    )
    if shape != "chains":
        set_costs(busy, free_tokens=64)
    busy.finish(*requests)
    assert all(busy.logprobs(number) == solo.logprobs(number) for number in range(60))
    assert busy.scheduler.stats().preemptions
    guided = [busy.deltas[each.request_id] for each in requests if each.sampling.grammar]
    sources = {source for deltas in guided for delta in deltas for source in delta.accepted}
    assert not sources if shape == "slow grammars" else {"grammar", "mtp"} <= sources


@pytest.mark.parametrize("stuck_in", ["_advance", "_after"])
def test_other_requests_go_on_while_a_grammar_is_stuck(tiny_model, monkeypatch, stuck_in):
    freed, method = threading.Event(), getattr(worker_grammar.GrammarState, stuck_in)
    monkeypatch.setattr(
        worker_grammar.GrammarState, stuck_in, lambda *args: freed.wait() and method(*args)
    )
    engine = InProcess(tiny_model)
    engine.scheduler.add(Request(0, [1], Sampling(6, grammar=Grammar('start: "abcdef"', [EOS]))))
    engine.scheduler.add(Request(1, [1], Sampling(40)))
    try:
        for _ in range(40):
            engine.step()
        assert len(engine.tokens(0)) <= 2 and len(engine.tokens(1)) == 40
    finally:
        freed.set()
    engine.finish()
    assert Tokenizer(tiny_model).decode(engine.tokens(0)) == "abcdef"


CHAIN = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)} | {"5000": {"type": "null"}}


@pytest.mark.parametrize(
    "given,message",
    [
        ({"regex": "(a"}, "cannot be used"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 'start: a\na[stop="x"]: /.*/'}, "stop="),
        ({"json": "{"}, "not valid JSON"),
        ({"json": '{"items": ' * 70 + "{}" + "}" * 70}, "nested"),
        ({"json": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "too large or too deeply nested"),
        ({"regex": "a?" * 100_000}, "too large or too deeply nested"),
        ({"regex": "a" * 300_000}, "characters"),
    ],
    ids=range(8),
)
def test_unusable_grammars_are_refused(llm, given, message):
    with pytest.raises(InputError, match=message):
        run(llm, "a", guided_decoding=GuidedDecodingParams(**given))


def test_a_dead_end_fails_only_its_own_request(llm):
    stuck = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["abc"]), bad_words=["b"])
    failed, fine = llm.generate(["a", "a"], [stuck, SamplingParams(max_tokens=3, seed=0)], False)
    assert (failed.error_code, failed.outputs.finish_reason) == (400, "error")
    assert "banned" in failed.error_msg and len(fine.outputs.token_ids) == 3


@pytest.mark.parametrize("form", ["auto", "smollm2"])
def test_forced_tool_calls_are_valid(tmp_path, form):
    model = tiny.write_model(tmp_path, thinker=form == "auto")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 2048}
    (model / "config.json").write_text(json.dumps(config))
    with LLM(model, tool_call_parser=form) as llm:
        answers = chat(llm, {"tools": TOOLS, "tool_choice": "required"}, n=12, max_tokens=900)
        named = chat(llm, {"tools": TOOLS, "tool_choice": TOOLS[1]}, n=3)
        strict = [{"function": TOOLS[0]["function"] | {"strict": True}}]
        free = chat(llm, {"tools": strict}, n=6, logit_bias={tiny.CALL: 12}, max_tokens=300)
    assert {(each.text, each.finish_reason) for each in answers + named} == {("", "tool_calls")}
    assert max(len(each.tool_calls) for each in answers) > 1
    assert all(each.tool_calls == [ToolCall("rest", "{}")] for each in named)
    assert form != "auto" or any(each.tool_calls for each in free)
    for call in (call for each in answers + free for call in each.tool_calls):
        jsonschema.validate(json.loads(call.arguments), SCHEMA if call.name == "paint" else {})


@pytest.mark.parametrize("begun", [True, False])
def test_a_thought_is_limited_and_the_grammar_follows_it(llm, begun):
    options = {"chat_template_kwargs": {"begin_thought": begun}}
    params = {"reasoning_max_tokens": 10, "logit_bias": {tiny.THINK: 100, tiny.END_THINK: -100}}
    guided = GuidedDecodingParams(choice=["yes", "no"])
    for answer in chat(llm, options, **params, guided_decoding=guided, n=4):
        assert answer.reasoning_content and answer.text in ("yes", "no")
        assert 10 <= answer.token_ids.index(tiny.END_THINK) - (not begun) <= 13
    [answer] = chat(llm, options, **params, max_tokens=20)
    assert answer.token_ids.index(tiny.END_THINK) == 10 + (not begun)
    assert [answer] == chat(llm, options, **params, max_tokens=20, speculative=False)
