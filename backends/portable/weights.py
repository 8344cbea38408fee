"""A matrix as Paddle tensors. Quantised ones stay packed, and are widened for each product."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import paddle

from fastdeploy_mtp.backend import Activation, Weight
from fastdeploy_mtp.backend.block_codes import Codes, split_blocks
from fastdeploy_mtp.backend.blocks import BlockQuantized
from fastdeploy_mtp.quantization.weights import quantize_int4, quantize_int8


@dataclass(frozen=True)
class Groups:
    """What turns codes into weights: scale * level - minimum."""

    has_pairs: bool  # A byte holds two codes, low half first. Otherwise it is one, less 128.
    scales: paddle.Tensor
    minima: paddle.Tensor | None
    levels: paddle.Tensor | None
    columns: paddle.Tensor | None  # the stored column of each input

    def apply(self, values: paddle.Tensor, rows: paddle.Tensor | None) -> paddle.Tensor:
        def own(tensor: paddle.Tensor) -> paddle.Tensor:
            return tensor if rows is None else tensor.gather(rows)

        codes, scales = own(values).astype("float32") + 128, own(self.scales).unsqueeze(-1)
        if self.has_pairs:
            high = (codes * (1 / 16)).floor()
            codes = paddle.stack([codes - 16 * high, high], -1)
        if self.levels is not None:
            codes = self.levels.gather(codes.flatten().astype("int32"))
        whole = codes.reshape([*scales.shape[:-1], -1]) * scales
        if self.minima is not None:
            whole -= own(self.minima).unsqueeze(-1)
        whole = whole.flatten(-2)
        if self.columns is None:
            return whole
        return whole.take_along_axis(self.columns.unsqueeze(-2), -1)


@dataclass(frozen=True)
class Weights:
    values: paddle.Tensor  # [outputs, inputs], int8 if there are scales or groups
    scales: paddle.Tensor | None  # for each output
    groups: Groups | None
    inputs: int
    bias: paddle.Tensor | None
    gated: Activation | None

    @property
    def num_bytes(self) -> int:
        held = [self.values, *((self.groups.scales, self.groups.minima) if self.groups else ())]
        return sum(math.prod(t.shape) * t.element_size() for t in held if t is not None)

    def widened(self, dtype: str, rows: paddle.Tensor | None = None) -> paddle.Tensor:
        """Without `scales`."""
        if self.groups:
            return self.groups.apply(self.values, rows)[..., : self.inputs].astype(dtype)
        return (self.values if rows is None else self.values.gather(rows)).astype(dtype)


def pack(
    weight: Weight, bits: int, gated: Activation | None, bias: np.ndarray | None, float_dtype: str
) -> Weights:
    scales = groups = None
    if isinstance(weight, BlockQuantized):
        values, groups = _pack_codes(split_blocks(weight), weight)
    elif bits == 4:
        codes, steps = quantize_int4(np.ascontiguousarray(weight))
        levels = np.arange(-8, 8, dtype=np.float32)
        values, groups = _pack_codes(Codes(codes, steps, np.zeros(0), levels), None)
    elif bits == 8:
        values, scales = map(paddle.to_tensor, quantize_int8(np.ascontiguousarray(weight)))
    else:
        words = np.ascontiguousarray(weight, ml_dtypes.bfloat16).view(np.uint16)
        values = paddle.to_tensor(words).astype(float_dtype)  # Paddle reads the words as bf16.
    biases = None if bias is None else paddle.to_tensor(bias.astype(np.float32))
    return Weights(values, scales, groups, weight.shape[1], biases, gated)


def _pack_codes(split: Codes, source: BlockQuantized | None) -> tuple[paddle.Tensor, Groups]:
    codes, scales, minima, levels = split
    has_pairs, columns = not source or source.type.bits == 4, None
    if source and source.input_order is not None:
        columns = np.argsort(source.input_order, kind="stable")[-source.inputs :]
    if has_pairs:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    # The bytes are signed, since not every device can gather unsigned ones.
    values = paddle.to_tensor((codes ^ 128).view(np.int8))
    parts = minima if minima.any() else None, levels, columns
    optional = (None if each is None else paddle.to_tensor(each) for each in parts)
    return values, Groups(has_pairs, paddle.to_tensor(scales), *optional)
