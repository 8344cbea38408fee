"""Mixed requests from 64 clients, a fifth of which hang up, over all three APIs.

The worker or the engine is killed ten times, each 1.5 s or more after the last recovery. No request
may fail.

Every token must be the one that the request got alone, without speculation. In the end no KV block
may be in use, and the server's memory must not have grown over the second half.
"""

import argparse
import itertools
import json
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import openai
import psutil

from benchmarks.local_server import local_server

CLIENTS = 64
TOPICS = ["rivers", "chess", "bread", "Python", "the moon", "trains"]


def make_request(rng: random.Random) -> dict[str, Any]:
    text = f"Tell me about {rng.choice(TOPICS)}. " * rng.choice([1, 1, 5])
    body: dict[str, Any] = {
        "max_tokens": rng.randint(1, 32),
        "temperature": rng.choice([0, 0.8]),
        "seed": rng.randrange(1000),
        "return_token_ids": True,
    }
    if (route := rng.choice(["", "", "responses", "messages"])) == "responses":
        return body | {"route": route, "input": text}
    if route:
        return body | {"route": route, "messages": [{"role": "user", "content": text}]}
    is_chat = rng.random() < 0.5
    body |= {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text}
    return body | rng.choice(
        [
            {},
            {"stop": [" the", "\n"]},
            {"frequency_penalty": 0.5},
            {"guided_regex": r"Answer: [a-z ]{5,40}\."},
            {"response_format": {"type": "json_object"}},
            {"logprobs": True} if is_chat else {"echo": True, "logprobs": 1},
        ]
    )


def ask_for_text(client: openai.OpenAI, body: dict[str, Any], chunks: int | None) -> list[str]:
    """These APIs give no token ids, so the characters stand for them."""
    url, fields = f"{client.base_url}{body['route']}", {**body, "route": None, "stream": True}
    text = ""
    with httpx.stream("POST", url, json=fields | {"return_token_ids": None}, timeout=600) as reply:
        lines = (
            line for line in reply.raise_for_status().iter_lines() if line.startswith("data: ")
        )
        for event in itertools.islice((json.loads(line[6:]) for line in lines), chunks):
            if event["type"] in ("error", "response.failed"):
                raise RuntimeError(event)
            delta = event.get("delta", "")
            text += delta if isinstance(delta, str) else delta.get("text", "")
    return list(text)


def ask(client: openai.OpenAI, body: dict[str, Any], stream: bool, chunks: int | None) -> list[Any]:
    """The output's token ids, as far as they were read."""
    if "route" in body:
        return ask_for_text(client, body, chunks)
    is_chat = "messages" in body
    create: Any = client.chat.completions.create if is_chat else client.completions.create
    required: dict[str, Any] = {"messages": []} if is_chat else {"prompt": ""}
    reply = create(model="default", **required, stream=stream, extra_body=body)
    parts = list(itertools.islice(reply, chunks)) if stream else [reply]
    if stream:
        reply.close()
    choices = [part.to_dict()["choices"][0] for part in parts]
    holders = [choice.get("delta") or choice.get("message") or choice for choice in choices]
    return [token for holder in holders for token in holder.get("completion_token_ids", ())]


def metric(url: str, name: str) -> float:
    [value] = re.findall(rf"^fastdeploy:{name} (.+)", httpx.get(f"{url}/metrics").text, re.M)
    return float(value)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--max-growth", type=float, default=8, help="MiB (default: 8)")
    args = parser.parse_args()

    rng = random.Random(0)
    bodies = [make_request(rng) for _ in range(48)]
    # A small pool is soon all touched, so that it cannot hide a leak or be taken for one.
    flags = ["--quantization", "wint8", "--num-gpu-blocks-override", "48"]
    with local_server(args.model, *flags) as (url, server):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=600)
        expected = [ask(client, body | {"speculative": False}, False, None) for body in bodies]

        def is_right(number: int) -> bool:
            own = random.Random(number)
            index, chunks = (
                own.randrange(len(bodies)),
                own.randint(1, 3) if number % 5 == 0 else None,
            )
            tokens = ask(client, bodies[index], bool(chunks) or own.random() < 0.5, chunks)
            return tokens == expected[index][: len(tokens) if chunks else None]

        def processes() -> list[psutil.Process]:
            return [server, *server.children(recursive=True)]

        def kill(number: int) -> None:
            time.sleep(1.5)
            role = "fastdeploy_mtp." + ("worker", "engine")[number % 2]
            [victim] = [each for each in processes() if role in each.cmdline()]
            victim.kill()
            while (
                metric(url, "engine_restarts_total") <= number
                or httpx.get(f"{url}/health").is_error
            ):
                time.sleep(0.1)

        def run(first: float, last: float, kills: int = 0) -> int:
            numbers = range(int(first * args.requests), int(last * args.requests))
            with ThreadPoolExecutor(CLIENTS) as clients:
                answers = clients.map(is_right, numbers)
                for number in range(kills):
                    kill(number)
                return sum(not right for right in answers)

        def mebibytes() -> float:
            return sum(each.memory_info().rss for each in processes()) / 2**20

        started = time.monotonic()
        wrong = run(0, 0.5, args.kills)
        halfway = mebibytes()
        wrong += run(0.5, 1)
        seconds, growth = time.monotonic() - started, mebibytes() - halfway
        time.sleep(1)
        restarts, used = metric(url, "engine_restarts_total"), metric(url, "gpu_cache_usage_perc")
        accepted = metric(url, "spec_decode_num_accepted_tokens_total")
    print(
        f"{args.requests} requests in {seconds:.0f} s: {wrong} wrong, {restarts:.0f} restarts, "
        f"{accepted:.0f} drafts accepted, {used:.0%} of the blocks still used. Memory was "
        f"{halfway:.0f} MiB halfway, then {growth:+.1f}"
    )
    return int(
        bool(wrong or used or restarts != args.kills or not accepted or growth > args.max_growth)
    )


if __name__ == "__main__":
    sys.exit(main())
