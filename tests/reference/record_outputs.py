"""Shows that a change has left every output bit as it was.

    python -m tests.reference.record_outputs before.json    # on the old commit: writes the file
    python -m tests.reference.record_outputs before.json    # on the new one: compares with it

Bits differ between instruction sets, so no such file is committed. With drafts of a fixed length,
the number of drafts and the source of each token are compared too.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

from fastdeploy_mtp import LLM, GuidedDecodingParams, SamplingParams
from tests import tiny

PROMPTS = ["one two three four five six " * 3 + "one two", "def fibonacci(n):", "Why is it? " * 9]
PARAMS = [
    {"temperature": 0, "prompt_logprobs": 1},
    {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.3},
    {"temperature": 3.0, "logit_bias": dict.fromkeys(range(70, 74), 40.0)},
    {"temperature": 0, "guided_decoding": GuidedDecodingParams(regex="The sum is [0-9]{3}, I say")},
]
CHAINS = {"speculative_config": {"adaptive": False}}


def settings(folder):
    plain = {"speculative_config": {"method": "none"}}
    suffix = {"speculative_config": {"method": "suffix", "adaptive": False}}
    for options in (
        plain,
        {},
        CHAINS,
        suffix | {"quantization": "wint4"},
        CHAINS | {"quantization": "wint8", "kv_cache_quant_type": "int8"},
        CHAINS | {"kv_cache_quant_type": "float8_e4m3fn", "cpu_isa": "plain"},
        CHAINS | {"pipeline_parallel_size": 2},
        CHAINS | {"tensor_parallel_size": 2},
    ):
        yield tiny.SMOLLM2, options
    for name in tiny.CONFIGS:
        yield tiny.write_model(folder / name, name), CHAINS
    for name in ("ernie4_5", "ernie4_5_moe", "glm4_moe", "qwen3", "qwen3_moe"):
        yield tiny.copy_saved_model(folder, name), CHAINS | {"quantization": "wint8"}
    for name in ("deepseek_v3", "mimo"):
        model = tiny.copy_saved_model(folder, name)
        for options in (
            {},
            {"backend": "portable"},
            {"pipeline_parallel_size": 2, "tensor_parallel_size": 2},
        ):
            yield model, CHAINS | options


def record(model, options):
    outputs, drafts = [], []
    with LLM(model, **options) as llm:
        for prompt in PROMPTS:
            for params in PARAMS:
                params = SamplingParams(max_tokens=24, logprobs=2, seed=1, **params)
                [result] = llm.generate(prompt, params, use_tqdm=False)
                outputs.append((result.outputs, result.prompt_logprobs))
                # A grammar gets drafts only if its masks are quick, which depends on the clock.
                if options.get("speculative_config") and not params.guided_decoding:
                    drafts.append((result.sources, result.metrics.num_draft_tokens))
    parts = {"outputs": outputs, "drafts": drafts}
    return {name: hashlib.sha256(repr(each).encode()).hexdigest() for name, each in parts.items()}


def main():
    path = Path(sys.argv[1])
    expected, found = json.loads(path.read_text()) if path.exists() else None, {}
    with tempfile.TemporaryDirectory() as folder:
        for model, options in settings(Path(folder)):
            name = f"{Path(model).name} {json.dumps(options)}"
            found[name] = record(model, options)
            changed = [k for k in found[name] if expected and found[name][k] != expected[name][k]]
            print(f"{' and '.join(changed)} DIFFER" if changed else "ok", name, flush=True)
    if expected is None:
        path.write_text(json.dumps(found, indent=1))
    return int(expected not in (None, found))


if __name__ == "__main__":
    sys.exit(main())
