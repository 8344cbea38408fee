"""`fastdeploy-mtp train-mtp`: generate chats, distil a head from them, and report on it."""

import contextlib
import dataclasses
import fcntl
import gc
import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import paddle

from fastdeploy_mtp.chat.prompt_file import read_prompts
from fastdeploy_mtp.config import EngineConfig, SpeculativeConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.trained_head import HeadConfig, TrainedHead, write_head
from fastdeploy_mtp.host import available_memory
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.loader.mtp_heads import open_trained_head
from fastdeploy_mtp.loader.plan import split_layers
from fastdeploy_mtp.models.vocabulary import read_embeddings
from fastdeploy_mtp.quantization.settings import refuse_kv_settings
from fastdeploy_mtp.self_chat.generator import SelfChat
from fastdeploy_mtp.training.corpus import Corpus, count_tokens
from fastdeploy_mtp.training.head import choose_aux_layers
from fastdeploy_mtp.training.probe import ProbeReport, are_fitted, in_one_piece, train_probes
from fastdeploy_mtp.training.progress import (
    Progress,
    Stopwatch,
    deferred_interrupt,
    resume,
    show,
    time_bar,
)
from fastdeploy_mtp.training.speed import SpeedUps, measure_speed_ups
from fastdeploy_mtp.training.trainer import RECIPE, Acceptance, Trainer

GENERATION_SHARE, PROBE_SHARE = 0.45, 0.1
_MEASURING_SHARE, _MOST_MEASURING_SECONDS = 0.1, 120
_SAVE_SECONDS = 120
_MAX_CONCURRENCY = 32
_CORPUS_MEMORY_SHARE = 0.5


class Outcome(NamedTuple):
    acceptance: Acceptance
    before: Acceptance | None  # of the head that training began with
    held_out_prompts: list[list[int]]


class Schedule(NamedTuple):
    """The seconds of each phase. Measuring comes on top of the budget."""

    generating: float
    training: float
    probes: float
    measuring: float

    @classmethod
    def of(cls, config: EngineConfig, max_minutes: float) -> "Schedule":
        seconds = _check(config, max_minutes)
        probes = PROBE_SHARE * seconds * (config.pipeline_parallel_size > 1)
        generating = GENERATION_SHARE * (seconds - probes)
        measuring = min(_MEASURING_SHARE * seconds, _MOST_MEASURING_SECONDS)
        return cls(generating, seconds - probes - generating, probes, measuring)


def train_head(
    config: EngineConfig,
    output: Path,
    prompt_file: Path | None,
    init: str | None,
    max_minutes: float,
) -> Outcome:
    """Spends what is left of the budget, writes the head, and returns its acceptance."""
    schedule = Schedule.of(config, max_minutes)
    run = TrainingRun(config, output, prompt_file, init)
    with _exclusive(output / "state"):
        run.generate(schedule.generating)
        return run.distil(schedule.training)


def measure_head(
    config: EngineConfig, output: Path, prompt_file: Path | None, outcome: Outcome, seconds: float
) -> SpeedUps:
    chats, head = read_prompts(prompt_file) if prompt_file else None, str(output.absolute())
    return measure_speed_ups(in_one_piece(config), chats, outcome.held_out_prompts, head, seconds)


def add_probes(
    config: EngineConfig, output: Path, prompt_file: Path | None, max_minutes: float
) -> list[ProbeReport]:
    """Spends what train_head() left for them, unless they were fitted for this very head."""
    head = str(output.absolute())
    if config.pipeline_parallel_size == 1 or are_fitted(_with_head(config, head), output):
        return []
    gc.collect()  # The trainer's model and corpus make way.
    return train_only_probes(config, output, prompt_file, head, PROBE_SHARE * max_minutes)


def train_only_probes(
    config: EngineConfig,
    output: Path,
    prompt_file: Path | None,
    head: str | None,
    max_minutes: float,
) -> list[ProbeReport]:
    """For the named head, or else for the drafts that the model has by itself."""
    seconds = _check(config, max_minutes)
    if config.pipeline_parallel_size == 1:
        raise InputError("a probe is for a --pipeline-parallel-size above 1")
    prompts = read_prompts(prompt_file) if prompt_file else None
    _make_folder(output)
    config = _with_head(config, None if head == "bundled" else head)
    return train_probes(config, prompts, seconds, output)


def _with_head(config: EngineConfig, head: str | None) -> EngineConfig:
    return dataclasses.replace(config, speculative_config=SpeculativeConfig(model=head))


def _check(config: EngineConfig, max_minutes: float) -> float:
    if not 0 < max_minutes < math.inf:
        raise InputError(f"--max-minutes must be above 0, not {max_minutes}")
    refuse_kv_settings(config, "train-mtp")
    return 60 * max_minutes


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


