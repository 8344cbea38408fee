"""Every tool-call and reasoning format: its parser, its grammar, and that the two agree."""
# ruff: noqa: RUF001

import itertools
import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from fastdeploy_mtp import GuidedDecodingParams, InputError, ToolCall
from fastdeploy_mtp.chat.answer_format import AnswerFormat, Calling
from fastdeploy_mtp.chat.answer_parser import AnswerParser
from fastdeploy_mtp.chat.events import ArgumentsDelta, CallBegun, CallEnded, TextDelta, ThoughtDelta
from fastdeploy_mtp.chat.formats import ernie, gemma4, harmony, mistral, think, tool_formats
from fastdeploy_mtp.chat.grammar import write_grammar
from fastdeploy_mtp.chat.syntax.tool_format import WrittenCall
from fastdeploy_mtp.chat.tools import function_tool, read_tool_use
from fastdeploy_mtp.sampling.grammar_tokenizer import grammar_tokenizer
from fastdeploy_mtp.text.tokenizer import Tokenizer
from tests import tiny

EOS = 258
THINK, ERNIE = think.REASONING_FORMAT, ernie.REASONING_FORMAT
GEMMA, HARMONY = gemma4.REASONING_FORMAT, harmony.REASONING_FORMAT
ANALYSIS, REMARK, FINAL = (
    f"<|channel|>{e}<|message|>" for e in ("analysis", "commentary", "final")
)
NEXT = "<|end|><|start|>assistant"
# One call in each format, as the models' own templates write it
PUBLISHED = {
    ("hermes", 0): '<tool_call>\n{"name": "note", "arguments": {"text": "a", "size": 2}}\n'
    "</tool_call>",
    ("smollm2", 0): '<tool_call>[{"name": "note", "arguments": {"text": "a", "size": 2}}]'
    "</tool_call>",
    ("qwen3_coder", 0): "<tool_call>\n<function=note>\n<parameter=text>\na\n</parameter>\n"
    "<parameter=size>\n2\n</parameter>\n</function>\n</tool_call>",
    ("glm45", 0): "<tool_call>note\n<arg_key>text</arg_key>\n<arg_value>a</arg_value>\n"
    "<arg_key>size</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    ("glm45", 1): "<tool_call>note<arg_key>text</arg_key><arg_value>a</arg_value>"
    "<arg_key>size</arg_key><arg_value>2</arg_value></tool_call>",
    ("deepseek_v3", 0): "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>note\n"
    '```json\n{"text": "a", "size": 2}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
    ("deepseek_v31", 0): "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>note<｜tool▁sep｜>"
    '{"text": "a", "size": 2}<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
    ("llama3_json", 0): '{"name": "note", "parameters": {"text": "a", "size": 2}}',
    ("mistral", 0): '[TOOL_CALLS]note[ARGS]{"text": "a", "size": 2}',
    ("mistral", 1): '[TOOL_CALLS]note[CALL_ID]abcdefghi[ARGS]{"text": "a", "size": 2}',
    ("mistral", 2): '[TOOL_CALLS][{"name": "note", "arguments": {"text": "a", "size": 2}, '
    '"id": "abcdefghi"}]',
    ("gemma4", 0): '<|tool_call>call:note{size:2,text:<|"|>a<|"|>}<tool_call|>',
    ("openai", 0): " to=functions.note<|channel|>commentary json<|message|>"
    '{"text": "a", "size": 2}',
}
FORMATS = {key: tool_formats(key[0])[key[1]] for key in PUBLISHED}
every_format = pytest.mark.parametrize("form", FORMATS.values(), ids=map(str, FORMATS))

