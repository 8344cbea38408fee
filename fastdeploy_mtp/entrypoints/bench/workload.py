"""The prompts that a benchmark sends."""

import itertools
from pathlib import Path

from fastdeploy_mtp.chat.prompt_file import Entry, read_entries

_BUILT_IN = {
    "questions": [
        "Why do the seasons change, and why are they reversed south of the equator?",
        "What should I consider before adopting a dog?",
        "Explain how a vaccine trains the immune system.",
        "What were the main causes of the French Revolution?",
    ],
    "writing": [
        "Write an email that asks my landlord to repair the heating before Friday.",
        "Write a short story about a lighthouse keeper who finds a map.",
        "Describe a market in a harbour town for a travel blog.",
        "Give a toast for a colleague who retires after thirty years.",
    ],
    "code": [
        "Write a Python function that merges two sorted lists, with a docstring and tests.",
        "Write an SQL query for the five customers who spent most last year, and explain it.",
        "Show how to read a JSON file in JavaScript and handle its errors.",
        "Write a Bash script that renames every .jpeg file in a folder to .jpg.",
    ],
    "maths": [
        "A train goes 180 km in 2.5 hours. How long does it need for 450 km? Show the steps.",
        "Solve 3x + 7 = 5x - 11 step by step, and check the result.",
        "A shirt costs 40 euros after a 20% discount. What did it cost before? Explain.",
        "Prove that the sum of two odd numbers is even.",
    ],
}


def load_prompts(path: Path | None, count: int | None) -> list[Entry]:
    """Fewer than there are come evenly from all of them, since files are often sorted by kind."""
    entries = [
        Entry([{"role": "user", "content": text}], category)
        for category, texts in _BUILT_IN.items()
        for text in texts
    ]
    entries = read_entries(path) if path else entries
    if count is None:
        return entries
    if count <= len(entries):
        return [entries[index * len(entries) // count] for index in range(count)]
    return list(itertools.islice(itertools.cycle(entries), count))
