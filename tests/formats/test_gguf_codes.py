"""GGUF files whose matrices are quantised, against the floats that `gguf` makes of them."""

import random

import gguf
import numpy as np
import pytest

from fastdeploy_mtp import InputError
from fastdeploy_mtp.backend import create_backend
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.conformance.blocks import random_blocks
from fastdeploy_mtp.loader.model_loader import ModelLoader
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.quantization.settings import BF16, WINT4
from tests.support import InProcess, all_logits, set_costs
from tests.traffic import SOLO, random_request

WIDTH, VOCAB_SIZE, TOKENS = 256, 96, list(range(3, 60))
# As in a Q4_K_M file, Q, K and V cannot form one matrix.
MIXED = {"token_embd": "Q6_K", "attn_q": "Q4_K", "attn_k": "Q4_K", "attn_v": "Q6_K"}
MIXED |= {"attn_output": "IQ4_XS", "ffn_gate": "Q5_K", "ffn_up": "Q5_K", "ffn_down": "Q5_0"}


def write_llama(path, types, as_floats=False):
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([chr(33 + index) for index in range(94)] + ["!!", "</s>"])
    writer.add_token_types([1] * (VOCAB_SIZE - 1) + [3])
    writer.add_token_merges(["! !"])
    gains = {}
    for word, name in types.items():
        kind, rows = gguf.GGMLQuantizationType[name], VOCAB_SIZE if word == "token_embd" else WIDTH
        if name == "TQ2_0":
            blocks = gguf.quantize(rng.normal(0, 2, (rows, WIDTH)).astype(np.float32), kind)
        else:
            blocks = random_blocks(rng, name, rows, WIDTH).pieces[0].array
        values, key = gguf.dequantize(blocks, kind), f"{'blk.0.' * (rows == WIDTH)}{word}.weight"
        gains[word] = np.full(WIDTH, 1 / values.std() / 16, np.float32)
        writer.add_tensor(key, *([values] if as_floats else [blocks, None, kind]))
    writer.add_tensor("blk.0.attn_norm.weight", gains["attn_q"])
    writer.add_tensor("blk.0.ffn_norm.weight", gains["ffn_up"])
    writer.add_tensor("output_norm.weight", gains["token_embd"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_codes_give_the_logits_of_their_floats_in_less_memory(tmp_path, device):
    packed = InProcess(write_llama(tmp_path / "packed.gguf", MIXED), **device)
    floats = InProcess(write_llama(tmp_path / "floats.gguf", MIXED, True), backend="portable")
    difference = all_logits(packed.runner, TOKENS) - all_logits(floats.runner, TOKENS)
    assert np.abs(difference).mean() < 0.03
    assert "Q4_K and" in packed.ready.summary and not packed.ready.warnings
    if "cpu_isa" in device:
        assert packed.runner.backend.weight_bytes < 1.15 * (tmp_path / "packed.gguf").stat().st_size


def test_other_types_are_widened_and_named(tmp_path):
    types = MIXED | {"ffn_down": "TQ2_0", "ffn_up": "Q4_K"}
    packed, floats = (InProcess(write_llama(tmp_path / f"{n}.gguf", types, n)) for n in (0, 1))
    assert (
        np.abs(all_logits(packed.runner, TOKENS) - all_logits(floats.runner, TOKENS)).mean() < 0.03
    )
    of_type, of_pair = packed.ready.warnings
    assert "TQ2_0" in of_type and "8 bits" in of_type and "gate and up" in of_pair


def test_widened_types_need_the_same_memory_at_any_precision(tmp_path):
    model = write_llama(tmp_path / "model.gguf", MIXED | {"ffn_down": "TQ2_0"})
    plan = LoadPlan(config := EngineConfig.from_options({"model": model}))
    needed = ModelLoader(plan, create_backend(config))._bytes_needed
    assert needed(WINT4) == pytest.approx(needed(BF16), rel=0.01)


def test_speculation_is_exact(tmp_path):
    model, rng = write_llama(tmp_path / "model.gguf", MIXED), random.Random(0)
    requests = [
        random_request(rng, index, [rng.choices(range(90), k=140)]) for index in range(1, 7)
    ]
    solo, busy = InProcess(model, **SOLO), InProcess(model)
    set_costs(busy, free_tokens=64)
    busy.finish(*requests)
    for request in requests:
        solo.finish(request)
        assert busy.logprobs(request.request_id) == solo.logprobs(request.request_id)
    assert sum(map(busy.accepted, range(1, 7))) > 10


def test_a_scale_that_is_nan_is_named(tmp_path):
    model = write_llama(tmp_path / "model.gguf", MIXED)
    [tensor] = [each for each in gguf.GGUFReader(model, "r+").tensors if "ffn_down" in each.name]
    tensor.data[7, :2] = 255
    with pytest.raises(InputError, match=r"ffn_down.* a scale that is NaN"):
        InProcess(model)
