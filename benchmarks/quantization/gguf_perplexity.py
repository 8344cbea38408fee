"""Our perplexity on a GGUF file against llama-perplexity's. Target: within 0.5%."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp.chat.prompt_file import read_prompts
from fastdeploy_mtp.text.tokenizer import Tokenizer

CONTEXT, TARGET = 512, 0.005


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--llama-perplexity", type=Path, required=True, help="the program")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=2)
    args = parser.parse_args()
    texts = sorted((chat[-1]["content"] for chat in read_prompts(args.prompts)), key=len)
    text = "\n\n".join(texts[::-1][: args.chunks])

    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        command = [args.llama_perplexity, "-m", args.gguf, "-f", file.name, "--no-escape"]
        command += f"-c {CONTEXT} -b {CONTEXT} --chunks {args.chunks} --no-warmup".split()
        said = subprocess.check_output(command, stderr=subprocess.STDOUT, errors="replace")
    theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", said)[0])

    # As it does: chunks of one long text, of which only the second halves count.
    token_ids = Tokenizer(args.gguf).encode(text)
    chunks = np.reshape(token_ids[: args.chunks * CONTEXT], (-1, CONTEXT)).tolist()
    with LLM(args.gguf, speculative_config={"method": "none"}, max_model_len=2 * CONTEXT) as llm:
        results = llm.generate(chunks, SamplingParams(max_tokens=0, prompt_logprobs=0), False)
    scored = [each for r in results for each in (r.prompt_logprobs or ())[CONTEXT // 2 + 1 :]]
    own = float(np.exp(-np.mean([each.logprob for each in scored if each])))
    print(f"{own:.4f} against {theirs:.4f} on {len(scored)} tokens: {own / theirs - 1:+.2%}")
    return int(abs(own / theirs - 1) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
