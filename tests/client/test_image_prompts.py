"""From image parts to a prompt, with small templates that have published ones' habits."""

import functools

import pytest
from PIL import Image

from fastdeploy_mtp import InputError
from fastdeploy_mtp.chat.conversation import Conversation
from fastdeploy_mtp.chat.ignored_fields import IgnoredFields
from fastdeploy_mtp.chat.messages import read_messages
from fastdeploy_mtp.client.prompts import PromptBuilder, Truncation
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.entrypoints.server.completions.protocol import ChatRequest
from fastdeploy_mtp.entrypoints.server.messages.protocol import MessagesRequest
from fastdeploy_mtp.entrypoints.server.responses.protocol import ResponsesRequest
from fastdeploy_mtp.errors import PromptTooLongError
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.models.vision.spec import PreparedImage, Preprocessing, VisionSpec
from tests import tiny
from tests.media.files import data_url, in_base64, part, plain

PAD = 256
PREPARED = []  # the widths of the images


class Strips(VisionSpec):
    """An image is one row of pixels, with a token for each."""

    patch_side = merge_size = 1
    is_bidirectional = True

    def prepare(self, image):
        PREPARED.append(image.width)
        return PreparedImage([image.resize((image.width, 1))], [PAD] * image.width)


def template(before="", strings="{{ m.content }}", skips="false", after=""):
    return (
        "{% for m in messages %}" + before + "<s>{{ m.role }}:{% if m.content is string %}"
        + strings + "{% else %}{% for p in m.content %}{{ p.text }}"
        "{% if p.type == 'image' and not " + skips + " %}[<pad>]{% endif %}{% endfor %}"
        + after + "{% endif %}</s>{% endfor %}"
    )  # fmt: skip


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


SMOLVLM = template(strings="")
QWEN = template(refusing("m.role == 'system' and m.content is not string"))
GEMMA3 = template(refusing("(m.role == 'user') != loop.index0 is even"))
GEMMA4 = template(
    skips="m.role != 'user'",
    after="{% for p in m.content if p.type == 'image' and m.role == 'tool' %}<pad>{% endfor %}",
)


def image(width, **fields):
    return part(data_url(plain("red", (width, 1))), **fields)


def turn(role, *content):
    return {"role": role, "content": list(content)}


@pytest.fixture(scope="module")
def builder(tiny_model):
    def builder(source=QWEN, **options):
        config = EngineConfig.from_options({"model": "m", "chat_template": source, **options})
        vision = Strips(image_token_id=PAD, processor=Preprocessing())
        model = read_model_config(tiny_model)
        return PromptBuilder(tiny_model, model, config, None, vision if config.max_images else None)

    return builder


def chat(builder, *messages, **options):
    return builder.chat(Conversation(read_messages(messages), **options))


def shown(builder, prompt):
    """The text of its ids, with a # for each token that an image fills."""
    filled = {at for each in prompt.images for at in range(each.offset, each.end)}
    assert filled == {at for at, token in enumerate(prompt.token_ids) if token == PAD}
    text = functools.partial(builder.tokenizer.decode, skip_special_tokens=False)
    return "".join("#" if each == PAD else text([each]) for each in prompt.token_ids)


@pytest.mark.parametrize("source", [SMOLVLM, QWEN, GEMMA3, GEMMA4], ids=range(4))
def test_images_stand_in_order_and_typed_placeholders_stay_text(builder, source):
    builder = builder(source)
    messages = [turn("user", "<pad>", image(2), image(1), "a", "b"), turn("assistant", "<pad>")]
    prompt = chat(builder, *messages, turn("user", image(3)))
    expected = "<s>user:<pad>[##][#]a\nb</s><s>assistant:<pad></s><s>user:[###]</s>"
    assert shown(builder, prompt) == expected
    assert prompt.text.endswith("<s>user:[<pad>]</s>")
    blocks = [(each.offset, each.end) for each in prompt.images]
    assert prompt.attention_mask_offset == tiny.bidirectional_offsets(
        len(prompt.token_ids), *blocks
    )


@pytest.mark.parametrize(
    "source,expected",
    [
        (SMOLVLM, "<s>system:a[#]</s><s>user:b</s><s>assistant:c</s><s>tool:</[##]s></s>"),
        (QWEN, "<s>system:a[#]</s><s>user:b</s><s>assistant:c</s><s>tool:</[##]s></s>"),
        (GEMMA3, "<s>user:a[#]\n\nb</s><s>assistant:c</s><s>user:The call returned: </[##]s>"),
        (GEMMA4, "<s>system:a[#]</s><s>user:b</s><s>assistant:c</s><s>tool:</\ns>##</s>"),
    ],
    ids=range(4),
)
def test_the_model_sees_the_images_of_the_system_and_of_tools(builder, source, expected):
    builder = builder(source)
    messages = [turn("system", "a", image(1)), turn("user", "b"), turn("assistant", "c", image(5))]
    prompt = chat(builder, *messages, turn("tool", "</", image(2), "s>"))
    assert shown(builder, prompt).startswith(expected) and prompt.left_out == ["image_url"]


def test_a_message_with_an_image_can_be_continued(builder):
    prompt = chat(builder := builder(), turn("user", image(2), "It"), continue_final_message=True)
    assert shown(builder, prompt) == "<s>user:[##]It"


