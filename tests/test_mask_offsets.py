import numpy as np
import paddle
import pytest

from fastdeploy_mtp.backend import MaskInputs, filled_buffer
from fastdeploy_mtp.ops import update_attn_mask_offsets

M = [-1, -1, -1]
UNREAD = [-1] * 4


def arguments(t, e, d, cu, full, cur, block, st, rb):
    values = [[0] * sum(t), t, e, d, cu, full, cur, block, st, rb]
    return [np.array(v, bool if i == 7 else np.int32) for i, v in enumerate(values)]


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


def numpy_composition(ids, t, e, d, cu, full, cur, block, st, rb):
    prefill, decode = ~block & (e > 0), ~block & (e == 0) & (d > 0)
    image = prefill & (d > 0) & (st[:, 0] == 2)
    slot = np.repeat(np.arange(len(t)), t)
    i = np.arange(len(ids)) - cu[slot]
    ends = np.select(
        [image[slot], prefill[slot], decode[slot]],
        [(d + t)[slot], full[slot, i] + 1, (cur - rb)[slot] + 1 + i],
    )
    fresh = np.where(np.arange(st.shape[1]) < t[:, None], 0, -1)
    results = [
        np.column_stack([0 * ends, ends]).ravel(),
        np.where(decode, cur + t - rb, cur),
        np.where((decode & (t > 1))[:, None], fresh, st),
        np.where(decode, 0, rb),
    ]
    return [result.tolist() for result in results]


def random_batch(rng):
    slots = rng.integers(1, 9)
    t = rng.integers(0, 7, slots)
    t[0] += 1
    return arguments(
        t,
        t * rng.integers(0, 2, slots),
        rng.integers(0, 3, slots) * 17,
        np.cumsum([0, *t])[: slots + rng.integers(0, 2)],
        rng.integers(0, 50, (slots, 7)),
        rng.integers(3, 50, slots),
        rng.random(slots) < 0.2,
        rng.integers(-1, 3, (slots, 4)),
        rng.integers(0, 4, slots),
    )


def call_op(values):
    tensors = [paddle.to_tensor(value) for value in values]
    offsets = update_attn_mask_offsets(*tensors)
    assert offsets.dtype == paddle.int32
    changed = [tensors[6].flatten(), tensors[8], tensors[9].flatten()]
    return [tensor.tolist() for tensor in (offsets, *changed)]


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name):
    values, expected = EXAMPLES[name]
    assert numpy_composition(*values) == expected
    assert call_op(values) == expected


def test_random_batches_flat_or_as_columns():
    rng = np.random.default_rng(0)
    for _ in range(300):
        values = random_batch(rng)
        expected = numpy_composition(*values)
        assert call_op(values) == expected
        columns = [value.reshape(len(value), -1) for value in values]
        assert call_op([values[0].astype(np.int64), *columns[1:]]) == expected


def test_through_every_back_end(backend):
    rng = np.random.default_rng(1)
    for values in [v for v, _ in EXAMPLES.values()] + [random_batch(rng) for _ in range(50)]:
        inputs = MaskInputs(*[filled_buffer(backend, value) for value in values])
        tokens, slots = len(values[0]), len(values[1])
        key_ranges = backend.buffer((2 * tokens,), "int32")
        backend.update_attn_mask_offsets(inputs, key_ranges)
        changed = [inputs[index].read(slots).tolist() for index in (6, 8, 9)]
        assert [key_ranges.read(2 * tokens).tolist(), *changed] == numpy_composition(*values)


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
