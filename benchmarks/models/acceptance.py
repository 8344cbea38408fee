"""Our acceptance on the model from tests/reference/train_qwen.py.

Target: within a point of torch's.
"""

import argparse
import json
import sys
from itertools import takewhile
from operator import eq
from pathlib import Path

from fastdeploy_mtp import LLM, SamplingParams


def reference_counts(answer: list[int], chains: list[list[int]]) -> tuple[int, int]:
    """Drafts accepted and made, had an engine stepped through the answer with torch's chains."""
    accepted = drafted = at = 0
    while at < len(answer) - 1:
        chain = chains[at][: len(answer) - at - 2]
        right = sum(takewhile(bool, map(eq, chain, answer[at + 1 :])))
        accepted, drafted, at = accepted + right, drafted + len(chain), at + right + 1
    return accepted, drafted


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    reference = json.loads((folder / "reference.json").read_text())
    answers, chains = reference["answers"], reference["chains"]
    drafts = {"method": "mtp", "num_speculative_tokens": len(chains[0][0]), "adaptive": False}
    params = SamplingParams(temperature=0, max_tokens=len(answers[0]), ignore_eos=True)
    with LLM(folder, speculative_config=drafts) as llm:
        results = [llm.generate(each, params, use_tqdm=False)[0] for each in reference["prompts"]]
    alike = sum(each.outputs.token_ids == a for each, a in zip(results, answers, strict=True))
    accepted, drafted = map(sum, zip(*map(reference_counts, answers, chains), strict=True))
    metrics = [each.metrics for each in results]
    own = sum(m.num_accepted_tokens for m in metrics) / sum(m.num_draft_tokens for m in metrics)
    print(f"{alike} of {len(answers)} answers equal torch's")
    print(f"acceptance {own:.1%}, against {accepted / drafted:.1%} of {drafted:,} drafts")
    return int(abs(own - accepted / drafted) > 0.01)


if __name__ == "__main__":
    sys.exit(main())
