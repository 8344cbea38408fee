import numpy as np
import paddle
import pytest

from fastdeploy_mtp.conformance.bookkeeping import expected_mask_results, random_mask_arguments
from fastdeploy_mtp.conformance.bookkeeping import mask_arguments as arguments
from fastdeploy_mtp.ops import update_attn_mask_offsets

M = [-1, -1, -1]
UNREAD = [-1] * 4


# fmt: off
EXAMPLES = {
    "prefill, stopped, decode": (
        arguments([4, 0, 3], [4, 0, 0], [0, 0, 9], [0, 4, 4, 7], [[0, 2, 2, 3], UNREAD, UNREAD],
                  [4, -1, 11], [0, 0, 0], [M, M, M], [0, 0, 2]),
        [[0, 1, 0, 3, 0, 3, 0, 4, 0, 10, 0, 11, 0, 12], [4, -1, 12], [M, M, [0, 0, 0]], [0, 0, 0]],
    ),
    "later chunk, image, one token": (
        arguments([2, 2, 1], [2, 2, 0], [4, 6, 5], [0, 2, 4, 5], [[4, 5, -1, -1], UNREAD, UNREAD],
                  [6, 8, 5], [0, 0, 0], [M, [2, -1, -1], [1, 0, -1]], [1, 0, 0]),
        [[0, 5, 0, 6, 0, 8, 0, 8, 0, 6], [6, 8, 6], [M, [2, -1, -1], [1, 0, -1]], [1, 0, 0]],
    ),
    "blocked, stopped, rollback": (
        arguments([2, 1, 2], [0, 0, 0], [7, 0, 3], [0, 2, 3, 5], [UNREAD] * 3,
                  [8, 4, 6], [1, 0, 0], [M, M, [1, 1, 1]], [1, 1, 1]),
        [[0, 0, 0, 0, 0, 0, 0, 6, 0, 7], [8, 4, 7], [M, M, [0, 0, -1]], [1, 1, 0]],
    ),
}
# fmt: on


def call_op(values):
    tensors = [paddle.to_tensor(value) for value in values]
    offsets = update_attn_mask_offsets(*tensors)
    assert offsets.dtype == paddle.int32
    changed = [tensors[6].flatten(), tensors[8], tensors[9].flatten()]
    return [tensor.tolist() for tensor in (offsets, *changed)]


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name):
    values, expected = EXAMPLES[name]
    assert expected_mask_results(*values) == expected
    assert call_op(values) == expected


def test_random_batches_flat_or_as_columns():
    rng = np.random.default_rng(0)
    for _ in range(300):
        values = random_mask_arguments(rng)
        expected = expected_mask_results(*values)
        assert call_op(values) == expected
        columns = [value.reshape(len(value), -1) for value in values]
        assert call_op([values[0].astype(np.int64), *columns[1:]]) == expected


def test_no_tokens_still_applies_the_rollback():
    values = arguments([0], [0], [5], [0], [UNREAD], [7], [0], [M], [2])
    assert call_op(values) == [[], [5], [M], [0]]


@pytest.mark.parametrize(
    "index,value,named",
    [
        (2, np.array([4, 0, 0], np.int64), "seq_lens_encoder must be int32"),
        (4, np.array([0, 4, 5], np.int32), "outside the 7 tokens"),
        (5, np.zeros((3, 2), np.int32), "attn_mask_offsets_full is narrower"),
        (9, np.zeros(2, np.int32), "mask_rollback needs a row"),
    ],
)
def test_bad_arguments_are_named(index, value, named):
    values = list(EXAMPLES["prefill, stopped, decode"][0])
    values[index] = value
    with pytest.raises(Exception, match=named):
        call_op(values)


def test_a_strided_view_is_not_misread():
    values, expected = EXAMPLES["prefill, stopped, decode"]
    tensors = [paddle.to_tensor(value) for value in values]
    tensors[5] = paddle.to_tensor(values[5].T.copy()).T
    wide = paddle.to_tensor(np.column_stack([values[6], values[6]]))
    tensors[6] = wide[:, 0]
    assert update_attn_mask_offsets(*tensors).tolist() == expected[0]
    assert wide.T.tolist() == [expected[1], values[6].tolist()]