NOTE = {
    "type": "object",
    "$defs": {"point": {"type": "object", "properties": {"x": {"type": "number"}}}},
    "properties": {
        "text": {"type": "string"},
        "size": {"type": "integer"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "words": {"type": "array", "items": {"type": "string"}},
        "place": {"$ref": "#/$defs/point"},
    },
    "required": ["text"],
}
BOUNDED = {
    "type": "object",
    "$defs": {"size": {"type": "integer", "minimum": 1, "maximum": 99}},
    "properties": {
        "colour": {"enum": ["crimson", "7"]},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
        "code": {"type": "string", "pattern": "^[a-c]{2}$|^x\\d$"},
        "short": {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        "host": {"type": "string", "format": "ipv4"},
        "again": {"$ref": "#/properties/colour"},
    },
    "required": ["colour", "code"],
    "additionalProperties": False,
}
TOOLS = [function_tool("note", "", NOTE), {"function": {"name": "rest.now"}}]
PIECES = ["a", " ", "\n", '"', "\\", "é🦜", "{", "]", "}", "12", "true", "<", "</tool_call>", "```"]


def calling(form, choice="auto", tools=TOOLS, **answer):
    return AnswerFormat(
        Calling(form, read_tool_use(tools, choice)), **answer, channels=form.channels
    )


def thoughts_of(form):
    return {FORMATS["gemma4", 0]: GEMMA, FORMATS["openai", 0]: HARMONY}.get(form, THINK)


def after_thought(form, lead, calls):
    """The thought "Hm.", a remark and calls, as the format's models write them."""
    if form.channels:
        return f"{ANALYSIS}Hm.{NEXT}" + f"{REMARK}{lead}{NEXT}" * bool(lead) + calls
    reasoning = thoughts_of(form)
    return f"\n{reasoning.opening}{reasoning.label}\nHm.{reasoning.closing}\n\n{lead}{calls}"


def final(form, text):
    return FINAL * bool(form.channels) + text


def random_calls(rng, form, pieces=PIECES):
    def text():
        return "".join(rng.choices(pieces, k=rng.randint(0, 5)))

    def call():
        optional = {
            "size": rng.randint(-99, 99),
            "maybe": rng.choice([None, text()]),
            "flag": rng.random() < 0.5,
            "words": [text() for _ in range(rng.randint(0, 2))],
            "place": {"x": rng.choice([1, -2.5])},
        }
        arguments = {"text": text()} | {k: v for k, v in optional.items() if rng.random() < 0.5}
        return ("note", arguments) if rng.random() < 0.8 else ("rest.now", {})

    count = 1 if form.separator is None else rng.randint(1, 3)
    return [WrittenCall(*call(), "abcdefghi") for _ in range(count)]


def cuts(text, rng):
    yield [text]
    yield list(text)
    for _ in range(3):
        places = sorted(rng.choices(range(len(text) + 1), k=5))
        yield [text[a:b] for a, b in itertools.pairwise([0, *places, len(text)])]


def events_of(answer, pieces):
    """With neighbouring deltas joined, and without ids."""
    parser = AnswerParser(answer)
    events = [event for piece in pieces for event in parser.push(piece, False)]
    joined = []
    for kind, run in itertools.groupby(events + parser.push("", True), type):
        if kind in (CallBegun, CallEnded):
            joined += [CallBegun(each.name, "") if kind is CallBegun else each for each in run]
        else:
            joined.append(kind("".join(each.text for each in run)))
    return joined


def parse(answer, text):
    """The thought, the text and the calls, which must not depend on how the text is cut."""
    events, *others = (events_of(answer, each) for each in cuts(text, random.Random(0)))
    assert all(each == events for each in others)
    calls = []
    for at, event in enumerate(events):
        if isinstance(event, CallEnded) and (call := event.call):
            assert events[at - 2 : at] == [CallBegun(call.name, ""), ArgumentsDelta(call.arguments)]
            calls.append((call.name, json.loads(call.arguments)))
    texts = ([e.text for e in events if type(e) is kind] for kind in (ThoughtDelta, TextDelta))
    return *map("".join, texts), calls


def test_every_format_writes_and_reads_its_published_form():
    assert list(FORMATS.values()) == sorted(tool_formats(), key=list(FORMATS.values()).index)
    call = WrittenCall("note", {"text": "a", "size": 2}, "abcdefghi")
    for key, text in PUBLISHED.items():
        assert FORMATS[key].write([call]) == text
        assert parse(calling(FORMATS[key]), text) == ("", "", [call[:2]])


@every_format
def test_random_calls_are_read_back_however_the_text_is_cut(form):
    rng = random.Random(0)
    for _ in range(60):
        calls = random_calls(rng, form, [*PIECES, "</parameter>a", "</arg_value>a", "[TOOL_CALLS]"])
        lead = "" if form.unopened == "at_start" else rng.choice(["", "One < two."])
        text = after_thought(form, lead, f"\n{form.write(calls)}\n")
        answer = calling(form, reasoning=thoughts_of(form))
        assert parse(answer, text) == ("Hm.", lead, [c[:2] for c in calls])


@every_format
def test_damaged_calls_lose_no_text_and_give_no_invalid_call(form):
    rng = random.Random(1)
    for _ in range(150):
        text = form.write(random_calls(rng, form)[:1])
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", rng.choice(PIECES) + text[at + rng.randint(0, 3) :]])
        _, content, calls = parse(calling(form), text)
        assert all(isinstance(arguments, dict) for _, arguments in calls)
        assert calls or content == text or "[]" in "".join(text.split()) or "]" in text[:15]


@every_format
def test_arguments_stream_as_they_are_written(form):
    text = form.write([WrittenCall("note", {"text": "first half, second half"}, "abcdefghi")])
    begun, *deltas = AnswerParser(calling(form)).push(text.partition("second")[0], False)
    assert begun.name == "note" and "".join(e.text for e in deltas) == '{"text": "first half, '


REST, NOTED = '{"name": "rest"}', '{"name": "note", "arguments": {"text": "</tool_call>\\" é"}}'
CALLS = [("rest", {}), ("note", {"text": '</tool_call>" é'})]


def qwen(*values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values)
    return f"<function=note>\n{inner}</function>"


@pytest.mark.parametrize(
    "name,text,content,calls",
    [
        ("hermes", f"So.\n<tool_call>{REST}</tool_call>\n<tool_call>{NOTED}\n", "So.", CALLS),
        ("hermes", f"<tool_call>[\n{REST},\n{NOTED}\n]</tool_call> Done.", "Done.", CALLS),
        ("hermes", f"<tool_call>{NOTED}}}\n</tool_", "", CALLS[1:]),
        ("hermes", "<tool_call>[]</tool_call>", "", []),
        (
            "hermes",
            f"<tool_call>x</tool_call> <tool_call>{REST}",
            "<tool_call>x</tool_call>",
            CALLS[:1],
        ),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "new"}', "", [("new", {"a": 1})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", {"a": 1})]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"a": "1\n2"}}',
            "",
            [("f", {"a": "1\n2"})],
        ),
        ("hermes", 'a <tool_call>{"name": "note", "arguments": {"text": "cut', None, []),
        ("hermes", '<tool_call>{"name": "rest", "arguments": {"x": 1e999}}</tool_call>', None, []),
        ("hermes", " 1 < 2 <tool", None, []),
        ("llama3_json", '{"name": "Ann", "age": 3}', None, []),
        ("llama3_json", '{"name": "Ann"}', None, []),
        ("llama3_json", f"Write {NOTED}", None, []),
        ("llama3_json", f"<|python_tag|>{NOTED}; {NOTED}", "", CALLS[1:] * 2),
        ("llama3_json", '{"type": "function", "name": "f", "parameters": {}}', "", [("f", {})]),
        ("glm45", "<tool_call> tags hold calls.", None, []),
        (
            "qwen3_coder",
            qwen(("text", "007"), ("size", "x")),
            "",
            [("note", {"text": "007", "size": "x"})],
        ),
        (
            "qwen3_coder",
            qwen(("flag", "True"), ("maybe", "None")),
            "",
            [("note", {"flag": True, "maybe": None})],
        ),
        (
            "qwen3_coder",
            qwen(("words", "['a']"), ("new", "[1]")),
            "",
            [("note", {"words": ["a"], "new": [1]})],
        ),
    ],
)
def test_what_models_really_write(name, text, content, calls):
    expected = ("", text if content is None else content, calls)
    assert parse(calling(FORMATS[name, 0]), text) == expected