class TrainingRun:
    def __init__(
        self, config: EngineConfig, output: Path, prompt_file: Path | None, init: str | None
    ) -> None:
        self._config = in_one_piece(config)
        self._output = output
        self._state = output / "state"
        self._prompts = read_prompts(prompt_file) if prompt_file else None
        if self._prompts and len(self._prompts) < 2:
            raise InputError(f"{prompt_file} needs at least 2 prompts, as some are held out")
        is_ours = (self._state / "progress.json").exists()
        for name in ("config.json", "model.safetensors"):
            if (output / name).exists() and not is_ours:
                raise InputError(f"training would replace {output / name}; choose another --output")
        self._files = ModelFiles(config)
        self._model = self._files.config
        split_layers(config, self._files)  # A split that the probe would refuse is refused now.
        self._initial = _find_initial_head(init, self._files) if init is not None else None
        _make_folder(self._state)
        digest = self._prompts and hashlib.sha256(json.dumps(self._prompts).encode()).hexdigest()
        fresh = Progress(
            self._files.fingerprint,
            digest or None,
            self._initial.checkpoint.fingerprint() if self._initial else None,
        )
        inherited = self._initial.config.tapped_layers if self._initial else ()
        fresh.tapped_layers = inherited or choose_aux_layers(self._model)
        self._progress = resume(self._state, fresh)
        self._corpus = Corpus(self._state)

    def generate(self, seconds: float) -> None:
        progress, corpus = self._progress, self._corpus
        token_bytes = 2 * self._model.hidden_size * (1 + len(progress.tapped_layers))
        room = available_memory() / token_bytes + count_tokens(corpus.chats)

        def is_enough() -> bool:
            has_both = len({chat.held_out for chat in corpus.chats}) == 2
            is_full = count_tokens(corpus.chats) > _CORPUS_MEMORY_SHARE * room
            return has_both and (is_full or progress.generation_seconds >= seconds)

        def save() -> None:
            progress.chats_begun = chat.chats_begun
            progress.save(self._state)
            corpus.save()

        if is_enough():
            return
        if not corpus.select(held_out=True):
            progress.chats_begun = 0  # The first chat is a held-out one.
        chat = SelfChat(
            self._config,
            self._files,
            self._prompts,
            progress.chats_begun,
            aux_layers=progress.tapped_layers,
        )
        # On a short budget, a large batch would end with every chat just begun.
        concurrency = min(_MAX_CONCURRENCY, 2 + int(seconds - progress.generation_seconds) // 4)
        stopwatch, saved_at = Stopwatch(), progress.generation_seconds
        with time_bar("generating", seconds) as bar, deferred_interrupt() as interrupted:
            while not (is_enough() or interrupted.is_set()):
                corpus.chats += chat.step(max(2, concurrency))
                progress.generation_seconds += stopwatch.lap()
                show(bar, progress.generation_seconds, f"{count_tokens(corpus.chats):,} tokens")
                if progress.generation_seconds > saved_at + _SAVE_SECONDS:
                    saved_at = progress.generation_seconds
                    save()
            corpus.chats += chat.unfinished_chats()
            save()

    def distil(self, seconds: float) -> Outcome:
        # A back end may have turned this off, but no device has been checked for gradient ops.
        paddle.set_flags({"FLAGS_enable_api_kernel_fallback": True})
        progress, training = self._progress, self._corpus.select(held_out=False)
        embeddings = read_embeddings(self._files.checkpoint, self._model)
        image_token_id = self._files.encoder.spec.image_token_id if self._files.encoder else -1
        trainer = Trainer(
            self._model,
            *embeddings,
            training,
            progress.tapped_layers,
            self._initial,
            image_token_id,
        )
        held_out = self._corpus.select(held_out=True)
        before = trainer.evaluate(held_out) if self._initial else None
        if not trainer.restore(self._state):
            progress.training_seconds = progress.steps = progress.trained_tokens = 0

        def save() -> None:
            trainer.save(self._state)
            progress.save(self._state)

        stopwatch, saved_at = Stopwatch(), progress.training_seconds
        with time_bar("training", seconds) as bar, deferred_interrupt() as interrupted:
            while progress.training_seconds < seconds and not interrupted.is_set():
                tokens, agreement = trainer.step(
                    progress.steps, progress.training_seconds / seconds
                )
                progress.steps += 1
                progress.trained_tokens += tokens
                progress.training_seconds += stopwatch.lap()
                note = f"step {progress.steps}, first draft right {agreement:.0%}"
                show(bar, progress.training_seconds, note)
                if progress.training_seconds > saved_at + _SAVE_SECONDS:
                    saved_at = progress.training_seconds
                    save()
            save()

        acceptance = trainer.evaluate(held_out)
        record = {
            "recipe": RECIPE,
            "began_as": self._initial.config.training if self._initial else None,
            "prompts": "from a file" if self._prompts else "written by the model",
            "generated_with": self._config.quantization or "bf16",
            "generated_tokens": count_tokens(self._corpus.chats),
            "trained_tokens": progress.trained_tokens,
            "steps": progress.steps,
            "minutes": round((progress.generation_seconds + progress.training_seconds) / 60, 1),
            "held_out_acceptance_by_depth": [round(rate, 3) for rate in acceptance.by_depth],
        }
        config = HeadConfig(
            base_model=self._files.name,
            base_fingerprint=progress.base_fingerprint,
            vocab_size=self._model.vocab_size,
            draft_vocab_size=len(trainer.draft_token_ids),
            layer=trainer.head.shape,
            rope_theta=trainer.head.rope_theta,
            training=record,
            tapped_layers=progress.tapped_layers,
        )
        write_head(self._output, config, trainer.head.export(), trainer.draft_token_ids)
        prompts = [chat.token_ids[: chat.answer_start].tolist() for chat in held_out]
        return Outcome(acceptance, before, prompts)


def _find_initial_head(name: str, model: ModelFiles) -> TrainedHead:
    head = model.head if name == "bundled" else open_trained_head(locate(name), model.config)
    if not (head and head.trained):
        raise InputError(f"no MTP head is bundled for {model.name}, so --init must name one")
    return head.trained


@contextlib.contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another train-mtp is using {folder.parent}") from None
        yield
