"""Records transformers' prompt ids and greedy answers for SmolVLM-256M, in float32.

From the project's root, in an environment with torch, transformers, Pillow and matplotlib:

    python -m tests.reference.record_smolvlm
"""

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests import tiny
from tests.smolvlm_chats import SMOLVLM, chat_of, questions


@torch.no_grad()
def main():
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    arrays = {}
    for name, (images, question, settings) in questions().items():
        processor = AutoProcessor.from_pretrained(SMOLVLM, backend="pil", **settings)
        inputs = processor.apply_chat_template(
            chat_of(images, question),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        output = model.generate(
            **inputs,
            max_new_tokens=32,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        prompt, best = inputs["input_ids"][0], torch.cat(output.logits).log_softmax(-1).topk(2)
        arrays[f"{name} prompt"] = prompt.int().numpy()
        arrays[f"{name} answer"] = best.indices[:, 0].int().numpy()
        arrays[f"{name} logprobs"] = best.values.numpy()
        print(name, len(prompt), repr(processor.decode(best.indices[:, 0])), flush=True)
    np.savez_compressed(tiny.REFERENCE / "smolvlm.npz", **arrays)


if __name__ == "__main__":
    main()
