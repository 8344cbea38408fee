"""Pictures that are drawn from a seed, and prompts that hold them."""

import shutil

import numpy as np
from PIL import Image

from tests import tiny

IMAGE_MODELS = tiny.REFERENCE / "image_models"
# Bytes that UTF-8 never uses stand in for the tiny models' image tokens.
IMAGE, BEGIN_IMAGE, END_IMAGE = 180, 181, 182
SIZES = [(37, 23), (14, 51)]  # of the two pictures in the recorded prompts
ODD_SIZES = [(1, 1), (3, 2), (640, 480), (333, 777), (900, 7), (5, 400), (64, 64), (65, 64)]


def picture(width, height, seed=0):
    """Blotches, so that resizing leaves something to see."""
    coarse = np.random.RandomState(seed).randint(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)


def copy_image_model(folder, name):
    return tiny.write_tokenizer(shutil.copytree(IMAGE_MODELS / name, folder / name))
