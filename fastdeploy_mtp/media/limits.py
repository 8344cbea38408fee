"""What images may cost."""

from fastdeploy_mtp.errors import InputError

MAX_BYTES = 20 << 20
MAX_PIXELS = 8192 * 8192
MAX_SIDE = 65_535  # Resizing takes memory in proportion to a side, however thin the image is.
MAX_DOWNLOAD_SECONDS = 10.0
MAX_REDIRECTS = 5
# Of resized images. An open request keeps its own, to be replayed after a crash.
MAX_BYTES_HELD = 1 << 30


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise InputError(f"it is larger than {MAX_BYTES >> 20} MiB")
