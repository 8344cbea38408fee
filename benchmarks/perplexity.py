"""Perplexity with wint8 weights against bf16, on the texts of a prompt file. Target: within 1%."""

import argparse
import math
import sys
from pathlib import Path

import numpy as np

from fastdeploy_mtp.config import EngineConfig, SpeculativeConfig
from fastdeploy_mtp.models.files import locate
from fastdeploy_mtp.text.prompt_file import read_prompts
from fastdeploy_mtp.text.tokenizer import Tokenizer
from fastdeploy_mtp.worker.loading import load_runner
from fastdeploy_mtp.worker.scoring import all_logits

WINDOW = 512
TARGET = 1.01


def score(config: EngineConfig, texts: list[list[int]]) -> tuple[float, np.ndarray]:
    """The perplexity, and the likeliest token at each position."""
    runner, _ = load_runner(config)
    losses, likeliest = [], []
    for token_ids in texts:
        logits = all_logits(runner, token_ids)[:-1]
        logits -= logits.max(axis=1, keepdims=True)
        chosen = logits[np.arange(len(logits)), token_ids[1:]]
        losses.append(np.log(np.exp(logits).sum(axis=1)) - chosen)
        likeliest.append(logits.argmax(axis=1))
    return math.exp(np.concatenate(losses).mean()), np.concatenate(likeliest)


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
    (bf16, bf16_top), (wint8, wint8_top) = (
        score(
            EngineConfig(
                args.model, cpu_isa=args.cpu_isa, quantization=q, speculative_config=plain
            ),
            texts,
        )
        for q in (None, "wint8")
    )
    print(
        f"{len(bf16_top)} tokens: bf16 {bf16:.3f}, wint8 {wint8:.3f} ({wint8 / bf16 - 1:+.2%}), "
        f"same likeliest token {np.mean(bf16_top == wint8_top):.1%}"
    )
    return int(wint8 / bf16 > TARGET)


if __name__ == "__main__":
    sys.exit(main())
