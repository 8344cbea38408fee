"""The model and the prompts that the tiny published drafters were recorded with."""

import numpy as np

from tests import tiny

DRAFTERS = tiny.REFERENCE / "drafters"
PROMPT = np.random.RandomState(0).randint(0, 256, 50).tolist()
LENGTHS, DEPTH = (3, 15, 47), 3
FORCED = 7  # It follows each prompt, and is every draft.


def write_target(folder):
    return tiny.write_model(folder, num_hidden_layers=8)
