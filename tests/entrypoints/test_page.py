"""The chat page, in headless Chromium."""

import json
import os
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests import tiny
from tests.serving import serving

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

KEY = "secret"
CONTEXT = 4096  # in the tiny model's tokens, which are bytes
COMPLETIONS = "**/chat/completions"
SPEED = r"\d\.\d tokens/s"
LINK = 'target="_blank" rel="noopener noreferrer"'
THINKS = {"chat_template_kwargs": {"begin_thought": True}}
# Passes the real stream on as far as the test allows, in small parts, with comments among them.
HOLD_STREAM = """lastText => {
  const realFetch = window.fetch, released = new Promise(resolve => window.release = resolve);
  window.fetch = async (path, options) => {
    if (!path.endsWith("completions")) return realFetch(path, options);
    window.fetch = realFetch;
    const events = (await (await realFetch(path, options)).text()).split("\\n\\n");
    return new Response(new ReadableStream({async start(stream) {
      let text = "";
      for (const event of events) {
        if (text.includes(lastText)) await released;
        const bytes = new TextEncoder().encode(`: keep-alive\\n\\n${event}\\n\\n`);
        for (let at = 0; at < bytes.length; at += 97) stream.enqueue(bytes.slice(at, at + 97));
        const delta = event.includes("{") ? JSON.parse(event.slice(6)).choices[0].delta : {};
        text += (delta.reasoning_content ?? "") + (delta.content ?? "");
      }
      stream.close();
    }}));
  };
}"""


class Chat:
    """A tab on the page. `extra` is added to its requests, to steer the model."""

    def __init__(self, page):
        self.page, self.sent, self.extra = page, [], {}
        self.box, self.problem = page.locator("#question"), page.locator("#problem")
        self.answers, self.endings = page.locator(".answer"), page.locator(".ending")
        page.route(COMPLETIONS, self._steer)

    def _steer(self, route):
        self.sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(self.sent[-1] | self.extra))

    def use_key(self, key):
        self.page.fill("#key", key)
        self.page.press("#key", "Enter")

    def dictate(self, answer):
        no_thought = {tiny.THINK: -100, tiny.LINE_BREAK: -100}  # Either would begin one.
        self.extra = {"guided_choice": [answer], "logit_bias": no_thought}

    def send(self, question):
        self.box.fill(question)
        self.box.press("Enter")

    def wait(self):
        expect(self.page.locator("#send")).to_be_enabled(timeout=60_000)

    def ask(self, question, answer=None):
        if answer:
            self.dictate(answer)
        self.send(question)
        self.wait()

    def ask_and_hold(self, question, answer, after):
        self.dictate(answer)
        self.page.evaluate(HOLD_STREAM, after)
        self.send(question)

    def fake_next_reply(self, status, body):
        self.page.route(COMPLETIONS, lambda route: route.fulfill(status=status, body=body), times=1)

    def history(self):
        return [message["content"] for message in self.sent[-1]["messages"]]

    def html(self):
        """Of the last answer, without the highlights."""
        return re.sub("</?span[^>]*>", "", self.answers.last.inner_html())


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        sandbox = os.geteuid() != 0
        yield playwright.chromium.launch(executable_path=CHROMIUM, chromium_sandbox=sandbox)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    model = tiny.write_model(folder, thinker=True, max_position_embeddings=CONTEXT)
    with serving("--api-key", KEY, model=model) as (_, url, _):
        yield url


@pytest.fixture(scope="module")
def context(browser):
    return browser.new_context(viewport={"width": 800, "height": 600})


@pytest.fixture
def tab(context):
    """No test may raise an error in the page, break its policy, or reach another server."""
    page, faults, hosts = context.new_page(), [], set()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: hosts.add(httpx.URL(request.url).netloc))
    yield Chat(page)
    page.close()
    assert not faults and len(hosts) == 1


@pytest.fixture
def chat(tab, url):
    tab.page.goto(url)
    tab.use_key(KEY)
    expect(tab.page.locator("#model")).to_have_text("m")
    return tab


