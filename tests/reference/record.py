"""Records what transformers computes, so that the tests need no torch.

From the project's root, in an environment with torch, transformers and ml-dtypes:

    python -m tests.reference.record
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny

TEXT = (
    "The lighthouse keeper counted 214 steps each evening, and each evening he lost count near "
    "the top. In 1931 a storm took the lamp; he kept a fire of driftwood going for three nights."
    "\n\ndef mean(values):\n    return sum(values) / len(values)\n\n"
    "Water boils at a lower temperature on a mountain because the air presses on it less. "
    "La marée monte deux fois par jour. If 3x + 4 = 19, then x = 5, since 19 - 4 = 15. "
    "Dear Ms. Okafor, thank you for the parcel, which arrived on Tuesday in good condition."
)
CHAT = [{"role": "user", "content": "Name three rivers in Europe and say where each one ends."}]
BLOCKS = [(3, 20), (60, 70), (120, 135)]
TOP = 16


def record(source, token_ids):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    offsets = np.array(tiny.bidirectional_offsets(len(token_ids), *BLOCKS))
    hidden = np.arange(len(token_ids)) > offsets[:, None]
    masks = {"causal": None, "blocks": torch.tensor(hidden * np.float32(-1e30))[None, None]}
    arrays = {"token_ids": np.array(token_ids, np.int32), "offsets": offsets.astype(np.int32)}
    for name, mask in masks.items():
        top = model(torch.tensor([token_ids]), attention_mask=mask).logits[0].topk(TOP)
        arrays[f"{name}_columns"] = top.indices.numpy().astype(np.uint16)
        arrays[f"{name}_logits"] = top.values.numpy()
    return model, arrays


@torch.no_grad()
def main():
    here = Path(__file__).parent
    for family in tiny.CONFIGS:
        token_ids = np.random.RandomState(1).randint(0, tiny.VOCAB_SIZE, 150).tolist()
        with tempfile.TemporaryDirectory() as folder:
            _, arrays = record(tiny.write_model(Path(folder), family), token_ids)
        np.savez_compressed(here / f"{family}.npz", **arrays)

    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM2)
    model, arrays = record(tiny.SMOLLM2, tokenizer.encode(TEXT))
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    output = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
    np.savez_compressed(
        here / "smollm2.npz",
        **arrays,
        chat_text=CHAT[0]["content"],
        chat_prompt=prompt,
        chat_answer=output[0, len(prompt) :].numpy(),
    )


if __name__ == "__main__":
    main()
