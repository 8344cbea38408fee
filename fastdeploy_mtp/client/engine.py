"""What every front end uses: a model's text handling, joined to its engine process."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import queue
import time
import weakref
from collections.abc import AsyncGenerator, Generator, Sequence

import msgspec

from fastdeploy_mtp.client.choice import Choice
from fastdeploy_mtp.client.connection import Connection, Recovery
from fastdeploy_mtp.client.kv_stats import KvCacheStats
from fastdeploy_mtp.client.outputs import RequestOutput
from fastdeploy_mtp.client.prompts import Prompt, PromptBuilder
from fastdeploy_mtp.client.sampling import SamplingBuilder
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import EngineError, naming_prompt
from fastdeploy_mtp.ipc.messages import Delta, Request
from fastdeploy_mtp.loader.image_encoders import find_vision
from fastdeploy_mtp.loader.model_files import with_local_folders
from fastdeploy_mtp.loader.model_source import ModelSource, find_model
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.vision.spec import VisionSpec
from fastdeploy_mtp.sampling_params import SamplingParams
from fastdeploy_mtp.text.generation_config import read_generation_config

logger = logging.getLogger("fastdeploy_mtp")
# A stream pauses while this many tokens and logprobs wait for its reader, which is a few MiB.
_MOST_UNREAD = 20_000
_Event = tuple[Delta | EngineError, float]


class Generation:
    """Checked requests. They start when iteration does, and are aborted if it ends early."""

    def __init__(self, engine: "EngineClient", choices: Sequence[Choice]) -> None:
        self._engine = engine  # The engine lives as long as someone may read from it.
        self._connection = engine.connection
        self._open = {choice.request.request_id: choice for choice in choices}
        self.num_choices = len(choices)

    def stream(self) -> Generator[RequestOutput, None, None]:
        events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        try:
            self._connection.submit(
                self._requests(), lambda event: events.put((event, time.monotonic()))
            )
            while self._open:
                if piece := self._advance(*events.get()):
                    yield piece
        finally:
            self._connection.abort(self._open)

    async def stream_async(self) -> AsyncGenerator[RequestOutput, None]:
        events: asyncio.Queue[_Event] = asyncio.Queue()
        loop, unread, is_paused = asyncio.get_running_loop(), 0, False

        def put(event: Delta | EngineError, received: float) -> None:
            nonlocal unread, is_paused
            events.put_nowait((event, received))
            if (unread := unread + _size_of(event)) > _MOST_UNREAD:
                self._connection.pause(self._open, is_paused := True)

        def listen(event: Delta | EngineError) -> None:
            with contextlib.suppress(RuntimeError):  # The loop may have closed.
                loop.call_soon_threadsafe(put, event, time.monotonic())

        try:
            self._connection.submit(self._requests(), listen)
            while self._open:
                event, received = await events.get()
                if (unread := unread - _size_of(event)) < _MOST_UNREAD // 2 and is_paused:
                    self._connection.pause(self._open, is_paused := False)
                if piece := self._advance(event, received):
                    yield piece
                if not events.empty():
                    await asyncio.sleep(0)  # A backlog must not keep the loop from other streams.
        finally:
            self._connection.abort(self._open)

    def _requests(self) -> list[Request]:
        return [choice.request for choice in self._open.values()]

    def _advance(self, event: Delta | EngineError, received: float) -> RequestOutput | None:
        if isinstance(event, EngineError):
            raise event
        if event.request_id not in self._open:
            return None  # It met a stop string while this step was under way.
        piece = self._open[event.request_id].advance(event, received)
        if piece.finished:
            del self._open[event.request_id]
            self._connection.abort([event.request_id])
        return piece


def _size_of(event: Delta | EngineError) -> int:
    if isinstance(event, EngineError):
        return 0
    return len(event.token_ids) + sum(len(each.top) for each in event.logprobs or ())


def _absolute(path: str | None) -> str | None:
    """The worker runs in a folder of its own."""
    return path and os.path.abspath(os.path.expanduser(path))


class EngineClient:
    def __init__(
        self, config: EngineConfig, recovery: Recovery | None = None, expects_arrivals: bool = False
    ) -> None:
        # A model that would be refused is refused before its weights are downloaded.
        source = find_model(config, weights=False)
        model = source.read_config()
        # The tokenizer takes seconds, so it loads beside the engine unless a download comes first.
        vision = find_vision(source, config)
        read = functools.partial(self._read_text_files, source, model, config)
        read_text_files = functools.cache(lambda: read(vision))
        if not source.has_weights:
            read_text_files()
        local = with_local_folders(config)
        speculative = local.speculative_config
        speculative = dataclasses.replace(speculative, probe=_absolute(speculative.probe))
        self.connection = Connection(
            dataclasses.replace(
                local,
                speculative_config=speculative,
                kv_cache_scales=_absolute(config.kv_cache_scales),
            ),
            recovery or Recovery(),
            while_starting=read_text_files,
            expects_arrivals=expects_arrivals,
        )
        if vision and not self.connection.ready.takes_images:
            read(None)  # The weights lack the encoder.
        self.prompts.max_model_len = self.connection.ready.max_model_len  # The pool may lower it.
        self.prompts.max_step_tokens = self.connection.ready.options.max_num_batched_tokens
        self.uses_predictions = "suffix" in speculative.proposers
        self._block_size, self._group_ids = config.block_size, itertools.count()
        self.close = weakref.finalize(self, self.connection.close)
        for warning in self.connection.ready.warnings:
            logger.warning(warning)
        logger.info("%s: %s", config.model, self.connection.ready.summary)

    def _read_text_files(
        self,
        source: ModelSource,
        model: ModelConfig,
        config: EngineConfig,
        vision: VisionSpec | None,
    ) -> None:
        self.prompts = PromptBuilder(
            source.tokenizer_folder, model, config, source.template_folder, vision
        )
        if (size := self.prompts.tokenizer.size) > model.vocab_size:
            message = "The tokenizer has %d tokens, but the model only %d. Is it this model's?"
            logger.warning(message, size, model.vocab_size)
        generation = read_generation_config(
            source.generation_folder, model.vocab_size, self.prompts.tokenizer, config
        )
        self.sampling_defaults = generation.defaults
        self._sampling = SamplingBuilder(self.prompts, generation, config.seed)

    def kv_cache_stats(self) -> KvCacheStats:
        """As of the last step."""
        ready, clipping = self.connection.ready, self.connection.stats.clipping
        num_tokens = ready.num_blocks * self._block_size
        return KvCacheStats(
            ready.kv_cache_quant_type,
            num_tokens,
            ready.kv_bytes,
            clipping.written,
            clipping.clipped,
        )

    def prepare(
        self,
        prompts: Sequence[Prompt],
        params: Sequence[SamplingParams],
        first_index: int = 0,
        num_in_call: int = 1,
    ) -> Generation:
        """Checks every request before any is sent. In a larger call, errors name their prompt."""
        choices, group_id = [], next(self._group_ids)
        samplings = self._sampling.build(prompts, params, self.connection.ready.max_model_len)
        for number, (prompt, options) in enumerate(zip(prompts, params, strict=True), first_index):
            with naming_prompt(number, num_in_call):
                sampling = next(samplings)
            for index in range(options.n):
                request = Request(
                    next(self.connection.request_ids),
                    prompt.token_ids,
                    msgspec.structs.replace(sampling, choice=index),
                    prompt.attention_mask_offset,
                    prompt.cache_salt,
                    prompt.images,
                    group_id,
                )
                choices.append(Choice(request, prompt, number, options, self.prompts.tokenizer))
        return Generation(self, choices)