def test_the_page_needs_no_key_and_allows_only_its_own_code(url):
    response = httpx.get(url)
    policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert policy.count("'sha256-") == len(re.findall("<script>|<style>", response.text)) > 1
    assert re.findall('(?:src|href)="(.*?)"', response.text) == ["data:,"]


def test_images_are_not_offered_for_a_model_that_takes_none(chat):
    expect(chat.page.locator("#attach")).to_be_hidden()


def test_a_wrong_key_is_named_beside_its_field(tab, url):
    page, verdict = tab.page, tab.page.locator("#key-form #key-problem")
    page.goto(url)
    tab.ask("Hi", "Hello")
    expect(page.locator("#key")).to_be_focused()
    expect(verdict).to_be_empty()
    for key in ("wrong", "ключ"):
        tab.use_key(key)
        expect(verdict).to_have_text("That key is wrong.")
    tab.ask("Hi")
    expect(verdict).to_be_in_viewport()
    expect(tab.box).to_have_value("Hi")
    expect(tab.problem).to_be_hidden()
    tab.use_key(KEY)
    expect(page.locator("#key-form")).to_be_hidden()
    expect(page.locator("#status")).to_have_text(re.compile(r"KV cache: \d+ of [\d,]+ tokens"))
    page.click("#send")
    expect(tab.answers).to_have_text(["Hello"])


def test_thoughts_stream_apart_from_the_answer(chat):
    page, thought = chat.page, chat.page.locator(".thought div")
    page.evaluate(HOLD_STREAM, "zzz")
    z = ord("z") - ord("!")  # The tiny vocabulary starts there.
    steering = {"reasoning_max_tokens": 8, "logit_bias": {z: 100}, "guided_choice": ["Yes"]}
    chat.extra = THINKS | steering
    chat.send("Well?")
    expect(thought).to_be_visible()
    expect(thought).to_contain_text("zzz")
    expect(page.locator(".thought summary")).to_have_text("Thinking…")
    expect(chat.answers).to_be_empty()
    page.evaluate("release()")
    expect(chat.answers).to_have_text(["Yes"])
    expect(thought).to_be_hidden()
    page.click(".thought summary")
    expect(thought).to_be_visible()
    chat.wait()

    chat.extra["max_tokens"] = 4
    chat.ask("Cut short in thought")
    expect(thought.last).to_be_visible()
    chat.ask("And?", "No")
    assert chat.history() == ["Well?", "Yes", "Cut short in thought", "", "And?"]
    expect(chat.answers.last).to_have_text("No")
    expect(page.locator(".thought").last).to_be_hidden()


MARKDOWN = {
    "# One\n### Two `x` ##\nThree\n===": "<h1>One</h1><h3>Two <code>x</code></h3><h1>Three</h1>",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ **g *h* 2*3**": (
        "<p><em>a</em> <strong>b</strong> <em><strong>c</strong></em> <em>d</em> "
        "<strong>e</strong> <del>f</del> <strong>g <em>h</em> 2*3</strong></p>"
    ),
    r"`*a*` `` b`c `` \*d\* `e": "<p><code>*a*</code> <code>b`c</code> *d* `e</p>",
    "````md\n```\n  **a**\n\n```\n````": "<pre><code>```\n  **a**\n\n```</code></pre>",
    "Run:\n\n    a  b": "<p>Run:</p><pre><code>a  b</code></pre>",
    "3. a\n  - b\n    - c\n\n4. d\n   ```\n   e\n   ```\n- f": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li></ul></li>'
        "<li><p>d</p><pre><code>e</code></pre></li></ol><ul><li><p>f</p></li></ul>"
    ),
    "> a\n> > b\n\n* * *": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><hr>",
    "| a | b |\n|---|--:|\n| `c\\|d` | *e* | f |": (
        '<div class="table"><table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td><code>c|d</code></td><td class="right"><em>e</em> | f</td></tr></tbody>'
        "</table></div>"
    ),
    "[*a*](https://a.test/b_(c)) <mailto:d@a.test> (http://a.test/e_f_g).": (
        f'<p><a href="https://a.test/b_(c)" {LINK}><em>a</em></a> '
        f'<a href="mailto:d@a.test" {LINK}>mailto:d@a.test</a> '
        f'(<a href="http://a.test/e_f_g" {LINK}>http://a.test/e_f_g</a>).</p>'
    ),
    "![cat](http://a.test/cat.png)": f'<p><a href="http://a.test/cat.png" {LINK}>cat</a></p>',
}
AS_WRITTEN = [
    "snake_case_name, __init__.py, 2 * 3 * 4, 2*3*4, x**2 + y**2, src/*.py, lib/*.py, #1, a | b",
    "<img src=x onerror=alert(1)><b>bold</b><script>alert(1)</script> &lt;",
    "[a](javascript:alert(1)) [b](JaVaScRiPt:x) [c](data:text/html,x) [d](//a.test) [e](/metrics)",
    "![f](data:image/png;base64,AA) <javascript:alert(1)> [g](\x01javascript:x)",
]


