"""Requests with images, made as the front end makes them but with no chat template."""

import functools

import numpy as np

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader.image_encoders import find_vision
from fastdeploy_mtp.loader.model_source import find_model
from fastdeploy_mtp.media.processor import ImageProcessor
from fastdeploy_mtp.text.tokenizer import Tokenizer
from tests.pictures import BEGIN_IMAGE, END_IMAGE, IMAGE, SIZES, picture


def processor_of(model, **options):
    config = EngineConfig(str(model), **options)
    return ImageProcessor(find_vision(find_model(config), config), Tokenizer(model))


_default_processor = functools.cache(processor_of)


def image_request(model, request_id, parts, sampling, salt=""):
    """Each part is a picture or some token ids."""
    processor, token_ids, shown = _default_processor(model), [], []
    for part in parts:
        if not hasattr(part, "resize"):
            token_ids += part
            continue
        shown.append(processor.process(part))
        for tile in shown[-1].tiles:
            count = processor._spec.num_tokens(tile.height, tile.width)
            token_ids += [BEGIN_IMAGE, *[IMAGE] * count, END_IMAGE]
    images = processor.locate(token_ids, shown, salt)
    offsets = processor.attention_mask_offset(images, len(token_ids))
    return Request(request_id, token_ids, sampling, offsets, salt, images)


def recorded_request(model):
    """The prompt whose logits transformers gave."""
    token_ids = np.load(model / "expected.npz")["token_ids"].tolist()
    text = [token for token in token_ids if token < IMAGE]
    first, second = (picture(*size, seed) for seed, size in enumerate(SIZES))
    parts = text[:9], first, text[9:18], second, text[18:]
    request = image_request(model, 0, parts, Sampling(5, num_logprobs=1))
    assert request.prompt_token_ids == token_ids
    return request