def test_one_call_ends_the_answer_if_only_one_is_allowed():
    use = read_tool_use(TOOLS, "auto", is_parallel=False)
    parser = AnswerParser(AnswerFormat(Calling(FORMATS["smollm2", 0], use)))
    *_, last = parser.push(f"<tool_call>[{REST}, {NOTED}]</tool_call> More.", True)
    assert parser.is_done and last == CallEnded(ToolCall("rest", "{}"))


@pytest.mark.parametrize(
    "form,thinking,text,expected",
    [
        (THINK, "possible", "\n<think>\nHm.\n\nSo\n</think>\n\nYes. ", ("Hm.\n\nSo", "Yes. ")),
        (THINK, "possible", " Use <think> tags.", ("", " Use <think> tags.")),
        (THINK, "possible", "<thi", ("", "<thi")),
        (THINK, "possible", "<think>cut </thi", ("cut </thi", "")),
        (THINK, "begun", "a < b</think>c</think>", ("a < b", "c</think>")),
        (THINK, "ended", "\nYes.", ("", "Yes.")),
        (mistral.REASONING_FORMAT, "possible", "[THINK]Hm.[/THINK]Yes.", ("Hm.", "Yes.")),
        (ERNIE, "begun", "Hm.\n</think>\n\n\n<response>\nYes.\n</response>\n", ("Hm.", "Yes.")),
        (ERNIE, "begun", "Hm.</think>\nUse </response>.", ("Hm.", "Use </response>.")),
    ],
)
def test_thoughts_are_split_off(form, thinking, text, expected):
    assert parse(AnswerFormat(None, form, thinking), text) == (*expected, [])


