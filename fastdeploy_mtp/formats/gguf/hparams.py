"""The sizes and settings that a GGUF file lists under its architecture's name."""

import re
from typing import Annotated, Literal

import msgspec

from fastdeploy_mtp.config import Count, Size
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.gguf.model import GgufModel

_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]
_Factor = Annotated[float, msgspec.Meta(ge=0, lt=1e30)]


def _key(field: str) -> str:
    return re.sub(r"^(attention|ssm|rope)_", r"\1.", field).replace(".scaling_", ".scaling.")


class Hparams(msgspec.Struct, kw_only=True, rename=_key):
    """A list has an entry for each block."""

    block_count: Annotated[int, msgspec.Meta(gt=0, le=4096)]
    nextn_predict_layers: Count = 0  # They are the last blocks.
    context_length: Size
    embedding_length: Size
    embedding_length_per_layer_input: Count = 0
    feed_forward_length: Count | list[Size] = 0
    final_logit_softcapping: _Factor = 0
    full_attention_interval: Size = 4

    attention_head_count: Size
    attention_head_count_kv: Size | list[Size] | None = None
    attention_key_length: Size | None = None
    attention_value_length: Size | None = None
    attention_key_length_swa: Size | None = None
    attention_key_length_mla: Size | None = None
    attention_value_length_mla: Size | None = None
    attention_q_lora_rank: Count = 0
    attention_kv_lora_rank: Count = 0
    attention_layer_norm_rms_epsilon: _Positive
    attention_sliding_window: Count = 0
    attention_sliding_window_pattern: Size | list[bool] | None = None
    attention_shared_kv_layers: Count = 0
    attention_recurrent_layers: list[bool] | None = None
    attention_rope_pattern: list[bool] | None = None
    attention_temperature_scale: _Factor = 0
    attention_causal: bool = True

    rope_dimension_count: Size | None = None
    rope_freq_base: _Positive = 10000.0
    rope_freq_base_swa: _Positive = 10000.0
    rope_scale_linear: _Factor = 0  # the factor, in early files
    rope_scaling_type: Literal["none", "linear", "yarn", "longrope"] = "linear"
    rope_scaling_factor: _Factor = 0
    rope_scaling_attn_factor: _Positive = 1.0
    rope_scaling_original_context_length: Count = 0
    rope_scaling_yarn_attn_factor: _Positive | None = None
    rope_scaling_yarn_beta_fast: _Positive | None = None
    rope_scaling_yarn_beta_slow: _Positive | None = None
    rope_scaling_yarn_log_multiplier: _Factor = 0
    rope_scaling_yarn_truncate: bool | None = None

    expert_count: Count = 0
    expert_used_count: Count = 0
    expert_feed_forward_length: Count = 0
    expert_shared_count: Count = 0
    expert_shared_feed_forward_length: Count = 0
    expert_group_count: Count = 1
    expert_group_used_count: Count = 1
    expert_gating_func: Count = 0
    expert_weights_scale: _Factor = 1.0
    expert_weights_norm: bool = False
    leading_dense_block_count: Count = 0
    interleave_moe_layer_step: Size = 1

    ssm_conv_kernel: Size = 1
    ssm_state_size: Size = 1  # the channels of a key head
    ssm_group_count: Size = 1  # the key heads
    ssm_time_step_rank: Size = 1  # the value heads
    ssm_inner_size: Size = 1  # the channels of all value heads

    def __post_init__(self) -> None:
        if not self.attention_causal:
            raise ValueError("its attention is not causal, so it cannot generate text")
        if self.layers <= self.attention_shared_kv_layers:
            raise ValueError("nextn_predict_layers or shared_kv_layers is not below block_count")
        if self.ssm_inner_size % self.ssm_time_step_rank or (
            self.ssm_time_step_rank % self.ssm_group_count
        ):
            raise ValueError("ssm.inner_size, time_step_rank and group_count do not fit together")
        for field, value in msgspec.structs.asdict(self).items():
            if isinstance(value, list) and len(value) < self.block_count:
                raise ValueError(f"{_key(field)} needs an entry for each block")

    @property
    def layers(self) -> int:
        return self.block_count - self.nextn_predict_layers

    @property
    def ssm_keys(self) -> int:
        """The channels of Q and K together."""
        return 2 * self.ssm_group_count * self.ssm_state_size

    def is_sliding(self, block: int, period: int = 6) -> bool:
        pattern = self.attention_sliding_window_pattern or period
        is_sliding = pattern[block] if isinstance(pattern, list) else (block + 1) % pattern
        return bool(is_sliding and self.attention_sliding_window)

    def head_dim(self, block: int) -> int:
        if self.attention_key_length_swa and self.is_sliding(block):
            return self.attention_key_length_swa
        whole = self.attention_key_length_mla or self.attention_key_length
        return whole or max(1, self.embedding_length // self.attention_head_count)

    def value_dim(self, block: int) -> int:
        of_mla = self.attention_value_length_mla or self.attention_value_length
        return of_mla if of_mla and self.attention_kv_lora_rank else self.head_dim(block)

    def kv_heads(self, block: int) -> int:
        return _of_block(self.attention_head_count_kv or self.attention_head_count, block)

    def mlp_size(self, block: int) -> int:
        return _of_block(self.feed_forward_length, block)


def _of_block(value: int | list[int], block: int) -> int:
    return value[block] if isinstance(value, list) else value


def read_hparams(model: GgufModel, architecture: str) -> Hparams:
    given = {}
    for field in msgspec.structs.fields(Hparams):
        if (key := f"{architecture}.{field.encode_name}") in model.metadata or field.required:
            given[field.name] = model.get(key, field.type)
    try:
        return Hparams(**given)
    except ValueError as error:
        raise InputError(f"{model.path}: {error}") from None
