"""What users see of the KV cache: its size, and whether traffic still fits its calibration."""

import logging
from dataclasses import dataclass

from fastdeploy_mtp.ipc.messages import Clipping

# Clipping this much about doubles the loss, and ordinary text clips a fifth of it or less.
WARNING_RATE = 5e-4
_WINDOW_VALUES = 20_000_000  # about a thousand tokens of a small model
_FEWEST_VALUES = 100_000

logger = logging.getLogger("fastdeploy_mtp")


@dataclass(frozen=True)
class KvCacheStats:
    """The counts are since the start, head included, and stay 0 for a 16-bit cache."""

    quant_type: str | None
    num_tokens: int
    num_bytes: int
    values_written: int
    values_clipped: int

    @property
    def clip_rate(self) -> float:
        return Clipping(self.values_written, self.values_clipped).rate


class ClipWatch:
    """Warns when the clip rate rises above the limit, and again only after it has fallen."""

    def __init__(self) -> None:
        self._window_start = Clipping()
        self._is_high = False

    def update(self, total: Clipping) -> None:
        written = total.written - self._window_start.written
        clipped = total.clipped - self._window_start.clipped
        # Badly wrong scales show in the first request.
        is_far_off = written >= _FEWEST_VALUES and clipped > 20 * WARNING_RATE * written
        if written < _WINDOW_VALUES and not is_far_off:
            return
        rate = clipped / written
        self._window_start = total
        if rate > WARNING_RATE and not self._is_high:
            logger.warning(
                "%.2f%% of recent KV values were clipped, so this traffic is unlike what the "
                "scales were made on. `fastdeploy-mtp calibrate --prompts FILE` fits them to it.",
                100 * rate,
            )
        self._is_high = rate > (WARNING_RATE / 2 if self._is_high else WARNING_RATE)
