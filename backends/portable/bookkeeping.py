"""The integer ops between passes, over whole arrays on the host."""

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT, REJECTED

_IMAGE_GENERATION_STATE = 2


def update_attn_mask_offsets(
    token_ids: np.ndarray,
    this_time: np.ndarray,
    encoder: np.ndarray,
    decoder: np.ndarray,
    first_tokens: np.ndarray,
    full: np.ndarray,
    cursors: np.ndarray,
    is_blocked: np.ndarray,
    states: np.ndarray,
    rollback: np.ndarray,
) -> np.ndarray:
    prefills = ~is_blocked & (encoder > 0)
    decodes = ~is_blocked & (encoder <= 0) & (decoder > 0)
    makes_image = (decoder > 0) & (states[:, 0] == _IMAGE_GENERATION_STATE)

    lengths = this_time * (prefills | decodes)
    slot = np.repeat(np.arange(len(lengths)), lengths)
    index = np.arange(len(slot)) - (lengths.cumsum() - lengths)[slot]
    prompt_ends = full[slot, np.minimum(index, full.shape[1] - 1)] + 1
    prompt_ends = np.where(makes_image[slot], (decoder + this_time)[slot], prompt_ends)
    key_ranges = np.zeros((len(token_ids), 2), np.int32)
    decode_ends = (cursors - rollback)[slot] + index + 1
    key_ranges[first_tokens[slot] + index, 1] = np.where(prefills[slot], prompt_ends, decode_ends)

    has_drafts = decodes & (this_time > 1)
    states[has_drafts] = np.where(np.arange(states.shape[1]) < this_time[has_drafts, None], 0, -1)
    cursors[decodes] += (this_time - rollback)[decodes]
    rollback[decodes] = 0
    return key_ranges.ravel()


def verify_drafts(next_tokens: np.ndarray, token_ids: np.ndarray, parents: np.ndarray) -> None:
    """`next_tokens` holds the samples. Each round carries a rejection one level further down."""
    while (
        falls := (parents != NO_PARENT)
        & (next_tokens[parents] != token_ids)
        & (next_tokens != REJECTED)
    ).any():
        next_tokens[falls] = REJECTED
