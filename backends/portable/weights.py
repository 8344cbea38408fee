"""A matrix as Paddle tensors. Quantised ones stay packed, and are widened for each product."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import paddle

from fastdeploy_mtp.backend import Activation, Weight
from fastdeploy_mtp.backend.mxfp4 import MXFP4_LEVELS, Mxfp4
from fastdeploy_mtp.quantization.weights import quantize_int4, quantize_int8


@dataclass(frozen=True)
class Weights:
    values: paddle.Tensor  # [outputs, inputs], int8 if there are scales
    scales: paddle.Tensor | None
    group_scales: paddle.Tensor | None  # The values are then pairs of 4-bit codes.
    levels: paddle.Tensor | None  # of the codes, if those are not evenly spaced
    inputs: int
    bias: paddle.Tensor | None
    gated: Activation | None

    @property
    def num_bytes(self) -> int:
        held = [each for each in (self.values, self.group_scales) if each is not None]
        return sum(math.prod(each.shape) * each.element_size() for each in held)

    def widened(self, dtype: str) -> paddle.Tensor:
        """Without `scales`."""
        if self.group_scales is None:
            return self.values.astype(dtype)
        pairs = self.values.astype("float32")
        high = (pairs * (1 / 16)).floor()
        codes = paddle.stack([pairs - 16 * high, high], 2).flatten()
        levels = codes - 8 if self.levels is None else self.levels.gather(codes.astype("int32"))
        whole = levels.reshape([*self.group_scales.shape, -1]) * self.group_scales.unsqueeze(2)
        return whole.flatten(1)[:, : self.inputs].astype(dtype)


def pack(
    weight: Weight, bits: int, gated: Activation | None, bias: np.ndarray | None, float_dtype: str
) -> Weights:
    scales = group_scales = levels = None
    if isinstance(weight, Mxfp4):
        parts = np.ascontiguousarray(weight.pairs), weight.scales, MXFP4_LEVELS
        values, group_scales, levels = map(paddle.to_tensor, parts)
    elif bits == 4:
        values, group_scales = map(paddle.to_tensor, quantize_int4(np.ascontiguousarray(weight)))
    elif bits == 8:
        values, scales = map(paddle.to_tensor, quantize_int8(np.ascontiguousarray(weight)))
    else:
        words = np.ascontiguousarray(weight, ml_dtypes.bfloat16).view(np.uint16)
        values = paddle.to_tensor(words).astype(float_dtype)  # Paddle reads the words as bf16.
    biases = None if bias is None else paddle.to_tensor(bias.astype(np.float32))
    return Weights(values, scales, group_scales, levels, weight.shape[1], biases, gated)
