"""Multiplies each row by its experts in batches, without the host knowing which they are.

A pair is one choice of one row. Pairs are sorted into blocks of equal height, each for one expert,
and there are as many blocks as the worst case needs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import paddle

from .weights import Weights

_MOST_WEIGHTS = 1 << 27  # that are copied and widened at once


class Blocks(NamedTuple):
    experts: paddle.Tensor
    rows: paddle.Tensor  # [blocks, height, inputs]
    place_of_pair: paddle.Tensor | None  # among all blocks' rows, unless they are in order


def sort_into_blocks(choices: paddle.Tensor, rows: paddle.Tensor, num_experts: int) -> Blocks:
    """There is a choice and a row for each pair."""
    if len(choices) <= num_experts:
        return Blocks(choices, rows.unsqueeze(1), None)
    height = -(-len(choices) // num_experts)
    num_blocks = (len(choices) + num_experts * (height - 1)) // height
    is_own = (choices.astype("int64").unsqueeze(1) == paddle.arange(num_experts)).astype("int64")
    sizes = (is_own.sum(0) + (height - 1)) // paddle.full([1], height, "int64")
    ends = sizes.cumsum(0)
    places = ((is_own.cumsum(0) - 1 + (ends - sizes) * height) * is_own).sum(1)
    is_past = paddle.arange(num_blocks).unsqueeze(1) >= ends
    experts = is_past.astype("int64").sum(1).clip(max=num_experts - 1)
    padded = paddle.zeros([num_blocks * height, rows.shape[1]]).scatter(places, rows)
    return Blocks(experts, padded.reshape([num_blocks, height, -1]), places)


@dataclass(frozen=True)
class Stack:
    whole: Weights  # Each of its tensors but the levels has an axis for the experts in front.

    @classmethod
    def of(cls, matrices: Sequence[Weights]) -> "Stack":
        first, groups = matrices[0], None
        if first.groups:
            all_groups = [each.groups for each in matrices if each.groups]
            scales = paddle.stack([each.scales for each in all_groups])
            minima = _stacked([each.minima for each in all_groups])
            columns = _stacked([each.columns for each in all_groups])
            groups = replace(first.groups, scales=scales, minima=minima, columns=columns)
        values = paddle.stack([each.values for each in matrices])
        scales, bias = _stacked([m.scales for m in matrices]), _stacked([m.bias for m in matrices])
        return cls(replace(first, values=values, scales=scales, groups=groups, bias=bias))

    def __len__(self) -> int:
        return len(self.whole.values)

    def batches(self, blocks: Blocks) -> Iterator[tuple[Weights, paddle.Tensor]]:
        """A matrix for each block, with the blocks' rows. Only a large layer needs several."""
        size = max(1, _MOST_WEIGHTS // (self.whole.values.shape[1] * self.whole.inputs))
        for first in range(0, len(blocks.experts), size):
            part = slice(first, first + size)
            yield self._pick(blocks.experts[part]), blocks.rows[part]

    def _pick(self, experts: paddle.Tensor) -> Weights:
        def own(tensor: paddle.Tensor | None) -> paddle.Tensor | None:
            return None if tensor is None else tensor.gather(experts)

        whole = self.whole
        if groups := whole.groups:
            parts = own(groups.scales), own(groups.minima), own(groups.columns)
            groups = replace(groups, scales=parts[0], minima=parts[1], columns=parts[2])
        values, scales, bias = own(whole.values), own(whole.scales), own(whole.bias)
        return replace(whole, values=values, scales=scales, groups=groups, bias=bias)


def _stacked(tensors: Sequence[paddle.Tensor | None]) -> paddle.Tensor | None:
    """One that is missing counts as zeros."""
    if (some := next((each for each in tensors if each is not None), None)) is None:
        return None
    return paddle.stack([paddle.zeros_like(some) if each is None else each for each in tensors])
