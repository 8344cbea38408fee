"""How often the head's first draft is right, in greedy decoding. Target: 60%.

It is measured on a file's prompts as they are. Then the short ones are asked again after 2,000
tokens of other text, where the rate should stay within a tenth of what it was.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.long_texts import long_texts
from fastdeploy_mtp import LLM, RequestOutput, SamplingParams
from fastdeploy_mtp.chat.prompt_file import read_prompts
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.text.tokenizer import Tokenizer

TARGET = 0.6


def acceptance(results: Sequence[RequestOutput]) -> float:
    accepted = sum(result.metrics.num_accepted_tokens for result in results)
    return accepted / sum(result.metrics.num_draft_tokens for result in results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--head", help="(default: the bundled one)")
    parser.add_argument("--quantization")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--every", type=int, default=1, help="use every nth prompt")
    args = parser.parse_args()

    chats = read_prompts(args.prompts)[:: args.every]
    tokenizer = Tokenizer(locate(args.model))
    [text] = long_texts(tokenizer, args.prompts, count=1, length=1900)
    earlier = [
        {"role": "user", "content": tokenizer.decode(text)},
        {"role": "assistant", "content": "I have read it. What would you like to do next?"},
    ]
    one_draft = {
        "method": "mtp",
        "model": args.head,
        "num_speculative_tokens": 1,
        "adaptive": False,
    }
    params = SamplingParams(temperature=0, max_tokens=128)
    with LLM(args.model, quantization=args.quantization, speculative_config=one_draft) as llm:
        results = llm.chat(chats, params, use_tqdm=False)
        short = [result for result in results if len(result.prompt_token_ids) < 200]
        later = [earlier + chats[result.prompt_index] for result in short]
        llm.chat(later[0], SamplingParams(max_tokens=1), use_tqdm=False)  # fills the prefix cache
        near, far = acceptance(short), acceptance(llm.chat(later, params, use_tqdm=False))
    print(f"{len(results)} prompts: {acceptance(results):.1%} of first drafts are right")
    print(f"{len(short)} short prompts: {near:.1%}, and after 2,000 tokens {far:.1%}")
    return int(acceptance(results) < TARGET or far < 0.9 * near)


if __name__ == "__main__":
    sys.exit(main())
