"""Prints the seconds that transformers takes to the first token. images.py runs it."""

import sys
import time

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor


def main(name: str, path: str, question: str, dtype: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=getattr(torch, dtype))

    def first_token(**settings: object) -> float:
        processor = AutoProcessor.from_pretrained(name, **settings)
        started = time.perf_counter()
        content = [{"type": "image", "image": Image.open(path)}, {"type": "text", "text": question}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        with torch.inference_mode():
            model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return time.perf_counter() - started

    first_token(do_image_splitting=False)  # to warm up
    print(first_token())


if __name__ == "__main__":
    main(*sys.argv[1:])
