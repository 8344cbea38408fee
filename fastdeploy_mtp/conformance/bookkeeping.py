"""Key ranges, verification, and the head's rows."""

from typing import Any

import numpy as np

from fastdeploy_mtp.backend import REJECTED, Backend, MaskInputs, Samples, filled_buffer
from fastdeploy_mtp.conformance.support import LIMITS, Check, expect_equal, floats, ints
from fastdeploy_mtp.models.rows import make_rows


def mask_arguments(this_time: Any, *others: Any) -> list[np.ndarray]:
    """Takes all of MaskInputs but the first."""
    values = dict(zip(MaskInputs._fields, [[0] * sum(this_time), this_time, *others], strict=True))
    return [
        np.array(each, bool if name == "is_block_step" else "i4") for name, each in values.items()
    ]


def random_mask_arguments(rng: np.random.Generator) -> list[np.ndarray]:
    slots = rng.integers(1, 9)
    this_time = rng.integers(0, 7, slots)
    this_time[0] += 1
    return mask_arguments(
        this_time,
        this_time * rng.integers(0, 2, slots),
        rng.integers(0, 3, slots) * 17,
        np.cumsum([0, *this_time])[: slots + rng.integers(0, 2)],
        rng.integers(0, 50, (slots, 7)),
        rng.integers(3, 50, slots),
        rng.random(slots) < 0.2,
        rng.integers(-1, 3, (slots, 4)),
        rng.integers(0, 4, slots),
    )


def expected_mask_results(*arguments: np.ndarray) -> list[Any]:
    """The key ranges, and then the three arguments that change."""
    ids, this_time, encoder, decoder, firsts, full, cursors, blocked, states, rollback = arguments
    prefill, decode = ~blocked & (encoder > 0), ~blocked & (encoder == 0) & (decoder > 0)
    image = prefill & (decoder > 0) & (states[:, 0] == 2)
    slot = np.repeat(np.arange(len(this_time)), this_time)
    index = np.arange(len(ids)) - firsts[slot]
    ends = np.select(
        [image[slot], prefill[slot], decode[slot]],
        [
            (decoder + this_time)[slot],
            full[slot, index] + 1,
            (cursors - rollback)[slot] + 1 + index,
        ],
    )
    fresh = np.where(np.arange(states.shape[1]) < this_time[:, None], 0, -1)
    results = [
        np.column_stack([0 * ends, ends]).ravel(),
        np.where(decode, cursors + this_time - rollback, cursors),
        np.where((decode & (this_time > 1))[:, None], fresh, states),
        np.where(decode, 0, rollback),
    ]
    return [result.tolist() for result in results]


def mask_offsets(backend: Backend) -> None:
    rng = np.random.default_rng(1)
    for _ in range(50):
        values = random_mask_arguments(rng)
        inputs = MaskInputs(*[filled_buffer(backend, value) for value in values])
        key_ranges = ints(backend, [7] * 2 * len(values[0]))
        backend.update_attn_mask_offsets(inputs, key_ranges)
        changed = inputs.attn_mask_offsets_decoder, inputs.decode_states, inputs.mask_rollback
        for buffer, expected in zip(
            (key_ranges, *changed), expected_mask_results(*values), strict=True
        ):
            expect_equal(buffer.read(len(expected)), expected)


def verify_and_catch_up(backend: Backend) -> None:
    # Rows 0-1: a prompt chunk. 2-6: a tree. 7-9: a chain whose first draft is wrong.
    target, head = make_rows(backend, LIMITS), make_rows(backend, LIMITS)
    target.count.write([10])
    target.token_ids.write([1, 2, 10, 11, 12, 13, 14, 20, 21, 22])
    target.parents.write([-1, -1, -1, 2, 2, 3, 4, -1, 7, 8])
    target.positions.write([0, 1, 5, 6, 6, 7, 7, 9, 10, 11])
    target.slots.write(range(100, 110))
    sampled = np.array([[12], [13], [14], [15], [16], [99], [22], [23]])
    samples = Samples(ints(backend, sampled), floats(backend, sampled))
    next_tokens = ints(backend, [2, 3, *[0] * 8])

    count, sampled_rows = ints(backend, [8]), ints(backend, range(2, 10))
    backend.verify_drafts(count, sampled_rows, samples, target, next_tokens)
    no = REJECTED
    expect_equal(next_tokens.read(10), [2, 3, 12, no, 14, no, 16, 99, no, no])

    hidden_rows, drafting = ints(backend, [0] * 10), ints(backend, [6, 7])
    backend.build_mtp_rows(target, next_tokens, ints(backend, [2]), drafting, head, hidden_rows)
    expect_equal(head.count.read(1), [6])
    expect_equal(hidden_rows.read(6), [6, 7, 0, 1, 2, 4])
    expect_equal(head.token_ids.read(6), [16, 99, 2, 3, 12, 14])
    expect_equal(head.positions.read(6), [7, 9, 0, 1, 5, 6])
    expect_equal(head.slots.read(6), [106, 107, 100, 101, 102, 104])


CHECKS = [
    Check("update_attn_mask_offsets", mask_offsets),
    Check("verifying drafts, and the head's rows", verify_and_catch_up),
]
