"""Records what transformers computes for SmolLM3-3B in float32, which takes 14 GiB of memory.

From the project's root, in an environment with torch, transformers and ml-dtypes:

    python -m tests.reference.record_smollm3
"""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.reference.record import TEXT

TOP = 5


@torch.no_grad()
def main():
    model = AutoModelForCausalLM.from_pretrained(tiny.SMOLLM3, dtype=torch.float32)
    token_ids = torch.tensor(AutoTokenizer.from_pretrained(tiny.SMOLLM3).encode(TEXT))
    logprobs = model(token_ids[None]).logits[0, :-1].log_softmax(-1)
    np.savez_compressed(
        tiny.REFERENCE / "smollm3.npz",
        token_ids=token_ids.int().numpy(),
        logprobs=logprobs.gather(1, token_ids[1:, None])[:, 0].numpy(),
        top_logprobs=logprobs.topk(TOP).values.numpy(),
    )


if __name__ == "__main__":
    main()
