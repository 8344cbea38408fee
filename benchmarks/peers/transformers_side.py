"""Runs in an environment with torch and transformers: `FOLDER THREADS`.

For each line of a prompt length and a number of steps, it prints the seconds of each phase.
"""

import sys
import time

import torch
from transformers import AutoModelForCausalLM


@torch.inference_mode()
def main() -> None:
    torch.set_num_threads(int(sys.argv[2]))
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
    for line in sys.stdin:
        length, steps = map(int, line.split())
        token_ids, cache, times = torch.randint(100, 20_000, (1, length)), None, []
        for _ in range(1 + steps):
            started = time.perf_counter()
            result = model(token_ids, past_key_values=cache, logits_to_keep=1)
            token_ids, cache = result.logits.argmax(-1), result.past_key_values
            times.append(time.perf_counter() - started)
        print(times[0], sum(times[1:]), flush=True)


if __name__ == "__main__":
    main()
