"""Runs lm-eval and guidellm, unmodified, against our server.

On a made-up multiple-choice task, lm-eval must choose as it does with transformers. --bin is the
bin folder of an environment with `lm-eval[api]`, transformers, accelerate, torch and guidellm.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.local_server import local_server

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Mongolia": "Ulaanbaatar",
    "Australia": "Canberra",
    "Malawi": "Lilongwe",
    "Slovenia": "Ljubljana",
    "Bhutan": "Thimphu",
    "Canada": "Ottawa",
}


def write_task(folder: Path) -> None:
    rng, questions = random.Random(0), []
    for country, capital in CAPITALS.items():
        others = rng.sample([city for city in CAPITALS.values() if city != capital], 3)
        questions.append((f"The capital of {country} is", [capital, *others]))
        a, b = rng.randint(3, 30), rng.randint(3, 30)
        questions.append((f"{a} plus {b} equals", [str(a + b + off) for off in (0, -1, 2, 10)]))
    lines = (json.dumps({"text": text, "choices": choices}) for text, choices in questions)
    (folder / "questions.jsonl").write_text("\n".join(lines))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "local.yaml").write_text(json.dumps(task))


def lm_eval(program: Path, folder: Path, kind: str, arguments: str) -> np.ndarray:
    """The log-likelihood of each choice of each question."""
    flags = ["--model", kind, "--model_args", arguments, "--tasks", "local", "--device", "cpu"]
    flags += ["--include_path", ".", "--output_path", kind, "--log_samples", "--batch_size", "8"]
    subprocess.run([program, *flags], cwd=folder, check=True, stdout=sys.stderr)
    [samples] = (folder / kind).rglob("samples_*.jsonl")
    answers = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
    return np.array([[float(choice[0]) for choice in each] for each in answers])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--bin", type=Path, required=True)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, local_server(args.model) as (url, _):
        write_task(folder := Path(name))
        program = args.bin.absolute() / "lm_eval"
        theirs = lm_eval(program, folder, "hf", f"pretrained={args.model},dtype=float32")
        served = f"model={args.model},base_url={url}/v1/completions"
        ours = lm_eval(program, folder, "local-completions", served)
        scores = [np.mean(each.argmax(1) == 0) for each in (ours, theirs)]
        same = np.array_equal(ours.argmax(1), theirs.argmax(1))
        print(
            f"lm-eval: accuracy {scores[0]:.2f}, with transformers {scores[1]:.2f}; the same "
            f"choices: {same}; log-likelihoods within {np.abs(ours - theirs).max():.4f}"
        )
        flags = [
            *("run", "--backend", f"kind=openai_http,target={url}"),
            *("--profile", "kind=concurrent,streams=2"),
            *("--constraint", "kind=max_requests,count=8"),
            *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"),
        ]
        subprocess.run(
            [program.with_name("guidellm"), *flags], cwd=folder, check=True, stdout=sys.stderr
        )
        [run] = json.loads((folder / "benchmarks.json").read_text())["benchmarks"]
        counts = {kind: len(run["requests"][kind]) for kind in ("successful", "errored")}
        print(f"guidellm: {counts}")
    return int(not same or counts != {"successful": 8, "errored": 0})


if __name__ == "__main__":
    sys.exit(main())
