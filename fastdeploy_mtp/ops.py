"""Custom ops that can be called on their own."""

import paddle

from fastdeploy_mtp import native

__all__ = ["update_attn_mask_offsets"]


def update_attn_mask_offsets(
    ids_remove_padding: paddle.Tensor,
    seq_lens_this_time: paddle.Tensor,
    seq_lens_encoder: paddle.Tensor,
    seq_lens_decoder: paddle.Tensor,
    cu_seqlens_q: paddle.Tensor,
    attn_mask_offsets_full: paddle.Tensor,
    attn_mask_offsets_decoder: paddle.Tensor,
    is_block_step: paddle.Tensor,
    decode_states: paddle.Tensor,
    mask_rollback: paddle.Tensor,
) -> paddle.Tensor:
    """Returns each token's (start, end) range of visible keys, as int32 [2 * tokens].

    Decoding slots also update `attn_mask_offsets_decoder`, `decode_states` and `mask_rollback` in
    place. The arguments are FastDeploy's; docs/python.md gives the rule.
    """
    native.load()
    # Paddle hands an op a copy of a strided view, which would lose the updates.
    updated = (attn_mask_offsets_decoder, decode_states, mask_rollback)
    cursors, states, rollback = dense = [
        each if each.is_contiguous() else paddle.to_tensor(each.numpy(), place=each.place)
        for each in updated
    ]
    [key_ranges] = native.run_op(
        "fdmtp_update_attn_mask_offsets",
        ids_remove_padding,
        seq_lens_this_time,
        seq_lens_encoder,
        seq_lens_decoder,
        cu_seqlens_q,
        attn_mask_offsets_full,
        cursors,
        is_block_step,
        states,
        rollback,
    )
    for tensor, result in zip(updated, dense, strict=True):
        if result is not tensor:
            tensor[:] = result
    return key_ranges
