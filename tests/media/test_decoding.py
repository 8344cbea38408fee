"""Images as people send them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from fastdeploy_mtp import InputError
from fastdeploy_mtp.media.decoding import decode, upright_rgb
from tests.media.files import RED, saved

NOISE = Image.fromarray(np.random.RandomState(0).randint(0, 256, (24, 40, 3), np.uint8))
WHITE = (255, 255, 255)


def filled(mode, colour, size=(4, 4)):
    return Image.new(mode, size, colour)


def palette():
    (image := filled("P", 1)).putpalette([0, 0, 0, 0, 200, 0])
    return image


@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_upright_once(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(NOISE, "JPEG", exif=exif)
    opened = Image.open(io.BytesIO(data))
    expected = ImageOps.exif_transpose(opened)
    for found in (decode(data), upright_rgb(opened), upright_rgb(decode(data))):
        assert np.array_equal(found, expected)
    assert opened.size == NOISE.size and opened.getexif()[0x0112] == orientation


@pytest.mark.parametrize(
    "data,colour",
    [
        (saved(filled("RGBA", (0, 0, 0, 0))), WHITE),
        (saved(filled("RGBA", (255, 0, 0, 128))), (255, 127, 127)),
        (saved(filled("LA", (0, 0))), WHITE),
        (saved(palette(), transparency=1), WHITE),
        (saved(palette(), transparency=0), (0, 200, 0)),
        (saved(palette(), "GIF", transparency=1), WHITE),
        (saved(filled("RGB", (1, 2, 3)), transparency=(1, 2, 3)), WHITE),
        (saved(filled("L", 90), "JPEG"), (90, 90, 90)),
        (saved(filled("1", 1)), WHITE),
        (saved(filled("I;16", 0x4000)), (64, 64, 64)),
        (saved(filled("I;16", 0x4000), transparency=0x4000), WHITE),
        (saved(filled("CMYK", (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(filled("RGBA", (0, 0, 0, 0)), "WebP", lossless=True), WHITE),
        (saved(filled("RGB", "blue"), "BMP"), (0, 0, 255)),
        (saved(palette(), "GIF", save_all=True, append_images=[filled("L", 9)]), (0, 200, 0)),
        (saved(filled("RGB", "red", (1, 1))), (255, 0, 0)),
        (saved(filled("RGB", "red", (20_000, 1))), (255, 0, 0)),
        (saved(filled("RGB", "red"), exif=b"Exif\0\0broken"), (255, 0, 0)),
    ],
    ids=range(18),
)
def test_every_kind_of_pixel_becomes_rgb_on_white(data, colour):
    image = decode(data)
    assert (image.mode, image.getpixel((0, 0))) == ("RGB", colour)


def claiming(width, height):
    """A PNG whose pixels are not there, so that only a check of its header names its size."""
    header = b"IHDR" + struct.pack(">II", width, height) + RED[24:29]
    return RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:]


@pytest.mark.parametrize(
    "data,named",
    [
        (b"", "not a JPEG, PNG, WebP, GIF or BMP"),
        (saved(NOISE, "EPS"), "not a JPEG"),
        (saved(NOISE, "TIFF"), "not a JPEG"),
        (saved(NOISE, "JPEG")[:-200], "truncated"),
        (saved(NOISE)[:-200], "truncated"),
        (saved(NOISE, "WebP")[:-200], "cannot be decoded"),
        (claiming(8193, 8192), "8,193 x 8,192 pixels"),
        (claiming(65_536, 1), "65,535 on a side"),
        (claiming(60_000, 60_000), "too many pixels"),
    ],
    ids=range(9),
)
def test_what_cannot_be_decoded_is_named(data, named):
    with pytest.raises(InputError, match=named):
        decode(data)