@pytest.mark.parametrize(
    "source,named",
    [(tiny.TEMPLATE, "does not write <pad>"), (template(skips="loop.index > 2"), "shows 2 images")],
    ids=range(2),
)
def test_a_template_cannot_lose_an_image_unnoticed(builder, source, named):
    with pytest.raises(InputError, match=named):
        chat(builder(source), turn("user", image(1), image(1), image(1)))


def test_every_shape_of_part_gives_the_same_image(builder, tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := plain("white", (3, 1)))
    clear, url = Image.new("RGBA", (3, 1)), data_url(data)
    parts = [
        part(url, detail="high"),
        {"type": "image_url", "image_url": url},
        {"type": "input_image", "image_url": path.as_uri(), "detail": None},
        {"type": "image_pil", "image_pil": clear},
        {"type": "image", "source": {"type": "base64", "data": in_base64(data)}},
        {"type": "image", "data": in_base64(data), "mimeType": "image/png"},
        *({"type": "image", "image": each} for each in (clear, url, str(path))),
        {"type": "image", "image": None, "url": url},
        {"type": "image", "path": path},
    ]
    prompt = chat(builder(allowed_local_media_path=tmp_path), turn("user", *parts))
    assert [each.pixels for each in prompt.images] == [b"\xff" * 9] * len(parts)


def test_low_detail_shrinks(builder):
    builder = builder(max_model_len=2000)
    prompt = chat(builder, turn("user", image(1500, detail="low"), image(9, detail="low")))
    assert [each.length for each in prompt.images] == [512, 9]


@pytest.mark.parametrize(
    "bad,named",
    [
        (part("data:;base64,QUJD"), "not a JPEG"),
        (part("http://localhost/a.png"), "--allowed-media-domains"),
        ({"type": "image", "path": "a.png"}, "--allowed-local-media-path"),
        ({"type": "input_image", "file_id": "a"}, "no files are stored"),
        ({"type": "image_url", "image_url": 5}, "neither a URL nor data"),
        (image(1, detail="sharp"), "detail 'sharp'"),
    ],
    ids=range(6),
)
def test_a_bad_image_is_refused_in_the_question_and_noted_elsewhere(builder, bad, named):
    builder, question = builder(), turn("user", image(1), bad)
    with pytest.raises(InputError, match=f"image 2 cannot be used: .*{named}"):
        chat(builder, question)
    prompt = chat(builder, question, turn("assistant", "a"), turn("user", "b"))
    assert named in prompt.text and len(prompt.images) == 1 and prompt.left_out == [bad["type"]]


def test_limits_stop_the_decoding(builder):
    PREPARED.clear()
    with pytest.raises(InputError, match="33 images, and --limit-mm-per-prompt allows 32"):
        chat(builder(), turn("user", *[image(1)] * 33))
    with pytest.raises(PromptTooLongError, match="at least 600"):
        chat(builder(), turn("user", *[image(300)] * 32))
    with pytest.raises(InputError, match="--limit-mm-per-prompt allows no image"):
        chat(builder(limit_mm_per_prompt={"image": 0}), turn("user", image(1)))
    assert PREPARED == [300, 300]


@pytest.mark.parametrize(
    "length,side,expected,read",
    [
        (6, "left", "####]</s>", [4, 3]),
        (5, "left", "]</s>", [4, 3]),
        (3, "left", "]</s>", [4]),
        (9, "right", "<s>user:[##", [2, 3, 4]),
        (8, "right", "<s>user:[", [2, 3, 4]),
        (4, "right", "<s>use", [2, 3]),
    ],
)
def test_truncation_keeps_whole_images_and_reads_few(builder, length, side, expected, read):
    PREPARED.clear()
    builder = builder().truncating(Truncation(length, side))
    prompt = chat(builder, turn("user", image(2), image(3), image(4)))
    assert (shown(builder, prompt), PREPARED, prompt.left_out) == (expected, read, [])


@pytest.mark.parametrize("options", [{"max_model_len": 330}, {"limit_mm_per_prompt": {"image": 2}}])
def test_old_exchanges_go_with_their_images(builder, options):
    PREPARED.clear()
    asked = [[turn("user", image(100 + at)), turn("assistant", "a")] for at in range(8)]
    turns = read_messages([each for exchange in asked for each in exchange][:-1])
    prompt = builder(**options).recent_chat(Conversation(turns), 10, None)
    assert [each.length for each in prompt.images] == [106, 107]
    assert len(PREPARED) == len(set(PREPARED)) <= 4


def test_each_api_takes_images_in_questions_and_results(builder):
    builder, url = builder(), data_url(data := plain("red", (2, 1)))
    ours = {"type": "input_image", "image_url": url, "detail": "auto"}
    theirs = {"type": "image", "source": {"type": "base64", "data": in_base64(data)}}
    result = {"type": "tool_result", "content": [theirs]}
    for body in [
        ChatRequest(messages=[turn("user", part(url)), turn("tool", part(url))]),
        ResponsesRequest(
            input=[turn("user", ours), {"type": "function_call_output", "output": [ours]}]
        ),
        MessagesRequest(messages=[turn("user", theirs), turn("user", result)]),
    ]:
        body.check_fields(strict := IgnoredFields(is_strict=True))
        [prompt] = body.prompts(builder, strict)
        assert shown(builder, prompt) == "<s>user:[##]</s><s>tool:[##]</s>" and body.has_images()
    raw = ChatRequest(messages=[turn("user", part(url))], disable_chat_template=True)
    with pytest.raises(InputError, match="needs the chat template"):
        raw.prompts(builder, IgnoredFields())
