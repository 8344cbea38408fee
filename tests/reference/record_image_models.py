"""Has transformers save a tiny random model of each family that takes images, with its logits.

From the project's root, in an environment with torch, transformers 5.27, Pillow and ml-dtypes:

    python -m tests.reference.record_image_models [NAME ...]
"""

import copy
import json
import shutil
import sys

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.pictures import BEGIN_IMAGE, END_IMAGE, IMAGE, IMAGE_MODELS, ODD_SIZES, SIZES, picture
from tests.reference.qwen_mtp import QwenMtp
from tests.reference.record_families import COMMON, HIDDEN, random_tensor, top
from tests.reference.record_newer_families import GEMMA3, GEMMA4, HYBRID, load, randomize
from tests.tiny import VOCAB_SIZE

TOWER = {"hidden_size": 24, "intermediate_size": 22, "patch_size": 2}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
QWEN = TOWER | {
    "depth": 3,
    "num_heads": 2,
    "out_hidden_size": HIDDEN,
    "num_position_embeddings": 25,
}
QWEN_SIZES = {"size": {"shortest_edge": 64, "longest_edge": 640}, "patch_size": 2}
GEMMA4_TOWER = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8}
GEMMA4_TOWER |= {"num_key_value_heads": 1, "position_embedding_size": 210}
GEMMA4_IDS = {"boi_token_id": BEGIN_IMAGE, "eoi_token_id": END_IMAGE}
GEMMA4_SIZES = {"max_soft_tokens": 70, "patch_size": 2}
PER_LAYER = {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": VOCAB_SIZE}


def mrope(*sections, **others):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    return {"rope_parameters": rope | others}


# By name: the settings of the text model, the encoder, the whole, and the image processor.
MODELS = {
    "idefics3": (
        {"model_type": "llama"},
        SIGLIP,
        {"scale_factor": 2, "pad_token_id": 256},
        Idefics3ImageProcessorPil(size={"longest_edge": 40}, max_image_size={"longest_edge": 16}),
    ),
    "qwen3_5": (
        HYBRID | mrope(3, 2, 1, partial_rotary_factor=0.5),
        QWEN,
        {},
        Qwen2VLImageProcessorPil(**QWEN_SIZES),
    ),
    "qwen3_vl": (
        {"head_dim": 12, "num_hidden_layers": 3} | mrope(2, 2, 2),
        QWEN | {"deepstack_visual_indexes": [0, 1]},
        {},
        Qwen2VLImageProcessorPil(**QWEN_SIZES),
    ),
    "qwen3_vl_moe": (
        {"head_dim": 12, "num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 10}
        | mrope(2, 2, 2),
        QWEN | {"depth": 1, "deepstack_visual_indexes": [0]},
        {},
        Qwen2VLImageProcessorPil(**QWEN_SIZES),
    ),
    "gemma3": (
        GEMMA3,
        SIGLIP | {"image_size": 20, "vision_use_head": False},
        {"mm_tokens_per_image": 25, "boi_token_index": BEGIN_IMAGE, "eoi_token_index": END_IMAGE},
        Gemma3ImageProcessorPil(size={"height": 20, "width": 20}),
    ),
    "gemma4-clipped": (
        GEMMA4 | PER_LAYER,
        GEMMA4_TOWER | {"use_clipped_linears": True},
        GEMMA4_IDS,
        Gemma4ImageProcessorPil(**GEMMA4_SIZES),
    ),
    "gemma4-bidirectional": (
        GEMMA4 | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        GEMMA4_TOWER | {"standardize": True},
        GEMMA4_IDS,
        Gemma4ImageProcessorPil(**GEMMA4_SIZES),
    ),
    # Its own processor needs torchvision. That merges 3x3 patches, which gives these larger ones.
    "gemma4_unified": (
        GEMMA4,
        {"patch_size": 2, "mm_embed_dim": 22, "output_proj_dims": 22, "mm_posemb_size": 70},
        GEMMA4_IDS,
        Gemma4ImageProcessorPil(max_soft_tokens=70, patch_size=6, pooling_kernel_size=1),
    ),
}


def randomize_encoder(model):
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.weight.copy_(random_tensor("norm", module.weight.shape))
        elif isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
            module.weight.copy_((torch.randn(module.weight.shape) / 4).bfloat16())
    for name, value in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            value.copy_((torch.rand(()) + 1).bfloat16() * (1 if name.endswith("max") else -1))
        elif name.endswith(("std_bias", "std_scale")):
            value.copy_(random_tensor("norm", value.shape))


def tile_tokens(model, inputs):
    """How many each of an image's tiles has."""
    if "image_grid_thw" in inputs:
        return [int(inputs["image_grid_thw"].prod()) // 4]
    if "num_soft_tokens_per_image" in inputs:
        return [int(inputs["num_soft_tokens_per_image"][0])]
    if "pixel_attention_mask" in inputs:
        return [16] * inputs["pixel_values"].shape[1]
    return [model.config.mm_tokens_per_image]


def mtp_logits(model, inputs, folder):
    """The head gets each next token's embedding, images included, at the target's positions."""
    text, seen = model.model.language_model, {}
    randomize(head := QwenMtp(text))
    head.save_into(folder)
    text.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True)
    hidden = model.model(**inputs).last_hidden_state
    embeddings, hidden, positions = (
        seen["inputs_embeds"][:, 1:],
        hidden[:, :-1],
        seen["position_ids"],
    )
    first = head(embeddings, hidden, positions[..., :-1])
    # The test forces the prompt's last token, so that is the first draft too.
    embeddings, hidden = (
        torch.cat([embeddings, embeddings[:, -1:]], 1),
        torch.cat([hidden, first[:, -1:]], 1),
    )
    second = head(embeddings, hidden, positions)[:, -1:]
    return top(model.lm_head(first), "draft") | top(model.lm_head(second), "second")


def record(name):
    text, tower, whole, processor = copy.deepcopy(MODELS[name])
    model_type, folder = name.partition("-")[0], IMAGE_MODELS / name
    whole |= {"image_token_index" if model_type == "gemma3" else "image_token_id": IMAGE}
    config = AutoConfig.for_model(
        model_type, text_config=COMMON | text, vision_config=tower, **whole
    )
    randomize(model := AutoModelForImageTextToText.from_config(config))
    randomize_encoder(model)
    shutil.rmtree(folder, ignore_errors=True)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    (folder / "preprocessor_config.json").write_text(processor.to_json_string())
    model = load(folder, AutoModelForImageTextToText)

    def process(*images):
        nested = [list(images)] if model_type == "idefics3" else list(images)
        return dict(processor(nested, return_tensors="pt", input_data_format="channels_last"))

    images, token_ids = [picture(*size, seed) for seed, size in enumerate(SIZES)], []
    for image in images:
        token_ids += torch.randint(128, (9,)).tolist()
        for count in tile_tokens(model, process(image)):
            token_ids += [BEGIN_IMAGE, *[IMAGE] * count, END_IMAGE]
    token_ids = torch.tensor([token_ids + torch.randint(128, (30,)).tolist()])
    inputs = process(*images) | {"input_ids": token_ids}
    for unused in ("num_soft_tokens_per_image", "num_crops"):
        inputs.pop(unused, None)
    if model_type != "idefics3":
        kinds = "token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"
        inputs[kinds] = (token_ids == IMAGE).long()
    if model_type == "gemma4_unified":
        # Its forward() masks full attention otherwise than generate(), which is what users run.
        embeddings, positions = (
            model.get_input_embeddings()(token_ids),
            torch.arange(token_ids.numel()),
        )
        masks = model.config, embeddings, None, None, positions[None], inputs[kinds]
        inputs["attention_mask"] = model.create_masks_for_generate(*masks)
    arrays = {"token_ids": token_ids[0].int().numpy()} | top(model(**inputs).logits, "causal")
    if name == "qwen3_5":
        arrays |= mtp_logits(model, inputs, folder)
    counts = [tile_tokens(model, process(picture(*size))) for size in ODD_SIZES]
    np.savez_compressed(folder / "expected.npz", **arrays, odd_sizes=json.dumps(counts))


if __name__ == "__main__":
    with torch.no_grad():
        for each in sys.argv[1:] or MODELS:
            torch.manual_seed(0)
            record(each)