def test_answers_are_markdown_and_questions_are_not(chat):
    text = "\n\n".join(MARKDOWN)
    chat.ask(text, text)
    assert chat.html() == "".join(MARKDOWN.values())
    assert chat.page.text_content(".user") == text
    assert chat.page.locator(".user *").count() == 0


def test_markup_and_unsafe_links_stay_as_written(chat):
    text = "\n\n".join(AS_WRITTEN)
    chat.ask(text, text)
    assert chat.answers.locator("p").all_text_contents() == AS_WRITTEN
    assert chat.page.locator(".answer p :not(span), .user *").count() == 0


def test_code_is_a_highlighted_block_before_its_fence_closes(chat):
    chat.ask_and_hold("Code?", "```py\nx = 1\n" + "y = 2\n" * 9 + "```\nDone", after="x = 1")
    code = chat.page.locator(".answer pre code")
    expect(code).to_contain_text("x = 1")
    assert "`" not in chat.answers.text_content() and "Done" not in chat.answers.text_content()
    assert "monospace" in code.evaluate("code => getComputedStyle(code).fontFamily")
    block = code.element_handle()
    chat.page.evaluate("release()")
    expect(chat.page.locator(".answer p")).to_have_text("Done")
    assert block.evaluate("code => code.isConnected") and code.locator(".grammar").count()


def test_highlights_stay_on_their_own_characters(chat):
    pieces = [
        ("> - **a", "target"),
        ("b** `c", "mtp"),
        ("d`\n\n```\ne", "suffix"),
        ("😀\n```\n|f|", "grammar"),
        ("g|\n|-|-|", "plugin"),
    ]
    shown = chat.page.evaluate(
        """pieces => {
          const parts = pieces.map(([text, source]) => new Marked(text, marksFor(text, source)));
          patch(log, parseMarkdown(Marked.join(parts)));
          return [...log.querySelectorAll("span")].map(s => `${s.className}:${s.textContent}`);
        }""",
        pieces,
    )
    assert "|".join(shown) == "mtp:b|mtp: |mtp:c|suffix:d|suffix:e|grammar:😀|grammar:f|draft:g"


