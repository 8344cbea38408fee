"""Perplexity with wint8 weights against bf16, on the texts of a prompt file. Target: within 1%."""

import argparse
import dataclasses
import sys
from pathlib import Path

from fastdeploy_mtp.config import EngineConfig, SpeculativeConfig
from fastdeploy_mtp.models.files import locate
from fastdeploy_mtp.text.prompt_file import read_prompts
from fastdeploy_mtp.text.tokenizer import Tokenizer
from fastdeploy_mtp.worker.loading import load_runner
from fastdeploy_mtp.worker.scoring import Comparison, score

WINDOW = 512
TARGET = 0.01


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
    bf16, _ = load_runner(config)
    wint8, _ = load_runner(dataclasses.replace(config, quantization="wint8"))
    result = Comparison()
    for text in texts:
        result.add(text, score(bf16, text), score(wint8, text))
    print(
        f"{result.tokens} tokens: bf16 {result.reference_perplexity:.3f}, wint8 "
        f"{result.perplexity_change:+.2%}, same likeliest token {result.top1_agreement:.1%}"
    )
    return int(result.perplexity_change > TARGET)


if __name__ == "__main__":
    sys.exit(main())
