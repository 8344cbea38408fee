"""Turns codes whose groups of inputs share a scale into blocks, without changing a code."""

import math

import numpy as np

from fastdeploy_mtp.backend.blocks import BLOCK_TYPES, BlockQuantized, with_scales

_LEAST_BLOCK, _LONGEST_BLOCK = 32, 128


def unpack_words(words: np.ndarray, bits: int) -> np.ndarray:
    """A byte for each field along the last axis. A word's first field is in its lowest bits."""
    data = np.ascontiguousarray(words).view(np.uint8)
    return data if bits == 8 else np.stack([data & 15, data >> 4], -1).reshape(len(data), -1)


def transpose_nibbles(words: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Words that hold eight columns each become a row of packed codes for each of `columns`."""
    padded = np.pad(words.view(np.uint32), ((0, -len(words) % 8), (0, 0)))
    squares = np.ascontiguousarray(padded.reshape(-1, 8, words.shape[1]).swapaxes(0, 1))
    # Each round swaps the off-diagonal quarters of smaller squares.
    for size, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = squares.reshape(-1, 2, size, *squares.shape[1:]).swapaxes(0, 1)
        differences = (upper >> 4 * size ^ lower) & mask
        upper ^= differences << 4 * size
        lower ^= differences
    return np.ascontiguousarray(squares.transpose(2, 0, 1)[columns // 8, columns % 8])


def from_groups(
    name: str, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | int, groups: np.ndarray
) -> BlockQuantized:
    """`codes` are packed bytes, `scales` [outputs, groups], and `groups` has each input's.

    The inputs of a group become neighbours, and each group is padded to whole blocks.
    """
    bits, inputs, sizes = BLOCK_TYPES[name].bits, len(groups), np.bincount(groups)
    padded = sizes + -sizes % _LEAST_BLOCK
    size = math.gcd(_LONGEST_BLOCK, *padded.tolist())
    by_group = np.argsort(groups, kind="stable")
    order = np.full(padded.sum(), -1)
    order[np.arange(inputs) + np.repeat(np.cumsum(padded - sizes) - (padded - sizes), sizes)] = (
        by_group
    )
    is_in_order = np.array_equal(order[:inputs], np.arange(inputs))
    if not is_in_order or codes.shape[1] * 8 != len(order) * bits:
        codes = unpack_words(codes, bits).take(order.clip(0), 1)
        codes = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    of_block = np.repeat(np.arange(len(sizes)), padded // size)
    zeros = np.broadcast_to(zeros, scales.shape)[:, of_block]
    kind, blocks = with_scales(name, codes, scales[:, of_block], zeros)
    return BlockQuantized.of(kind, blocks, inputs, None if is_in_order else order)
