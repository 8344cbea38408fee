"""Checks that client libraries, at their defaults, stream an answer and finish a tool round.

Start a server with a model that can use tools, and run this file with the Python of an environment
that has openai-agents, pydantic-ai, langchain, langchain-openai, langchain-anthropic and litellm.
"""

import argparse
import asyncio
import json
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

QUESTION = "What is the temperature in Lima? Use the tool."
ASKING = [{"role": "user", "content": QUESTION}]
DESCRIPTION = "Gives the current temperature in a city."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_temperature", "description": DESCRIPTION, "parameters": SCHEMA}
Client = Callable[[str], list[str]]  # from the model's name to the pieces of its final answer

cities_asked: list[str] = []


def get_temperature(city: str) -> str:
    """Gives the current temperature in a city."""
    cities_asked.append(city)
    return f"It is 23 degrees in {city}."


def _chat_round(create: Callable[..., Any], model: str) -> list[str]:
    request = {"model": model, "tools": [{"type": "function", "function": FUNCTION}]}
    message = create(**request, messages=ASKING).choices[0].message
    [call] = message.tool_calls
    output = get_temperature(**json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": output}
    chunks = create(**request, messages=[*ASKING, message, result], stream=True)
    return [chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices]


def openai_chat(model: str) -> list[str]:
    import openai

    return _chat_round(openai.OpenAI().chat.completions.create, model)


def openai_responses(model: str) -> list[str]:
    import openai

    create: Any = openai.OpenAI().responses.create
    request = {"model": model, "tools": [{"type": "function", **FUNCTION}]}
    items = create(**request, input=ASKING).output
    output = get_temperature(**json.loads(items[-1].arguments))
    result = {"type": "function_call_output", "call_id": items[-1].call_id, "output": output}
    events = create(**request, input=[*ASKING, *items, result], stream=True)
    return [each.delta for each in events if each.type == "response.output_text.delta"]


def anthropic_messages(model: str) -> list[str]:
    import anthropic

    @anthropic.beta_tool
    def temperature(city: str) -> str:
        """Gives the current temperature in a city."""
        return get_temperature(city)

    runner: Any = anthropic.Anthropic().beta.messages.tool_runner
    streams = runner(
        model=model, max_tokens=2000, messages=ASKING, tools=[temperature], stream=True
    )
    return [text for stream in streams for text in stream.text_stream]


def openai_agents(model: str) -> list[str]:
    from agents import Agent, Runner, function_tool

    async def run() -> list[str]:
        agent = Agent(name="Assistant", model=model, tools=[function_tool(get_temperature)])
        events = Runner.run_streamed(agent, QUESTION).stream_events()
        raw = [each.data async for each in events if each.type == "raw_response_event"]
        return [each.delta for each in raw if each.type == "response.output_text.delta"]

    return asyncio.run(run())


def pydantic_ai(provider: str) -> Client:
    async def run(model: str) -> list[str]:
        from pydantic_ai import Agent

        agent = Agent(f"{provider}:{model}", tools=[get_temperature])
        async with agent.run_stream(QUESTION) as result:
            return [text async for text in result.stream_text(delta=True)]

    return lambda model: asyncio.run(run(model))


def langchain(provider: str) -> Client:
    def run(model: str) -> list[str]:
        from langchain.agents import create_agent

        agent = create_agent(f"{provider}:{model}", [get_temperature])
        chunks = agent.stream({"messages": ASKING}, stream_mode="messages")
        return [chunk.text for chunk, _ in chunks if chunk.type != "tool"]

    return run


def litellm(provider: str) -> Client:
    def run(model: str) -> list[str]:
        from litellm import completion

        return _chat_round(completion, f"{provider}/{model}")

    return run


CLIENTS: dict[str, Client] = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic_messages,
    "openai-agents": openai_agents,
    **{f"pydantic-ai:{each}": pydantic_ai(each) for each in ("openai", "openai-chat", "anthropic")},
    **{f"langchain:{each}": langchain(each) for each in ("openai", "anthropic")},
    **{f"litellm:{each}": litellm(each) for each in ("openai", "hosted_vllm", "anthropic")},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", required=True, help="the served model's name")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=CLIENTS)
    args = parser.parse_args()
    os.environ.update(
        OPENAI_BASE_URL=f"{args.url}/v1",
        HOSTED_VLLM_API_BASE=f"{args.url}/v1",
        ANTHROPIC_BASE_URL=args.url,
        OPENAI_API_KEY="none",
        ANTHROPIC_API_KEY="none",
        # So that nothing but the server is called
        OPENAI_AGENTS_DISABLE_TRACING="1",
        LANGSMITH_TRACING="false",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    )
    failures = 0
    for name in args.clients:
        cities_asked.clear()
        try:
            pieces = list(filter(None, CLIENTS[name](args.model)))
        except Exception:
            pieces = []
            traceback.print_exc()
        passed = cities_asked == ["Lima"] and len(pieces) > 1 and "23" in "".join(pieces)
        failures += not passed
        print(f"{name}: {'passed' if passed else 'FAILED'}: {''.join(pieces)!r}", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