def test_hostile_markdown_does_not_hang_the_page(chat):
    """These are longer than any model here could write."""
    units = ["[", "[a](", "*a ", "**a *b _c ", "`", "` `` ", "> ", "- ", " ", "#", "|-", "\\"]
    units += ["<http:", "http://.", "[](http://(", "|a|\n", "- a\n  ", "-", "\n"]
    texts = [unit * (60_000 // len(unit)) + "x\nx" for unit in units] + ["*a* " * 10**6]
    texts += ["*a " * 15_000 + "a* " * 15_000, "|a" * 9000 + "\n" + "|-" * 9000 + "\n|" * 9000]
    texts += ["a|b\n-|-\n" + "|" * 90_000, "# a" + " " * 90_000 + "b", "-" + " " * 90_000 + "x"]
    for text in texts:
        seconds, shown = chat.page.evaluate(
            """text => {
              const start = performance.now(), answer = document.createElement("div");
              patch(answer, parseMarkdown(new Marked(text)));
              return [(performance.now() - start) / 1000, answer.textContent.length];
            }""",
            text,
        )
        assert seconds < 3 and shown, text[:20]


def test_an_overlong_message_is_explained_in_view_and_kept(chat):
    chat.ask("Hi", "line\n\n" * 40 + "end")
    for paste in ("word " * CONTEXT, "word " * 30_000):  # The longer is refused untokenized.
        chat.ask(paste)
        expect(chat.problem).to_have_text(re.compile("message is too long.*Shorten it"))
        expect(chat.problem).to_be_in_viewport(ratio=1)
        assert chat.box.input_value() == paste
    expect(chat.page.locator(".rerun")).to_be_in_viewport()
    chat.ask("Again", "Yes")
    expect(chat.problem).to_be_hidden()
    assert chat.history()[::2] == ["Hi", "Again"]


def test_a_full_chat_says_so(chat):
    chat.ask("a" * (CONTEXT - 60), "b" * 100)
    expect(chat.endings).to_contain_text("this chat is full")
    chat.ask("Hi", "Hello")
    expect(chat.problem).to_have_text(re.compile("This chat is full.*New chat"))
    chat.page.click("#clear")
    expect(chat.problem).to_be_hidden()
    chat.page.click("#send")
    expect(chat.answers).to_have_text(["Hello"])
    assert chat.history() == ["Hi"]


def test_every_failed_send_keeps_the_text_and_says_what_to_do(chat):
    error = json.dumps({"error": {"message": "the engine died"}})
    replies = [
        (429, error, "busy. Wait"),
        (503, error, r"\(the engine died\). Try again"),
        (502, "<h1>Bad Gateway</h1>", "cannot be reached. Check"),
        (200, f"data: {error}\n\n", r"\(the engine died\). Try again"),
        (200, ": keep-alive\n\n", "connection to the server was lost. Check"),
    ]
    for status, body, words in replies:
        chat.fake_next_reply(status, body)
        chat.ask("Hi")
        expect(chat.problem).to_contain_text(re.compile(words))
        expect(chat.box).to_have_value("Hi")
    chat.extra = {"top_p": 7}
    chat.ask("Hi")
    expect(chat.problem).to_contain_text(re.compile("refused.*top_p.*Change"))
    chat.page.fill("#max-tokens", "0")
    chat.ask("Hi")
    expect(chat.problem).to_contain_text("Set max tokens to a whole number")
    expect(chat.box).to_have_value("Hi")
    expect(chat.answers).to_have_count(0)


def test_an_unfinished_answer_is_marked(chat):
    chat.ask("One", "Whole")
    chat.ask_and_hold("Two", "Begun" + " and so on" * 9, after="Begun")
    expect(chat.answers.last).to_contain_text("Begun")
    chat.page.click("#stop")
    chat.page.fill("#max-tokens", "4")
    chat.ask("Three", "Too long")
    expect(chat.endings).to_have_text(["", re.compile("^Stopped"), re.compile("token limit")])
    assert chat.history()[3].strip() == chat.answers.nth(1).text_content()


def test_stopping_before_the_answer_gives_the_question_back(chat):
    chat.ask_and_hold("Hi", "Hello", after="")
    chat.box.fill("More")
    chat.page.click("#stop")
    expect(chat.box).to_have_value("Hi\nMore")
    expect(chat.answers).to_have_count(0)
    expect(chat.problem).to_be_hidden()


def test_a_double_click_asks_once(chat):
    chat.dictate("Hello")
    chat.page.evaluate(HOLD_STREAM, "")
    chat.box.fill("Hi")
    chat.page.dblclick("#send")
    chat.page.evaluate("release()")
    expect(chat.answers).to_have_text(["Hello"])
    chat.wait()
    expect(chat.endings).to_have_text([""])
    assert len(chat.sent) == 1


def test_a_reload_keeps_the_chat_even_in_mid_answer(chat):
    page = chat.page
    page.fill("#temperature", "0.25")
    chat.ask("One", "**Bold** and more")
    first = page.locator("article").inner_html()
    chat.ask_and_hold("Two", "Begun" + " and so on" * 9, after="Begun")
    expect(chat.answers.last).to_contain_text("Begun")
    chat.box.fill("Three")
    page.reload()
    assert page.locator("article").first.inner_html() == first
    expect(chat.endings).to_have_text(["", re.compile("^Stopped")])
    chat.dictate("Yes")
    page.click("#send")
    expect(chat.answers.last).to_have_text("Yes")
    assert chat.history()[::2] == ["One", "Two", "Three"] and chat.sent[-1]["temperature"] == 0.25
    page.click("#clear")
    page.reload()
    expect(chat.answers).to_have_count(0)


def test_a_320_pixel_screen_is_usable(chat):
    page = chat.page
    page.set_viewport_size({"width": 320, "height": 568})
    page.reload()
    chat.ask("w" * 99, f"{'w' * 99}\n```\n{'w' * 99}\n```\n{'|wide' * 12}\n{'|-' * 12}")
    chat.ask("word " * CONTEXT)
    assert chat.box.bounding_box()["width"] > 280
    assert page.locator("#log").bounding_box()["height"] > 200
    for selector in ("#problem", "#question", "#send", "#stop", "#clear", "#options summary"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    for selector in ("html", "#log"):
        assert page.locator(selector).evaluate("each => each.scrollWidth <= each.clientWidth")


def test_the_legend_explains_each_colour(chat):
    legend = chat.page.locator("#legend")
    expect(legend).to_be_in_viewport()
    expect(legend).to_contain_text("Coloured text was guessed ahead")
    colour = "span => getComputedStyle(span).backgroundColor"
    colours = {legend.locator(f".{name}").evaluate(colour) for name in ("mtp", "suffix", "grammar")}
    assert len(colours - {"rgba(0, 0, 0, 0)"}) == 3


def test_a_real_model_is_timed_both_ways_until_its_server_dies(tab):
    page, speeds = tab.page, tab.page.locator(".speeds")
    with serving("--max-model-len", "1024") as (_, url, process):
        page.goto(url)
        page.fill("#max-tokens", "24")
        tab.ask("Why is the sky blue?")
        assert page.locator(".answer .mtp").count() > 1
        page.uncheck("#speculative")
        page.fill("#temperature", "1")
        tab.extra = {"min_tokens": 24}
        tab.ask("And at night?")
        fast, slow = f"{SPEED} with speculation.*% of drafts", f"{SPEED} without speculation"
        expect(speeds).to_have_text([re.compile(fast), re.compile(slow)])

        texts = tab.answers.all_text_contents()
        page.get_by_role("button", name="Rerun with speculation").click()
        tab.wait()
        both = re.compile(f"{slow}.*{SPEED} with speculation.*same text")
        expect(speeds).to_have_text([re.compile(fast), both])
        assert tab.sent[-1] == tab.sent[-2] | {"speculative": True}
        assert tab.answers.all_text_contents() == texts
        page.click("#clear")
        assert "tokens/s" not in page.inner_text("body")

        page.fill("#max-tokens", "")
        tab.extra = {"ignore_eos": True}
        tab.send("Tell a story.")
        expect(speeds).to_contain_text("tokens/s", timeout=60_000)
        process.kill()
    expect(tab.problem).to_contain_text("connection to the server was lost")
    expect(tab.endings).to_have_text("Cut off by an error.")
    story = tab.answers.text_content()
    page.click(".rerun")
    expect(tab.problem).to_contain_text("cannot be reached. Check that it is running")
    assert tab.answers.text_content() == story
    tab.ask("Hi")
    expect(tab.box).to_have_value("Hi")
    expect(page.locator("#status")).to_have_text("The server cannot be reached.")