def delimited(text):
    return text.replace("`", '<|"|>')


@pytest.mark.parametrize(
    "arguments,expected",
    [
        ("{ text: `a`, size: 2 }", {"text": "a", "size": 2}),
        ("{text:007,maybe:None,flag:True}", {"text": "007", "maybe": None, "flag": True}),
        ("""{`a:b`:"x\\n",'c':[[],{}],"d e":-1e3}""", {"a:b": "x\n", "c": [[], {}], "d e": -1e3}),
        ("{text:`}<tool_call|>`}", {"text": "}<tool_call|>"}),
        ("{text:}", None),
        ("{words:" + "[" * 1100, None),
    ],
    ids=range(6),
)
def test_gemmas_arguments_are_read_as_models_vary_them(arguments, expected):
    text = delimited(f"<|tool_call>call:note{arguments}<tool_call|>")
    _, *found = parse(calling(FORMATS["gemma4", 0]), text)
    assert found == (["", [("note", expected)]] if expected else [text, []])


@pytest.mark.parametrize(
    "thinking,text,expected",
    [
        ("possible", "<|channel>thought\nHm.\n<channel|>Yes.", ("Hm.", "Yes.", [])),
        ("possible", "<|channel><channel|>Yes.", ("", "Yes.", [])),  # with a budget of 0
        ("possible", "<|channel>thou", ("", "", [])),
        ("begun", "thought so.<|tool_call>call:rest{}<tool_call|>", ("thought so.", "", CALLS[:1])),
        ("ended", "<|channel>thought\nHm.<channel|>Yes.<channel|>", ("Hm.", "Yes.", [])),
        ("begun", "A<channel|>B<|channel>thought\nC<channel|>D", ("A\n\nC", "B\n\nD", [])),
    ],
)
def test_gemmas_thoughts_may_come_anywhere(thinking, text, expected):
    answer = calling(FORMATS["gemma4", 0], reasoning=GEMMA, thinking=thinking)
    assert parse(answer, text) == expected


