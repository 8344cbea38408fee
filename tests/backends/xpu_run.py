"""A program that takes the xpu adapter through everything that an engine asks of it."""

import random
import sys
from pathlib import Path

from tests.support import InProcess, set_costs
from tests.traffic import random_request


def main(llama, head, scales, *other_models):
    quantised = {"quantization": "wint4", "kv_cache_scales": scales}
    runs = [
        (llama, head, {}),
        (llama, head, quantised),
        *((each, next(Path(each).glob("assistant"), None), {}) for each in other_models),
    ]
    for model, head, options in runs:
        rng = random.Random(0)
        requests = [random_request(rng, i, [rng.choices(range(256), k=60)]) for i in range(8)]
        speculative = {"model": head, "adaptive": False}
        engine = InProcess(
            model,
            backend="xpu-on-cpu",
            speculative_config=speculative,
            max_num_batched_tokens=40,
            **options,
        )
        set_costs(engine, free_tokens=64)
        engine.finish(*requests)
        assert sum(map(engine.accepted, range(8))) > 10
        assert engine.branched or "gpt_oss" in model


if __name__ == "__main__":
    main(*sys.argv[1:])
