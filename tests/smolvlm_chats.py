"""Questions about varied images. The photograph and the icons come with matplotlib."""

import importlib.util
import io
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"size": {"longest_edge": 512}}


def _sample(name):
    package = Path(importlib.util.find_spec("matplotlib").origin).parent
    return Image.open(package / "mpl-data/sample_data" / name)


def _saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return Image.open(file)


def _sign(text, size, colour="black"):
    image = Image.new("RGB", size, "white")
    font = ImageFont.load_default(size[1] // 3)
    ImageDraw.Draw(image).text((size[0] // 2, size[1] // 2), text, colour, font, "mm")
    return image


def _circle(colour, size):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] // 2, size[1] // 2), min(size) // 3, colour)
    return image


def _lying_on_its_side(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return _saved(image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)


def questions():
    """By name: the images, the question, and the settings of the image processor."""
    photo = _sample("grace_hopper.jpg")
    describe, read, colour = "Describe this image.", "What does it say?", "What is shown?"
    return {
        "one tile": ([photo], describe, ONE_TILE),
        "photo": ([photo], describe, {}),
        "rotated": ([_lying_on_its_side(_sign("EXIT 24", (600, 250)))], read, {}),
        "alpha": ([_sample("Minduka_Present_Blue_Pack.png")], describe, {}),
        "logo": ([_sample("logo2.png")], read, {}),
        "greyscale": ([photo.crop((60, 90, 460, 290)).convert("L")], describe, {}),
        "CMYK": ([_saved(_circle("red", (400, 190)).convert("CMYK"), "JPEG")], colour, {}),
        "WebP": ([_saved(photo.crop((190, 0, 330, 600)), "WEBP")], describe, {}),
        "GIF": ([_saved(_sign("OPEN", (320, 150), "blue"), "GIF")], read, {}),
        "very wide": (
            [_sign("The quick brown fox jumps over the lazy dog", (3000, 120))],
            read,
            {},
        ),
        "very small": ([_circle("green", (16, 7))], colour, {}),
        "pair": ([_sign("CAT", (400, 100)), _circle("blue", (400, 100))], "What is in each?", {}),
    }


def chat_of(images, question):
    parts = [{"type": "image", "image": each} for each in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