CALL_HEADERS = [
    " to=functions.note<|channel|>commentary<|message|>",
    " to=functions.note<|channel|>commentary <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.note <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.note<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.note json<|message|>",
]


@pytest.mark.parametrize(
    "text,expected",
    [
        *((header + "{}", ("", "", [("note", {})])) for header in CALL_HEADERS),
        ("<|channel|>analysis to=rest code<|message|>{}<|end|>", ("", "", CALLS[:1])),
        (f"{ANALYSIS}A{NEXT}{REMARK}B{NEXT}{ANALYSIS}C{NEXT}{FINAL}D", ("A\n\nC", "B\n\nD", [])),
        (f"<|channel|>commentary to=assistant{ANALYSIS}Hm.<|end|>{FINAL}Yes.", ("Hm.", "Yes.", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}<|end|>", ("", "{}", [])),
        (f"{FINAL}Write <|end|> last.", ("", "Write <|end|> last.", [])),
        (f"{ANALYSIS}Hm.{NEXT}<|channel|>fin", ("Hm.", "", [])),
        ("No header", ("", "No header", [])),
        ("<|channel|>final Yes.", ("", "<|channel|>final Yes.", [])),
        (f" to=python{ANALYSIS}print(1)", ("", f" to=python{ANALYSIS}print(1)", [])),
    ],
)
def test_each_message_goes_where_its_header_says(text, expected):
    assert parse(calling(FORMATS["openai", 0], reasoning=HARMONY), text) == expected


def test_channels_are_read_whatever_else_the_answer_has():
    channels, text = HARMONY.channels, f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes."
    assert parse(AnswerFormat(channels=channels), text) == ("", "Hm.\n\nYes.", [])
    continued = AnswerFormat(None, HARMONY, is_continued=True, channels=channels)
    assert parse(continued, " to=be") == ("", " to=be", [])
    in_text = Calling(FORMATS["smollm2", 0], read_tool_use(TOOLS))
    answer = AnswerFormat(in_text, HARMONY, channels=channels)
    assert parse(answer, f"{text}<tool_call>[{REST}]</tool_call>") == ("Hm.", "Yes.", CALLS[:1])


class Grammar:
    """Over single bytes, with or without a token for each of the format's tags."""

    def __init__(self, folder, answer, has_tokens, guided=None):
        words = ("<function=", "<parameter=", "</function>", "</parameter>")  # No model has these.
        tags = sorted(tag for tag in answer.tags if has_tokens and not tag.startswith(words))
        self.tokenizer = Tokenizer(tiny.write_tokenizer(folder, added=tags))
        source = (folder / "tokenizer.json").read_text()
        vocabulary = grammar_tokenizer(source, self.tokenizer.size, [EOS])
        definition = write_grammar(self.tokenizer, guided, answer)
        self._matcher = LLMatcher(vocabulary, definition, log_level=0)

    def accepts(self, text, spelt_out=False):
        tokenizer = self.tokenizer
        encode = tokenizer.literal_encoder(tokenizer.added_ids) if spelt_out else tokenizer.encode
        matcher, token_ids = self._matcher.deep_copy(), encode(text)
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

    def sample(self, rng):
        matcher, token_ids = self._matcher.deep_copy(), []
        while not matcher.is_stopped():
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little")
            assert not matcher.get_error()
            token_ids.append(int(rng.choice(np.flatnonzero(bits))))
            matcher.consume_token(token_ids[-1])
        return self.tokenizer.decode(token_ids)


with_and_without_tokens = pytest.mark.parametrize("has_tokens", [True, False])


@every_format
@with_and_without_tokens
def test_the_grammar_takes_valid_calls_after_text_and_no_others(tmp_path, form, has_tokens):
    strict = [function_tool("note", "", NOTE, strict=True), TOOLS[1]]
    grammar = Grammar(
        tmp_path, calling(form, tools=strict, reasoning=thoughts_of(form)), has_tokens
    )
    rng, lead = random.Random(2), "" if form.unopened == "at_start" else "One < two.\n"
    for _ in range(20):
        calls = form.write(random_calls(rng, form, PIECES[:-2]))
        assert grammar.accepts(calls) and grammar.accepts(after_thought(form, lead, calls))
    assert grammar.accepts(final(form, "No call {} is needed."))
    for name, arguments in [("note", {"size": 1}), ("note", {"text": "", "size": "x"}), ("f", {})]:
        wrong = form.write([WrittenCall(name, arguments, "abcdefghi")])
        assert not grammar.accepts(wrong) and not grammar.accepts(wrong, spelt_out=True)


@every_format
@with_and_without_tokens
def test_whatever_a_forced_call_allows_is_read_as_valid_calls(tmp_path, form, has_tokens):
    answer = calling(form, "required", [function_tool("paint", "", BOUNDED, strict=True), TOOLS[1]])
    grammar, rng, keys = Grammar(tmp_path, answer, has_tokens), random.Random(3), set()
    for _ in range(30):
        _, content, calls = parse(answer, text := grammar.sample(rng))
        assert calls and not content, text
        for name, arguments in calls:
            schema = BOUNDED if name == "paint" else {"maxProperties": 0}
            jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
            keys |= set(arguments)
    assert len(keys) >= 5


@every_format
def test_an_answer_may_be_calls_or_the_output_format(tmp_path, form):
    guided = GuidedDecodingParams(json={"properties": {"name": {"type": "null"}}, "type": "object"})
    grammar = Grammar(tmp_path, calling(form), True, guided)
    call = form.write([WrittenCall("rest.now", {}, "abcdefghi")])
    assert grammar.accepts(call if call.startswith(form.opening) else form.opening + call)
    assert grammar.accepts(final(form, '{"name": null}'))
    assert not grammar.accepts(final(form, "Hello"))


@with_and_without_tokens
def test_the_grammar_allows_ernies_tags_and_glms_line_break(tmp_path, has_tokens):
    guided = GuidedDecodingParams(choice=["yes"])
    grammar = Grammar(tmp_path, AnswerFormat(None, ERNIE, "begun"), has_tokens, guided)
    assert grammar.accepts("Hm.\n</think>\n\n\n<response>\nyes\n</response>\n")
    assert grammar.accepts("Hm.</think>yes") and not grammar.accepts("Hm.</think><response>no")
    grammar = Grammar(tmp_path, AnswerFormat(None, THINK), has_tokens, guided)
    assert grammar.accepts("\n<think>Hm.</think>\nyes") and grammar.accepts("yes")

    strict = [function_tool("note", "", NOTE, strict=True)]
    answer = calling(FORMATS["hermes", 0], tools=strict, reasoning=ERNIE, thinking="begun")
    text = "Hm.\n</think>\n<response>\nSo.\n</response>\n"
    grammar = Grammar(tmp_path, answer, has_tokens)
    assert grammar.accepts(text) and grammar.accepts(text + PUBLISHED["hermes", 0])


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    "keyword,value",
    [("pattern", r"^(?!\.)[a-z]+$"), ("pattern", r"\bcat"), ("format", "uuid4"), ("not", {})],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(tmp_path, name, keyword, value):
    form = FORMATS[name, 0]
    schema = {"properties": {"a": {"type": "string", "maxLength": 3, keyword: value}}}
    loose, strict = ([function_tool("f", "", schema, each)] for each in (False, True))
    grammar = Grammar(tmp_path, calling(form, "required", loose), True)
    assert grammar.accepts(form.write([WrittenCall("f", {"a": "cat"}, "")]))
    assert not grammar.accepts(form.write([WrittenCall("f", {"a": "cats"}, "")]))
    with pytest.raises(InputError, match=f'{keyword}.*"strict": false'):
        Grammar(tmp_path, calling(form, "required", strict), True)


@with_and_without_tokens
def test_an_output_format_applies_to_the_final_channel(tmp_path, has_tokens):
    guided, thought = GuidedDecodingParams(choice=["yes"]), f"{ANALYSIS}Hm.{NEXT}"
    answer = AnswerFormat(None, HARMONY, channels=HARMONY.channels)
    grammar = Grammar(tmp_path, answer, has_tokens, guided)
    assert grammar.accepts(f"{thought}{FINAL}yes") and grammar.accepts(f"{FINAL}yes")
    assert grammar.accepts("<|channel|>final <|constrain|>json<|message|>yes")
    for wrong in ("yes", f"{ANALYSIS}yes", f"{thought}{FINAL}no", f"{REMARK}So.{NEXT}{FINAL}yes"):
        assert not grammar.accepts(wrong)
    unsplit = Grammar(tmp_path, replace(answer, reasoning=None), has_tokens, guided)
    assert unsplit.accepts(f"{FINAL}yes") and not unsplit.accepts(f"{thought}{FINAL}yes")
    continued = Grammar(tmp_path, replace(answer, is_continued=True), has_tokens, guided)
    assert continued.accepts("yes") and not continued.accepts(f"{FINAL}yes")


@with_and_without_tokens
def test_a_forced_call_may_have_its_recipient_on_either_side(tmp_path, has_tokens):
    answer = calling(FORMATS["openai", 0], "required", reasoning=HARMONY)
    grammar = Grammar(tmp_path, answer, has_tokens)
    for header in CALL_HEADERS:
        assert grammar.accepts(f'{ANALYSIS}Hm.{NEXT}{header}{{"text": ""}}')
        assert not grammar.accepts(header + "{}")
    assert not grammar.accepts(f"{FINAL}No.")


TREE = {"properties": {"kids": {"type": "array", "items": {"$ref": "#/properties/v"}}}}
PAIR = {"prefixItems": [{"type": "null"}, {"const": "a"}], "type": "array"}
SHAPES = [
    (TREE, [{}, {"kids": [{}, {"kids": []}]}], [{"kids": [1]}]),
    ({}, [None, -1.5, "", {"a b": [True, {"c": "d"}]}], []),
    (
        {"items": {"type": "integer"}, "minItems": 2, "maxItems": 3},
        [[1, 2], [1] * 3],
        [[1], [1] * 4],
    ),
    ({"properties": {f"k{at}": {} for at in range(300)}}, [{"k7": 1, "k99": 2}], [{"k": 1}]),
    ({"type": "array", "maxItems": 2**63}, [[1, 2]], []),
    ({"type": "array", "maxItems": 0}, [[]], [[1]]),
    (PAIR | {"items": False, "minItems": 1}, [[None], [None, "a"]], [[], ["a"], [None, "a", 1]]),
    ({"enum": ["a", 1, [2], {"k": "v"}]}, ["a", 1, [2], {"k": "v"}], ["1", 2, [], {}]),
    ({"type": ["string", "integer"], "minimum": 3, "maxLength": 1}, ["a", 3], ["ab", 2]),
    ({"type": "object", "additionalProperties": {"type": "null"}}, [{"x": None}], [{"x": 1}]),
    (
        {"properties": {"c": {}, "B": {}, "a:": {}}, "required": ["B"]},
        [{"B": 1}, {"c": 1, "B": 1, "a:": 1}],
        [{}, {"c": 1, "a:": 1}],
    ),
]


@with_and_without_tokens
def test_gemmas_grammar_follows_nested_schemas(tmp_path, has_tokens):
    form = FORMATS["gemma4", 0]
    schemas = {f"f{at}": {"properties": {"v": each[0]}} for at, each in enumerate(SHAPES)}
    tools = [function_tool(name, "", schema, strict=True) for name, schema in schemas.items()]
    grammar = Grammar(tmp_path, answer := calling(form, "required", tools), has_tokens)
    for name, (_, valid, invalid) in zip(schemas, SHAPES, strict=True):
        for value in valid + invalid:
            text = form.write([WrittenCall(name, {"v": value}, "")])
            assert grammar.accepts(text) == (value in valid), text
            assert parse(answer, text)[2] == [(name, {"v": value})]
