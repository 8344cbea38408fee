"""Each family's image encoder, on a tiny model that transformers saved.

See reference/record_image_models.py.
"""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fastdeploy_mtp import InputError
from fastdeploy_mtp.ipc.messages import Sampling
from fastdeploy_mtp.loader import model_loader
from fastdeploy_mtp.quantization.settings import BF16
from fastdeploy_mtp.worker.scoring import logits_in_parts, prefill
from tests.image_requests import image_request, processor_of, recorded_request
from tests.oracles import tolerance, watch_head_logits
from tests.pictures import IMAGE, IMAGE_MODELS, ODD_SIZES, copy_image_model, picture
from tests.support import InProcess, edit_json, fixed_drafts

FAMILIES = sorted(each.name for each in IMAGE_MODELS.iterdir())
PLAIN = {"speculative_config": {"method": "none"}}


@pytest.fixture
def model(tmp_path, family):
    return copy_image_model(tmp_path, family)


def errors(model, **options):
    runner, expected = InProcess(model, **PLAIN, **options).runner, np.load(model / "expected.npz")
    given = recorded_request(model)
    states = prefill(runner, given.prompt_token_ids, 0, given.attention_mask_offset, given.images)
    logits = np.concatenate(list(logits_in_parts(runner, states)))
    ours = np.take_along_axis(logits, expected["causal_columns"].astype(int), axis=1)
    return np.abs(ours - expected["causal_logits"])


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(model, device):
    assert errors(model, **device, max_num_batched_tokens=75).max() < 3 * tolerance(device)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_in_wint8(model):
    """The tiny models differ thirtyfold in what rounding costs them, so each sets its own bound.

    The kernels round the activations too, which doubles the variance.
    """
    found = np.median(errors(model, quantization="wint8"))
    tensors = load_file(path := model / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and "conv1d" not in name:
            rows = tensor.astype(np.float32).reshape(len(tensor), -1)
            steps = np.abs(rows).max(axis=1, keepdims=True) / 127
            tensors[name] = (np.round(rows / steps) * steps).reshape(tensor.shape)
    save_file(tensors, path)
    assert found < 2 * np.median(errors(model, backend="portable"))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4-clipped"])
@pytest.mark.slow
def test_logits_on_cuda(model, unchecked):
    assert (
        np.median(
            errors(model, backend="cuda", max_num_batched_tokens=75, num_gpu_blocks_override=4)
        )
        < 0.02
    )


@pytest.mark.parametrize("family", ["gemma4-bidirectional"])
def test_the_two_kinds_of_layer_differ_in_a_context_within_the_window(model):
    config = json.loads((model / "config.json").read_text())
    edit_json(model / "config.json", text_config=config["text_config"] | {"sliding_window": 300})
    assert (errors(model, max_model_len=250) == errors(model, max_model_len=400)).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_odd_sizes_get_as_many_tokens_as_in_transformers(model):
    spec = processor_of(model)._spec
    expected = json.loads(str(np.load(model / "expected.npz")["odd_sizes"]))
    for size, counts in zip(ODD_SIZES, expected, strict=True):
        tiles, text = spec.prepare(picture(*size))
        found = [spec.num_tokens(tile.height, tile.width) for tile in tiles]
        # For a very wide image, transformers lets Qwen's limit be passed.
        assert found == [min(each, spec.max_tokens) for each in counts]
        assert text.count(IMAGE) == sum(found)


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_draft_logits(model, monkeypatch):
    """The head reads the images too, at their positions. A later pass makes the second draft."""
    monkeypatch.setattr(model_loader, "HEAD_PRECISION", BF16)
    engine = InProcess(
        model, backend="portable", speculative_config=fixed_drafts(2), max_num_batched_tokens=20
    )
    expected, whole = np.load(model / "expected.npz"), recorded_request(model)
    found, token_ids = watch_head_logits(engine), whole.prompt_token_ids
    row = len(token_ids) - 2
    whole.prompt_token_ids = token_ids[:-1]
    whole.sampling = Sampling(4, logit_bias={token_ids[-1]: 100.0})
    engine.finish(whole)
    assert (
        np.abs(found[0][expected["draft_columns"][row]] - expected["draft_logits"][row]).max()
        < 3e-4
    )
    assert (
        np.abs(found[1][expected["second_columns"][0]] - expected["second_logits"][0]).max() < 3e-4
    )


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4-bidirectional"])
def test_text_is_the_same_without_the_encoder(model):
    engines = InProcess(model), InProcess(model, limit_mm_per_prompt={"image": 0})
    for engine in engines:
        engine.finish(image_request(model, 0, [range(60)], Sampling(20, num_logprobs=1)))
    assert engines[0].logprobs(0) == engines[1].logprobs(0)
    assert [each.ready.takes_images for each in engines] == [True, False]
    assert engines[1].runner.backend.weight_bytes < engines[0].runner.backend.weight_bytes


@pytest.mark.parametrize("family", ["gemma3"])
def test_a_folder_that_lacks_a_part_serves_text_and_says_so(model):
    tensors = load_file(path := model / "model.safetensors")
    del tensors["multi_modal_projector.mm_soft_emb_norm.weight"]
    save_file(tensors, path)
    with pytest.raises(InputError, match=r"mm_soft_emb_norm.*limit-mm-per-prompt"):
        InProcess(model)
    save_file({name: each for name, each in tensors.items() if "language" in name}, path)
    ready = InProcess(model).ready
    assert not ready.takes_images and "lacks the image encoder's weights" in ready.warnings[0]
    (model / "preprocessor_config.json").unlink()
    assert "lacks preprocessor_config.json" in InProcess(model).ready.warnings[0]


@pytest.mark.parametrize(
    "family,overrides,message",
    [
        ("qwen3_5", {"max_pixel": 100}, "Did you mean 'max_pixels'"),
        ("qwen3_5", {"max_pixels": 0}, "max_pixels"),
        ("qwen3_5", {"min_pixels": 1 << 20}, "min_pixels is above max_pixels"),
        ("gemma3", {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("gemma4-clipped", {"max_soft_tokens": 71}, "max_soft_tokens"),
        ("idefics3", {"max_image_size": {"longest_edge": 8}}, "max_image_size must be"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(model, overrides, message):
    with pytest.raises(InputError, match=message):
        processor_of(model, mm_processor_kwargs=overrides)


@pytest.mark.parametrize("family", ["gemma4-bidirectional"])
def test_a_step_too_small_for_any_image_is_refused_at_the_start(model):
    with pytest.raises(InputError, match=r"70 tokens .* Raise max_num_batched_tokens"):
        processor_of(model, max_num_batched_tokens=69)


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_qwen_keeps_a_photo_to_4096_tokens_unless_told_otherwise(model):
    edit_json(model / "preprocessor_config.json", size={"longest_edge": 1 << 24})
    photo = picture(400, 400)
    assert processor_of(model).process(photo).tiles[0].size == (256, 256)
    for overrides in ({"max_pixels": 1 << 20}, {"size": {"longest_edge": 1 << 20}}):
        larger = processor_of(model, mm_processor_kwargs=overrides)
        assert larger.process(photo).tiles[0].size == (400, 400)


@pytest.mark.parametrize("family", ["gemma3"])
def test_an_adapter_changes_the_encoder_too(model, tmp_path):
    name, rng = "vision_tower.encoder.layers.0.self_attn.v_proj", np.random.default_rng(0)
    a, b = (rng.normal(0, 0.3, shape).astype(np.float32) for shape in ((2, 24), (24, 2)))
    (adapter := tmp_path / "adapter").mkdir()
    stored = f"base_model.model.model.{name}"
    factors = {f"{stored}.lora_A.weight": a, f"{stored}.lora_B.weight": b}
    save_file(factors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(model)}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))

    def answer(folder):
        (engine := InProcess(folder, **PLAIN)).finish(recorded_request(model))
        return engine.logprobs(0)

    of_base, adapted = answer(model), answer(adapter)
    tensors = load_file(model / "model.safetensors")
    tensors[f"{name}.weight"] = tensors[f"{name}.weight"].astype(np.float32) + b @ a
    save_file(tensors, model / "model.safetensors")
    assert of_base != adapted == answer(model)
