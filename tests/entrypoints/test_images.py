"""Images reach a real model through the SDKs, the chat page and the terminal."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
from PIL import Image
from playwright.sync_api import expect

from fastdeploy_mtp import LLM, InputError, SamplingParams
from fastdeploy_mtp.media.sources import read_own
from tests.entrypoints.test_page import CHROMIUM, browser, context, tab  # noqa: F401
from tests.media.files import RED, data_url, image_host, in_base64, part, plain, saved
from tests.serving import read_metrics, serving
from tests.support import command

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = ["--mm-processor-kwargs", '{"size": {"longest_edge": 512}}']
QUESTION = {"type": "text", "text": "What colour is this? Answer in one word."}
GREEDY = {"model": "m", "temperature": 0}
TRANSFER = """([kind, name, type, data]) => {
  const transfer = new DataTransfer(), bytes = Uint8Array.from(atob(data), c => c.charCodeAt(0));
  transfer.items.add(new File([bytes], name, {type}));
  const options = {clipboardData: transfer, dataTransfer: transfer, bubbles: true};
  const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options);
  document.getElementById("question").dispatchEvent(event);
}"""


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture(scope="module")
def host():
    with image_host() as host:
        yield host


@pytest.fixture(scope="module")
def server():
    flags = ["--allowed-media-domains", "127.0.0.1", "--limit-mm-per-prompt.image", "3"]
    with serving(*ONE_TILE, *flags, "--strict-requests", model=SMOLVLM) as server:
        yield server


def test_all_apis_see_the_same_image_and_it_is_encoded_once(server, host):
    client, url, _ = server
    messages = asking(part(data_url(RED), detail="auto"), QUESTION)
    reply = client.chat.completions.create(messages=messages, max_tokens=4, **GREEDY)
    answer, tokens = reply.choices[0].message.content, reply.usage.prompt_tokens
    assert "red" in answer.lower()
    assert httpx.post(f"{url}/tokenize", json={"messages": messages}).json()["count"] == tokens

    linked = {"type": "input_image", "image_url": f"{host.url}/red", "detail": "high"}
    items = asking(linked, QUESTION | {"type": "input_text"})
    response = client.responses.create(input=items, max_output_tokens=4, **GREEDY)
    assert response.output_text == answer and response.usage.input_tokens_details.cached_tokens

    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as claude:
        source = {"type": "base64", "media_type": "image/png", "data": in_base64(RED)}
        messages = asking({"type": "image", "source": source}, QUESTION)
        message = claude.messages.create(
            model="m", messages=messages, max_tokens=4, extra_body=GREEDY
        )
        assert message.content[0].text == answer
        source = {"type": "url", "url": f"{host.url}/red"}
        messages = asking({"type": "image", "source": source}, QUESTION)
        assert claude.messages.count_tokens(model="m", messages=messages).input_tokens == tokens
    assert read_metrics(url)["encoded_images_total"] == 1


def test_a_large_photo_fits_a_body_and_a_bad_one_gets_a_400(server):
    client, url, _ = server
    photo = part(data_url(saved(Image.new("RGB", (2000, 1500)), "BMP")))
    assert httpx.post(f"{url}/tokenize", json={"messages": asking(photo)}).status_code == 200
    assert httpx.post(f"{url}/v1/completions", json={"prompt": str(photo)}).status_code == 413
    with pytest.raises(openai.BadRequestError, match="image 1 cannot be used: it is not a JPEG"):
        client.chat.completions.create(messages=asking(part(data_url(b"text"))), **GREEDY)


def test_slow_downloads_do_not_hold_up_text(server):
    client = server[0]
    with ThreadPoolExecutor(48) as pool, image_host() as slow:  # more than the server has threads
        messages = asking(part(f"{slow.url}/trickle"))
        create = client.chat.completions.create
        stuck = [pool.submit(create, messages=messages, **GREEDY) for _ in range(48)]
        while len(slow.asked) < 8 and not any(each.done() for each in stuck):
            time.sleep(0.02)
        assert create(messages=asking(QUESTION), max_tokens=1, **GREEDY).choices
        assert not any(each.done() for each in stuck) and len(slow.asked) == 8
        slow.released.set()
        assert all("download failed" in str(each.exception()) for each in stuck)


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_page_takes_chosen_pasted_and_dropped_images(server, tab):  # noqa: F811
    page, attached = tab.page, tab.page.locator("#attached img")
    page.goto(server[1])
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    chooser.value.set_files({"name": "red.png", "mimeType": "image/png", "buffer": RED})
    expect(attached).to_have_count(1)
    page.evaluate(TRANSFER, ["drop", "notes.png", "image/png", in_base64(b"text")])
    expect(tab.problem).to_contain_text("notes.png is not an image")
    page.evaluate(TRANSFER, ["paste", "blue.png", "image/png", in_base64(plain("blue"))])
    expect(attached).to_have_count(2)
    wide = saved(Image.new("RGB", (4096, 8)), "BMP")
    page.evaluate(TRANSFER, ["drop", "wide.bmp", "image/bmp", in_base64(wide)])
    expect(attached).to_have_count(3)
    redrawn = Image.open(io.BytesIO(read_own(attached.last.get_attribute("src"))))
    assert (redrawn.format, redrawn.size) == ("JPEG", (2048, 4))
    page.evaluate(TRANSFER, ["paste", "more.png", "image/png", in_base64(RED)])
    expect(tab.problem).to_contain_text("may hold 3 images")
    for name in ("blue.png", "wide.bmp"):
        page.get_by_label(f"Remove {name}").click()

    tab.fake_next_reply(429, "")
    tab.ask(QUESTION["text"])
    expect(attached).to_have_count(1)
    tab.extra = {"max_tokens": 4}
    tab.ask(QUESTION["text"])
    assert "red" in tab.answers.last.inner_text().lower() and not attached.count()
    page.reload()
    expect(page.locator("article img")).to_have_attribute("alt", "red.png")
    tab.ask("Why?")
    assert tab.history()[::2] == [[part(data_url(RED)), QUESTION], "Why?"]

    page.evaluate("turns[0].images[0].url += 'A'.repeat(6e6)")  # more than a tab may store
    page.reload()
    expect(page.locator("article").first).to_contain_text("red.png was too large to keep")


@pytest.mark.slow
def test_chat_takes_the_users_own_file(tmp_path):
    (path := tmp_path / "a.png").write_bytes(plain("blue"))
    flags = ["--model", SMOLVLM, *ONE_TILE, "--temperature", "0", "--max-tokens", "4"]
    assert "blue" in command("chat", *flags, "--image", path, QUESTION["text"]).stdout.lower()


def test_chat_names_a_bad_image_before_it_looks_for_the_model(tmp_path):
    done = command("chat", "--model", tmp_path / "absent", "--image", tmp_path / "b.png", "Hi")
    assert done.returncode == 2 and "b.png cannot be used: its file cannot be read" in done.stderr


@pytest.mark.slow
def test_a_batch_with_too_many_images_to_hold_runs_in_parts(monkeypatch):
    chats = [asking(part(data_url(plain(each))), QUESTION) for each in ("red", "blue", "green")]
    params = [SamplingParams(temperature=0, max_tokens=count) for count in (3, 2, 1)]
    with LLM(SMOLVLM, mm_processor_kwargs=ONE_TILE[1]) as llm:
        whole = llm.chat(chats, params, use_tqdm=False)
        monkeypatch.setattr("fastdeploy_mtp.entrypoints.offline.MAX_BYTES_HELD", 1 << 20)
        in_parts = llm.chat(chats, params, use_tqdm=False)
        assert [e.outputs for e in in_parts] == [e.outputs for e in whole]
        assert [each.prompt_index for each in in_parts] == [0, 1, 2]
        pieces = llm.stream([*chats, asking(part("data:,"))], params[2])
        assert next(pieces).prompt_index < 2  # The bad one has not been read yet.
        with pytest.raises(InputError, match="image 1 cannot be used"):
            list(pieces)
