"""Answers a batch file through the server's own routes, in this process and with no socket."""

import asyncio
import dataclasses
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import httpx
from tqdm import tqdm

from fastdeploy_mtp.client.connection import Recovery
from fastdeploy_mtp.client.engine import EngineClient
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.entrypoints.batch import files
from fastdeploy_mtp.entrypoints.batch.files import Json, Line
from fastdeploy_mtp.entrypoints.server.app import ANY_MODEL
from fastdeploy_mtp.entrypoints.server.middleware import create_server_app
from fastdeploy_mtp.entrypoints.server.options import ServerOptions
from fastdeploy_mtp.errors import EngineError, InputError

_RETRY_SECONDS = 0.2
# A result is reused only if these are as they were.
_OPTIONS_OF_A_RESULT = (
    *("model", "base_model", "revision", "tokenizer", "load_format", "quantization"),
    *("kv_cache_quant_type", "kv_cache_scales", "chat_template", "default_chat_template_kwargs"),
    *("tool_call_parser", "reasoning_parser", "generation_config", "override_generation_config"),
    "mm_processor_kwargs",
)

logger = logging.getLogger("fastdeploy_mtp")


def run_batch(config: EngineConfig, options: ServerOptions, source: Path, output: Path) -> None:
    values = {name: getattr(config, name) for name in _OPTIONS_OF_A_RESULT}
    given = {name: value for name, value in values.items() if value not in (None, "auto")}
    lines = files.read_lines(source, json.dumps(given, sort_keys=True))
    _check_model_names(lines, options.served_model_name)
    output = output.resolve()
    if output.exists() and not output.is_file():
        raise InputError(f"{output} is not a file")
    earlier = files.earlier_results(output)
    done = {each.result_id: earlier[each.result_id] for each in lines if each.result_id in earlier}
    if done:
        logger.info("%s already holds %d of the %d results.", output, len(done), len(lines))
    failed: list[Json] = []
    with files.appending(output):  # It must be writable before the model takes its time to load.
        left = [line for line in lines if line.result_id not in done]
    engine = (
        _start(config, options) if any(not isinstance(each.request, str) for each in left) else None
    )
    if unused := len(earlier) - len(done):
        message = "%d earlier results are not for these lines and options. They are now in %s."
        logger.warning(message, unused, files.set_aside(output))
    files.rewrite(output, done.values())
    with (
        files.appending(output) as file,
        tqdm(total=len(lines), initial=len(done), unit="line") as bar,
    ):

        def keep(line: Line, result: Json) -> None:
            file.write(done.setdefault(line.result_id, files.encode(result)))
            bar.update()
            if result["error"]:
                failed.append(result)
                bar.write(result["error"]["message"], bar.fp)

        for line in left:
            if isinstance(line.request, str):
                keep(line, line.result(400, None, line.request))
        if engine:
            try:
                asyncio.run(
                    _answer_all(
                        engine, options, [each for each in left if each.result_id not in done], keep
                    )
                )
            except KeyboardInterrupt:
                bar.write("Run the same command again to go on.", bar.fp)
                raise
            finally:
                engine.close()
    files.rewrite(output, (done[line.result_id] for line in lines))
    logger.info("%d answered and %d failed, in %s", len(lines) - len(failed), len(failed), output)
    if len(failed) == len(lines):
        raise InputError(f"every line of {source} failed")


def _check_model_names(lines: Sequence[Line], served: Sequence[str]) -> None:
    """A file that was written for another service would fail on every line."""
    names = [each.request.body.get("model") for each in lines if not isinstance(each.request, str)]
    if names and not any(name in (*served, *ANY_MODEL) for name in names):
        raise InputError(
            f"the lines ask for the model {names[0]!r:.200}. To have {served[0]} answer them, pass "
            "that name as --served-model-name"
        )


def _start(config: EngineConfig, options: ServerOptions) -> EngineClient:
    config = dataclasses.replace(config, reasoning_parser=config.reasoning_parser or "auto")
    return EngineClient(config, Recovery(options.max_restarts, options.step_timeout))


async def _answer_all(
    engine: EngineClient,
    options: ServerOptions,
    lines: Sequence[Line],
    keep: Callable[[Line, Json], None],
) -> None:
    at_once = 2 * engine.connection.ready.options.max_num_seqs
    options = dataclasses.replace(options, enable_log_requests=False, max_concurrency=at_once)
    transport = httpx.ASGITransport(create_server_app(engine, options), raise_app_exceptions=False)

    async def work(client: httpx.AsyncClient, queue: Iterator[Line]) -> None:
        for line in queue:
            keep(line, await _answer(client, line))

    async with httpx.AsyncClient(
        transport=transport, base_url=f"http://batch:{options.port}"
    ) as client:
        queue = iter(lines)
        await asyncio.gather(*(work(client, queue) for _ in range(at_once)))


async def _answer(client: httpx.AsyncClient, line: Line) -> Json:
    request = line.request
    assert not isinstance(request, str)
    content, headers = json.dumps(request.body), {"content-type": "application/json"}
    while (
        reply := await client.post(request.url, content=content, headers=headers)
    ).status_code == 429:
        await asyncio.sleep(_RETRY_SECONDS)
    if reply.headers.get("content-type") != "application/json":
        return line.result(reply.status_code, None, reply.text)
    body = reply.json()
    problem = None if reply.is_success else body["error"]["message"]
    if reply.status_code == 503:
        raise EngineError(f"{problem}. Run the command again to go on")
    return line.result(reply.status_code, body, problem)
