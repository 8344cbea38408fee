"""One stream with a draft model, against llama.cpp with the same two GGUF files. Target: 1.4x.

Both decode greedily, and take turns on the first prompt of each category that has short ones.
llama.cpp runs with each of several settings, and the fastest over all prompts counts.
"""

import argparse
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.speculative.draft_model import Tally, create_engine, decode
from fastdeploy_mtp.chat.prompt_file import read_entries
from fastdeploy_mtp.chat.template import ChatTemplate
from fastdeploy_mtp.ipc.messages import Sampling
from fastdeploy_mtp.text.tokenizer import Tokenizer

_TARGET, _LONGEST_PROMPT, _TOKENS = 1.4, 160, 64
_SETTINGS = [
    f"--spec-draft-n-max {most} --spec-draft-p-min {least} -fa {flash}"
    for most, least, flash in ((3, 0, "on"), (3, 0, "off"), (3, 0.5, "on"), (7, 0.5, "on"))
]


def time_llama_cpp(args: argparse.Namespace, prompt: str, settings: str) -> Tally:
    command = [args.program, "-m", args.gguf, "-md", args.draft_gguf, "-p", prompt]
    threads = " ".join(f"{flag} {args.threads}" for flag in ("-t", "-tb", "-td", "-tbd"))
    command += f"--spec-type draft-simple --temp 0 -c 512 -n {_TOKENS} {threads} {settings}".split()
    done = subprocess.run(command, capture_output=True, errors="replace", check=True)
    [(tokens, seconds)] = re.findall(
        r"decoded +(\d+) tokens in +([\d.]+)", done.stderr + done.stdout
    )
    return Tally(int(tokens), seconds=float(seconds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--draft-gguf", type=Path, required=True)
    parser.add_argument("--program", type=Path, required=True, help="llama-speculative-simple")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    template, prompts = ChatTemplate(args.gguf, Tokenizer(args.gguf)), {}
    for entry in reversed(read_entries(args.prompts)):
        if len((chat := template.encode_messages(entry.messages)).token_ids) <= _LONGEST_PROMPT:
            prompts[entry.category] = chat
    engine = create_engine(str(args.gguf), str(args.draft_gguf), num_threads=args.threads)
    greedy = Sampling(_TOKENS, stop_token_ids=frozenset(filter(None, [template.eos_token_id])))
    tallies: defaultdict[str, Tally] = defaultdict(Tally)
    for chat in prompts.values():
        tallies["ours"] += decode(engine, chat.token_ids, greedy)
        for settings in _SETTINGS:
            tallies[settings] += time_llama_cpp(args, chat.text, settings)
    speeds = {name: each.tokens / each.seconds for name, each in tallies.items()}
    for name, speed in speeds.items():
        print(f"{name}: {speed:.1f} tokens/s")
    ratio = speeds.pop("ours") / max(speeds.values())
    print(f"{ratio:.2f}x llama.cpp's fastest, on {len(prompts)} prompts")
    return int(ratio < _TARGET)


if __name__ == "__main__":
    sys.exit(main())
