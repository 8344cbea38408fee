"""What one image may cost."""

from fastdeploy_mtp.errors import InputError

MAX_BYTES = 20 << 20
MAX_PIXELS = 8192 * 8192
MAX_SIDE = 65_535  # Resizing takes memory in proportion to a side, however thin the image is.
MAX_DOWNLOAD_SECONDS = 10.0
MAX_REDIRECTS = 5


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise InputError(f"it is larger than {MAX_BYTES >> 20} MiB")
