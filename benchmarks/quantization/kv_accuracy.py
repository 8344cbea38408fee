"""What an 8-bit KV cache changes, against the 16-bit one. The targets are for int8.

perplexity: within 0.5%, with the same likeliest token at 97% of positions.
drafts: MTP tokens per step within 2%.
recall: facts planted in a 4,000-token prompt are recalled as often.
"""

import argparse
import dataclasses
import random
import sys
from pathlib import Path

from benchmarks.long_texts import long_texts
from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp.chat.prompt_file import read_prompts
from fastdeploy_mtp.config import INT8, KV_QUANT_TYPES, EngineConfig, SpeculativeConfig
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.text.tokenizer import Tokenizer
from fastdeploy_mtp.worker.scoring import Comparison, logits_in_parts, prefill, score
from fastdeploy_mtp.worker.worker import Worker

CACHES = ["none", *KV_QUANT_TYPES]
PLACES = ["bakery", "library", "harbour", "museum", "stadium"]
PLACES += ["hospital", "vineyard", "observatory", "castle", "garage"]


def perplexity(args: argparse.Namespace) -> bool:
    texts = long_texts(Tokenizer(locate(args.model)), args.prompts, count=4, length=2000)
    config = EngineConfig(
        args.model, quantization=args.quantization, speculative_config=SpeculativeConfig("none")
    )
    runner = Worker(config).runner
    reference = [prefill(runner, text) for text in texts]
    comparisons = {cache: Comparison() for cache in KV_QUANT_TYPES}
    for cache, each in comparisons.items():
        runner = Worker(dataclasses.replace(config, kv_cache_quant_type=cache)).runner
        for text, expected in zip(texts, reference, strict=True):
            each.add(text, logits_in_parts(runner, expected), score(runner, text))
        print(
            f"{cache}: perplexity {each.perplexity_change:+.2%} from "
            f"{each.reference_perplexity:.3f} over {each.tokens} tokens, KL {each.divergence:.5f}, "
            f"same likeliest token {each.top1_agreement:.1%}, "
            f"clipped {runner.backend.clipping().rate:.4%}"
        )
    int8 = comparisons[INT8]
    return abs(int8.perplexity_change) <= 0.005 and int8.top1_agreement >= 0.97


def drafts(args: argparse.Namespace) -> bool:
    chats, per_step = read_prompts(args.prompts)[::2], {}
    # A fixed length, so that the batch and the machine's speed have no say.
    fixed = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}
    for cache in CACHES:
        with _engine(args, cache, speculative_config=fixed) as llm:
            results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=128), use_tqdm=False)
        tokens = sum(result.metrics.num_output_tokens - 1 for result in results)
        per_step[cache] = tokens / sum(result.metrics.num_steps - 1 for result in results)
        change = per_step[cache] / per_step["none"] - 1
        print(f"{cache}: {per_step[cache]:.3f} tokens per step ({change:+.1%}), {tokens} tokens")
    return per_step[INT8] >= 0.98 * per_step["none"]


def recall(args: argparse.Namespace) -> bool:
    tokenizer, rng = Tokenizer(locate(args.model)), random.Random(0)
    questions, answers = [], []
    for filler in long_texts(tokenizer, args.prompts, count=3, length=3850):
        stretch, prompt = len(filler) // len(PLACES), []
        places, codes = rng.sample(PLACES, len(PLACES)), rng.sample(range(1000, 10000), len(PLACES))
        for index, (place, code) in enumerate(zip(places, codes, strict=True)):
            prompt += tokenizer.encode(f"\n\nThe secret code of the {place} is {code}.\n\n")
            prompt += filler[index * stretch : (index + 1) * stretch]
        questions += [
            prompt + tokenizer.encode(f"\n\nThe secret code of the {p} is") for p in places
        ]
        answers += codes
    recalled, params = {}, SamplingParams(temperature=0, max_tokens=6)
    for cache in CACHES:
        with _engine(args, cache, max_num_seqs=1) as llm:
            results = llm.generate(questions, params, use_tqdm=False)
        pairs = zip(answers, results, strict=True)
        recalled[cache] = sum(str(code) in result.outputs.text for code, result in pairs)
        print(f"{cache}: {recalled[cache]} of {len(answers)} facts, in {len(questions[0])} tokens")
    return recalled[INT8] >= recalled["none"] > 0


def _engine(args: argparse.Namespace, cache: str, **options: object) -> LLM:
    return LLM(args.model, quantization=args.quantization, kv_cache_quant_type=cache, **options)


def main() -> int:
    measures = {measure.__name__: measure for measure in (perplexity, drafts, recall)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization")
    parser.add_argument("--prompts", type=Path, required=True)
    args = parser.parse_args()
    return int(not measures[args.measure](args))


if __name__ == "__main__":
    sys.exit(main())
