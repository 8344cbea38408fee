"""`fastdeploy-mtp calibrate`: write texts, fit scales to their K and V, and measure the loss."""

import dataclasses
import gc
import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fastdeploy_mtp.calibration.fitting import Recipe, Sample, fit_scales, spread_over_positions
from fastdeploy_mtp.calibration.texts import Text, Texts, write_texts
from fastdeploy_mtp.chat.prompt_file import read_prompts
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.kv_scales_file import SCALES_FORMAT, Calibration
from fastdeploy_mtp.formats.text_files import read_json
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.loader.plan import choose_context
from fastdeploy_mtp.quantization.kv_scales import name_scales, reorder_keys
from fastdeploy_mtp.quantization.settings import refuse_kv_settings
from fastdeploy_mtp.worker.scoring import Comparison, logits_in_parts, prefill, score
from fastdeploy_mtp.worker.worker import Worker

_BLOCK_SIZE = 16
_SHORTEST_CONTEXT = 128


@dataclass(frozen=True)
class Report:
    """Against the 16-bit cache, on held-out text."""

    comparison: Comparison
    clip_rate: float
    longest_text: int

    @property
    def loss(self) -> float:
        """The rise in perplexity to expect on the model's own text. It is far less noisy than the
        rise on any one text."""
        return math.expm1(self.comparison.divergence)


def calibrate(
    config: EngineConfig, recipe: Recipe, output: Path, prompt_file: Path | None, max_loss: float
) -> Report:
    """Writes `output` only if the loss is at most `max_loss`."""
    refuse_kv_settings(config, "calibrate")
    prompts = read_prompts(prompt_file) if prompt_file else None
    if prompts and all(each == prompts[0] for each in prompts):
        raise InputError(f"{prompt_file} needs at least 2 different prompts, as some are held out")
    files = ModelFiles(config)
    context = choose_context(config, files.config)
    if context < _SHORTEST_CONTEXT:
        raise InputError(f"calibrating needs a max_model_len of at least {_SHORTEST_CONTEXT}")
    config = dataclasses.replace(config, kv_cache_quant_type="none", block_size=_BLOCK_SIZE)
    with _folder_beside(output) as folder:
        texts = write_texts(config, files, prompts, context)
        scales, reference = _fit(config, texts, recipe, context, bool(files.config.window))
        calibration = Calibration(
            files.name,
            files.fingerprint,
            files.head.checkpoint.fingerprint() if files.head else None,
            recipe.quant_type,
            context,
            record={},
            scales=scales,
            has_zero_points=recipe.zero_points,
        )
        # What is judged is the file, read as serving reads it.
        candidate = Path(folder) / "scales.json"
        SCALES_FORMAT.write(candidate, calibration)
        quantised = dataclasses.replace(
            config, kv_cache_quant_type=recipe.quant_type, kv_cache_scales=str(candidate)
        )
        report = _judge(quantised, texts.held_out, reference)
        if report.loss <= max_loss:
            record = {
                "prompts": "from a file" if prompts else "written by the model",
                "fitted_tokens": sum(map(len, texts.fitted)),
                "held_out_tokens": report.comparison.tokens,
                "loss": round(report.loss, 5),
                "top1_agreement": round(report.comparison.top1_agreement, 4),
                "clip_rate": round(report.clip_rate, 7),
            }
            SCALES_FORMAT.write(candidate, dataclasses.replace(calibration, record=record))
            os.replace(candidate, output)
    return report


def _folder_beside(output: Path) -> tempfile.TemporaryDirectory[str]:
    if output.exists():
        try:
            is_ours = not output.stat().st_size or read_json(output)["format"] == SCALES_FORMAT.name
        except (InputError, KeyError):
            is_ours = False
        if not (is_ours and output.is_file()):
            raise InputError(
                f"{output} is not a file that calibrate wrote; choose another --output"
            )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".calibrate-", dir=output.parent)
    except OSError as error:
        raise InputError(f"cannot write to {output.parent}: {error.strerror}") from None


def _blocks_for(text: Text) -> int:
    return -(-len(text) // _BLOCK_SIZE)


def _load(config: EngineConfig, num_blocks: int) -> Worker:
    gc.collect()  # The last runner's weights are held by cycles.
    return Worker(dataclasses.replace(config, num_gpu_blocks_override=num_blocks))


def _with_progress(phase: str, texts: list[Text]) -> Iterator[Text]:
    with tqdm(desc=phase, total=sum(map(len, texts)), unit="token", mininterval=1) as bar:
        for text in texts:
            yield text
            bar.update(len(text))


def _fit(
    config: EngineConfig, texts: Texts, recipe: Recipe, context: int, has_window: bool
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Returns the named scales, and the 16-bit cache's states for the held-out texts."""
    first_blocks = np.cumsum([0, *map(_blocks_for, texts.fitted)]).tolist()
    num_blocks = max(first_blocks[-1], *map(_blocks_for, texts.held_out))
    # Layers with a window must keep every token too, and their pool is sized by the seats.
    seats = num_blocks if has_window else config.max_num_seqs
    worker = _load(dataclasses.replace(config, max_num_seqs=seats), num_blocks)
    runner = worker.runner
    if runner.pools.window and runner.pools.window_blocks < runner.pools.blocks:
        raise InputError("the texts' K and V do not fit in memory. Lower --max-model-len")
    reference = [prefill(runner, text) for text in _with_progress("2/5 reference", texts.held_out)]
    for text, block in zip(
        _with_progress("3/5 sampling", texts.fitted), first_blocks, strict=False
    ):
        prefill(runner, text, block)

    lengths = [len(text) for text in texts.fitted]
    positions = np.concatenate([np.arange(length) for length in lengths])
    slots = positions + np.repeat(first_blocks[:-1], lengths) * _BLOCK_SIZE
    # Stretches of a few hundred tokens, so that the halves differ in subject.
    halves = np.arange(len(slots)) // min(256, len(slots) // 2) % 2 == 0

    caches = worker.caches
    tables = {rotary: rotary.table(context) for rotary in {each.spec.rotary for each in caches}}
    scales: dict[str, Any] = {}
    for cache in tqdm(caches, "4/5 fitting", unit="layer", mininterval=1):
        sample = Sample(runner.backend.read_kv(cache.blocks, slots), positions, halves)
        fitted = fit_scales(spread_over_positions(sample, tables[cache.spec.rotary]), recipe)
        fitted = reorder_keys(fitted, np.argsort(cache.spec.key_order))
        scales |= name_scales(cache.name, fitted, recipe.zero_points)
    return scales, reference


def _judge(config: EngineConfig, texts: list[Text], reference: list[np.ndarray]) -> Report:
    runner, comparison = _load(config, max(map(_blocks_for, texts))).runner, Comparison()
    for text, expected in zip(_with_progress("5/5 judging", texts), reference, strict=True):
        comparison.add(text, logits_in_parts(runner, expected), score(runner, text))
    return Report(comparison, runner.backend.clipping().rate, max(map(len, texts)))
