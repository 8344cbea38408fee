"""The chat page, in headless Chromium."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serving import serving

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_a_chat_with_a_key_shows_drafts_rates_and_only_text():
    with serving("--api-key", "secret") as (_, url, _), sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, chromium_sandbox=os.geteuid() != 0
        )
        page, requests, errors = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request))
        page.on("pageerror", lambda error: errors.append(error))

        def ask(question):
            page.fill("#question", question)
            page.press("#question", "Enter")
            expect(page.locator("#send")).to_have_text("Send", timeout=60_000)

        page.goto(url)
        ask("Hi")
        expect(page.locator(".error")).to_contain_text("API key")
        page.fill("#key", "secret")
        page.fill("#max-tokens", "40")
        page.click("#clear")
        ask("Why is the sky blue?")
        assert page.locator("#log .mtp").count() > 3
        for name, shown in {"speed": r"\d\.\d", "acceptance": r"\d%", "kv": r"\d of \d"}.items():
            expect(page.locator(f"#{name}")).to_have_text(re.compile(shown))

        def make_the_model_write_markup(route):
            body = route.request.post_data_json
            assert [each["role"] for each in body["messages"]] == ["user", "assistant", "user"]
            route.continue_(post_data=json.dumps(body | {"guided_choice": [MARKUP]}))

        page.route("**/completions", make_the_model_write_markup)
        ask(MARKUP)
        expect(page.locator(".assistant").last).to_have_text(MARKUP)
        assert page.locator("#log img, #log b").count() == 0
        assert not errors and all(request.url.startswith(url) for request in requests)
