"""Takes host values to the device in few copies, since on XPU each one drains the stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle


def upload(arrays: Sequence[Any], dtype: str = "int32") -> list[paddle.Tensor]:
    """In one copy. No array may be empty."""
    arrays = [np.asarray(each, dtype) for each in arrays]
    whole = paddle.to_tensor(np.concatenate([each.ravel() for each in arrays]))
    parts = whole.split([each.size for each in arrays])
    return [part.reshape(each.shape) for part, each in zip(parts, arrays, strict=True)]
