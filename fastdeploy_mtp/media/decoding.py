"""Decodes an image file into upright RGB pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.media.limits import MAX_PIXELS, MAX_SIDE

# Pillow knows many more, with decoders that are less well tried or that run other programs.
_FORMATS = ("JPEG", "PNG", "WebP", "GIF", "BMP")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIZE_LIMITS = f"the limits are {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"


def decode(data: bytes) -> Image.Image:
    """Of an animation, the first frame."""
    with _as_input_error():
        return upright_rgb(Image.open(io.BytesIO(data), formats=_FORMATS))


def upright_rgb(image: Image.Image) -> Image.Image:
    """The given image is left as it is. One that was only opened is measured before it is read."""
    width, height = image.size
    if not width * height:
        raise InputError("it has no pixels")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(f"it has {width:,} x {height:,} pixels, and {_SIZE_LIMITS}")
    with _as_input_error():
        image.load()
        turn = _turn_to_upright(image)
        result = _on_white(_in_eight_bits(image))
        result = result if turn is None else result.transpose(turn)
    if result is not image:
        result.info = {}  # Its orientation and transparency must not be applied again.
    return result


def _turn_to_upright(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the other tags, and fails on some cameras' odd ones.
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture whose metadata is broken.
        return None


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey at 255, which leaves nearly all of it white."""
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "I" and values.max() < 256:
        return image
    grey = (values.clip(0, 65535) >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnidentifiedImageError:
        formats = f"{', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}"
        raise InputError(f"it is not a {formats} file") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"it has too many pixels: {_SIZE_LIMITS}") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise InputError(f"it cannot be decoded: {error!s:.200}") from None
