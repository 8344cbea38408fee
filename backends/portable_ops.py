"""The portable back end's longer compositions of stock Paddle ops."""

import itertools
import sys
from collections.abc import Iterator

import numpy as np
import paddle
from paddle.nn import functional

from fastdeploy_mtp.backend import NO_PARENT, Rows, SampleSpec

_IMAGE_GENERATION_STATE = 2


def visible_slots(
    rows: Rows, size: int, block_size: int
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """For each sequence: its rows, the slots that any of them sees, and which row sees which."""
    tables, whole = rows.table_of_row.read(size), sys.maxsize  # Ancestors may lie past `size`.
    parents, positions, slots = (
        each.read(whole) for each in (rows.parents, rows.positions, rows.slots)
    )
    ranges = rows.key_ranges.read(2 * size).reshape(size, 2)
    block_tables = rows.block_tables.read(tables.max() + 1)
    for table, group in itertools.groupby(range(size), tables.__getitem__):
        run = list(group)
        keys = np.arange(max(1, ranges[run, 1].max()))
        in_table = block_tables[table, keys // block_size] * block_size + keys % block_size
        seen_by_row = []
        for row in run:
            slot_of_key, node = in_table.copy(), row
            while parents[node] != NO_PARENT:
                slot_of_key[positions[node]] = slots[node]
                node = parents[node]
            seen_by_row.append(slot_of_key[ranges[row, 0] : ranges[row, 1]])
        seen = np.unique(np.concatenate(seen_by_row))
        seen = seen if len(seen) else in_table[:1]
        yield slice(run[0], run[-1] + 1), seen, np.stack([np.isin(seen, s) for s in seen_by_row])


def attend(queries: paddle.Tensor, stored: paddle.Tensor, visible: np.ndarray) -> paddle.Tensor:
    """queries: [rows, heads, dim]; stored: [keys, 2, kv heads, dim]; visible: [rows, keys]."""
    rows, _, dim = queries.shape
    keys, values = stored.transpose([1, 2, 0, 3]).unbind()
    kv_heads = keys.shape[0]
    grouped = queries.transpose([1, 0, 2]).reshape([kv_heads, -1, dim])
    scores = paddle.matmul(grouped * dim**-0.5, keys, transpose_y=True)
    scores = scores.reshape([-1, *visible.shape])
    mask = paddle.to_tensor(visible)
    weights = functional.softmax(paddle.where(mask, scores, paddle.full_like(scores, -1e30)))
    weights = paddle.where(mask, weights, paddle.zeros_like(weights))
    mixed = weights.reshape([kv_heads, -1, visible.shape[1]]) @ values
    mixed = mixed.reshape([-1, rows, dim]).transpose([1, 0, 2]).reshape([rows, -1])
    return paddle.where(mask.any(-1, keepdim=True), mixed, paddle.zeros_like(mixed))


def update_attn_mask_offsets(
    token_ids: paddle.Tensor,
    this_time: paddle.Tensor,
    encoder: paddle.Tensor,
    decoder: paddle.Tensor,
    first_tokens: paddle.Tensor,
    full: paddle.Tensor,
    cursors: paddle.Tensor,
    is_blocked: paddle.Tensor,
    states: paddle.Tensor,
    rollback: paddle.Tensor,
) -> paddle.Tensor:
    prefills = ~is_blocked & (encoder > 0)
    decodes = ~is_blocked & (encoder <= 0) & (decoder > 0)
    makes_image = (decoder > 0) & (states[:, 0] == _IMAGE_GENERATION_STATE)

    # Everything below is [slot, token].
    index = paddle.arange(token_ids.shape[0], dtype="int32") - first_tokens[: len(this_time), None]
    owns = (prefills | decodes)[:, None] & (index >= 0) & (index < this_time[:, None])
    prompt_ends = full.take_along_axis(index.clip(0, full.shape[1] - 1), 1) + 1
    prompt_ends = paddle.where(makes_image[:, None], (decoder + this_time)[:, None], prompt_ends)
    ends = paddle.where(prefills[:, None], prompt_ends, (cursors - rollback)[:, None] + index + 1)
    ends = (ends * owns.astype("int32")).sum(0, dtype="int32")

    fresh = -(paddle.arange(states.shape[1], dtype="int32") >= this_time[:, None]).astype("int32")
    states[:] = paddle.where((decodes & (this_time > 1))[:, None], fresh, states)
    cursors[:] = paddle.where(decodes, cursors + this_time - rollback, cursors)
    rollback[:] = paddle.where(decodes, paddle.zeros_like(rollback), rollback)
    return paddle.stack([paddle.zeros_like(ends), ends], 1).flatten()


def gumbel_noise(key: int, token_ids: np.ndarray) -> np.ndarray:
    """The noise of custom_ops/cpu/kernels/vocabulary.h, on the host: Paddle has no uint32."""

    def scramble(x: np.ndarray) -> np.ndarray:
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        return x ^ x >> 16

    low, high = np.uint32(key & 0xFFFFFFFF), np.uint32(key >> 32)
    bits = scramble(scramble(token_ids.astype(np.uint32) ^ low) + high) >> 1
    return -np.log(-np.log1p(-(bits + 0.5) / 2**31)).astype(np.float32)


def noisy_scores(logits: paddle.Tensor, token_ids: np.ndarray, spec: SampleSpec) -> paddle.Tensor:
    scores = logits.clone()
    if spec.edits and len(spec.edits.columns):
        columns, penalties, biases = map(paddle.to_tensor, spec.edits)
        old = logits.gather(columns)
        scores = logits.scatter(
            columns, paddle.where(old > 0, old / penalties, old * penalties) + biases
        )
    if spec.allowed:
        bits = np.unpackbits(np.frombuffer(spec.allowed, np.uint8), bitorder="little")
        is_allowed = paddle.to_tensor(bits[token_ids].astype(bool))
        scores = paddle.where(is_allowed, scores, paddle.full_like(scores, -np.inf))
    if spec.temperature:
        scores = (scores - scores.max()) / spec.temperature
        noisy = scores + paddle.to_tensor(gumbel_noise(spec.noise_key, token_ids))
        weights = scores.exp()
        kept = weights >= _weight_floor(weights, spec)
        scores = paddle.where(kept, noisy, paddle.full_like(noisy, -np.inf))
    return scores


def sample(logits: paddle.Tensor, spec: SampleSpec) -> tuple[list[int], np.ndarray]:
    """The sampled token and then the likeliest ones, with their logprobs if those are wanted."""
    chosen = [int(noisy_scores(logits, np.arange(logits.shape[0]), spec).argmax())]
    if spec.num_logprobs < 0:
        return chosen, np.empty(0)
    chosen += logits.argsort(descending=True, stable=True)[: spec.num_logprobs].tolist()
    return chosen, (logits - logits.logsumexp()).numpy()[chosen]


def _weight_floor(weights: paddle.Tensor, spec: SampleSpec) -> float:
    """The least weight that top_k, then top_p, then min_p keep. The heaviest weighs 1."""
    ranked = weights.sort(descending=True)[: spec.top_k or None]
    last = len(ranked) - 1
    if spec.top_p < 1:
        running = ranked.astype("float64").cumsum()
        last = int((running < spec.top_p * running[-1]).sum())
    return max(spec.min_p, float(ranked[last]))
