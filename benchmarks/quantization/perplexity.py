"""Perplexity with quantised weights against bf16, on the texts of a prompt file.

Targets: wint8 is within 1%, and wint4 no worse than weights rounded as in llama.cpp's Q4_0.
"""

import argparse
import dataclasses
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from fastdeploy_mtp.chat.prompt_file import read_prompts
from fastdeploy_mtp.config import WEIGHT_BITS, EngineConfig, SpeculativeConfig
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.text.tokenizer import Tokenizer
from fastdeploy_mtp.worker.model_runner import ModelRunner
from fastdeploy_mtp.worker.scoring import Comparison, score
from fastdeploy_mtp.worker.worker import Worker

WINDOW = 512
TARGET = 0.01


def round_as_q4_0(weight: np.ndarray) -> np.ndarray:
    """In blocks of 32, the value furthest from zero becomes level -8 of -8 to 7."""
    blocks = weight.astype(np.float32).reshape(-1, 32)
    steps = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1) / -8
    levels = np.floor(blocks / np.where(steps, steps, 1) + 0.5).clip(max=7)
    return (levels * steps.astype(np.float16)).reshape(weight.shape)


def load_as_q4_0(config: EngineConfig) -> ModelRunner:
    """The vocabulary and the activations stay bf16, which favours Q4_0."""
    read = Checkpoint.weight

    def weight(checkpoint: Checkpoint, name: str, outputs: int, inputs: int) -> np.ndarray:
        values = read(checkpoint, name, outputs, inputs)
        return round_as_q4_0(values) if ".layers." in name else values

    with mock.patch.object(Checkpoint, "weight", weight):
        return Worker(config).runner


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--texts", type=int, default=16, help="how many of the longest to use")
    parser.add_argument("--cpu-isa")
    args = parser.parse_args()

    tokenizer = Tokenizer(locate(args.model))
    encoded = [tokenizer.encode(chat[-1]["content"]) for chat in read_prompts(args.prompts)]
    texts = [ids[:WINDOW] for ids in sorted(encoded, key=len, reverse=True)[: args.texts]]
    plain = SpeculativeConfig("none")
    config = EngineConfig(args.model, cpu_isa=args.cpu_isa, speculative_config=plain)
    bf16 = Worker(config).runner
    runners = {
        name: Worker(dataclasses.replace(config, quantization=name)).runner for name in WEIGHT_BITS
    }
    runners["Q4_0"] = load_as_q4_0(config)
    results = {name: Comparison() for name in runners}
    for text in texts:
        reference = list(score(bf16, text))
        for name, runner in runners.items():
            results[name].add(text, reference, score(runner, text))
    for name, result in results.items():
        print(
            f"{name}: {result.perplexity_change:+.2%} on bf16's {result.reference_perplexity:.3f}, "
            f"divergence {result.divergence:.4f}, same likeliest token {result.top1_agreement:.1%}"
        )
    wint8, wint4, q4_0 = (result.perplexity_change for result in results.values())
    return int(wint8 > TARGET or wint4 > q4_0)


if __name__ == "__main__":
    sys.exit(main())
