"""SmolLM3-3B's real weights, which are a download of 6 GB."""

import json

import numpy as np
import pytest

from tests import tiny
from tests.oracles import recorded
from tests.serving import serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
QUESTION = [{"role": "user", "content": "What is 7 + 5? Be brief."}]


@pytest.fixture(scope="module")
def client():
    with serving("--max-model-len", "2048", model=tiny.SMOLLM3) as (client, _, _):
        yield client


def chat(client, messages, thinking, **options):
    body = {"chat_template_kwargs": {"enable_thinking": thinking}}
    reply = client.chat.completions.create(
        model="m", messages=messages, temperature=0, max_tokens=400, extra_body=body, **options
    )
    return reply.choices[0].message


def test_logprobs_are_those_of_transformers(client):
    expected = recorded("smollm3")
    [choice] = client.completions.create(
        model="m", prompt=expected["token_ids"].tolist(), max_tokens=0, echo=True, logprobs=5
    ).choices
    assert np.abs(choice.logprobs.token_logprobs[1:] - expected["logprobs"]).mean() < 0.03
    best = [max(each.values()) for each in choice.logprobs.top_logprobs[1:]]
    assert np.abs(best - expected["top_logprobs"][:, 0]).mean() < 0.03


def test_it_answers_without_thinking(client):
    message = chat(client, QUESTION, thinking=False)
    assert "12" in message.content and not getattr(message, "reasoning_content", None)


def test_its_thoughts_come_apart_from_its_answer(client):
    message = chat(client, QUESTION, thinking=True)
    assert len(message.reasoning_content) > 40 and "12" in message.content
    assert "think>" not in message.reasoning_content + message.content


def test_it_calls_a_tool(client):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    question = [{"role": "user", "content": "What is the weather in Lima?"}]
    [call] = chat(client, question, thinking=False, tools=tools).tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_weather",
        {"city": "Lima"},
    )
