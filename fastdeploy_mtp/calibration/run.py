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

from fastdeploy_mtp.backend import KVCache
from fastdeploy_mtp.calibration.fitting import Recipe, Sample, fit_scales, spread_over_positions
from fastdeploy_mtp.calibration.texts import Text, Texts, write_texts
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.config import AttentionConfig, layer_prefix
from fastdeploy_mtp.models.files import read_json
from fastdeploy_mtp.models.scale_files import SCALES_FORMAT, Calibration
from fastdeploy_mtp.quantization.kv_scales import name_scales, reorder_keys
from fastdeploy_mtp.quantization.settings import refuse_kv_settings
from fastdeploy_mtp.speculative.mtp import MtpProposer
from fastdeploy_mtp.text.prompt_file import read_prompts
from fastdeploy_mtp.worker.blueprint import choose_context
from fastdeploy_mtp.worker.loading import load_runner
from fastdeploy_mtp.worker.model_files import ModelFiles
from fastdeploy_mtp.worker.runner import StepRunner
from fastdeploy_mtp.worker.scoring import Comparison, logits_in_parts, prefill, score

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
        scales, reference = _fit(config, files, texts, recipe, context)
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


def _load(config: EngineConfig, num_blocks: int) -> StepRunner:
    gc.collect()  # The last runner's weights are held by cycles.
    return load_runner(dataclasses.replace(config, num_gpu_blocks_override=num_blocks))[0]


def _with_progress(phase: str, texts: list[Text]) -> Iterator[Text]:
    with tqdm(desc=phase, total=sum(map(len, texts)), unit="token", mininterval=1) as bar:
        for text in texts:
            yield text
            bar.update(len(text))


def _fit(
    config: EngineConfig, files: ModelFiles, texts: Texts, recipe: Recipe, context: int
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Returns the named scales, and the 16-bit cache's states for the held-out texts."""
    first_blocks = np.cumsum([0, *map(_blocks_for, texts.fitted)]).tolist()
    runner = _load(config, max(first_blocks[-1], *map(_blocks_for, texts.held_out)))
    reference = [prefill(runner, text) for text in _with_progress("reference", texts.held_out)]
    for text, block in zip(_with_progress("sampling", texts.fitted), first_blocks, strict=False):
        prefill(runner, text, block)

    lengths = [len(text) for text in texts.fitted]
    positions = np.concatenate([np.arange(length) for length in lengths])
    slots = positions + np.repeat(first_blocks[:-1], lengths) * _BLOCK_SIZE
    # Stretches of a few hundred tokens, so that the halves differ in subject.
    halves = np.arange(len(slots)) // min(256, len(slots) // 2) % 2 == 0

    layers: list[tuple[str, KVCache, AttentionConfig]] = [
        (layer_prefix(index), cache, files.config.attention)
        for index, cache in enumerate(runner.target.layers.caches)
    ]
    if files.head and runner.drafter:
        [mtp] = [each for each in runner.drafter.proposers if isinstance(each, MtpProposer)]
        layers.append((files.head.layout.layer, mtp.cache, files.head.attention))
    tables = {each: each.rope_table(context) for each in {attention for *_, attention in layers}}
    scales: dict[str, Any] = {}
    for checkpoint_prefix, cache, attention in tqdm(layers, "fitting", unit="layer", mininterval=1):
        sample = Sample(runner.backend.read_kv(cache, slots), positions, halves)
        fitted = fit_scales(spread_over_positions(sample, tables[attention]), recipe)
        fitted = reorder_keys(fitted, np.argsort(attention.key_order))
        scales |= name_scales(checkpoint_prefix, fitted, recipe.zero_points)
    return scales, reference


def _judge(config: EngineConfig, texts: list[Text], reference: list[np.ndarray]) -> Report:
    runner, comparison = _load(config, max(map(_blocks_for, texts))), Comparison()
    for text, expected in zip(_with_progress("judging", texts), reference, strict=True):
        comparison.add(text, logits_in_parts(runner, expected), score(runner, text))
    return Report(comparison, runner.backend.clipping().rate, max(map(len, texts)))
