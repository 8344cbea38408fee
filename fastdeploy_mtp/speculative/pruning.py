"""Chooses the drafts that are worth taking on to a pipeline's next stage."""

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT


def path_chances(parents: np.ndarray, conditionals: np.ndarray) -> np.ndarray:
    """Each row's chance of being accepted, which is never above its parent's."""
    chances = conditionals.tolist()
    for row, parent in enumerate(parents.tolist()):
        chances[row] = 1.0 if parent == NO_PARENT else chances[row] * chances[parent]
    return np.array(chances)


def survivors(parents: np.ndarray, conditionals: np.ndarray, least_chance: float) -> np.ndarray:
    """A mask. It holds every row that is no draft, and the parent of every draft that it holds."""
    return path_chances(parents, conditionals) >= least_chance
