"""Has each format's own library pack a tiny model, and records the logits of what it unpacks.

From the project's root, in an environment with torch, transformers 5.27, ml-dtypes and
compressed-tensors. autoawq 0.2.9 and auto-gptq 0.7.1 are needed too, without their dependencies:

    python -m tests.reference.record_quantized
"""

import importlib
import importlib.util
import json
import shutil
import sys
import types

import numpy as np
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny
from tests.reference.record_families import COMMON, random_tensor, top

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 16}
GPTQ = {"quant_method": "gptq", "group_size": 32, "sym": False}
BY_AUTO_LIBRARY = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
    "gptq-desc_act": GPTQ | {"bits": 4, "group_size": 64, "desc_act": True},
    "gptq-8bit": GPTQ | {"bits": 8, "group_size": -1},
}
GROUPS = {"type": "int", "strategy": "group", "group_size": 32}
COMPRESSED = {
    "w4a16": GROUPS | {"num_bits": 4},
    "w4a16-asymmetric": GROUPS | {"num_bits": 4, "group_size": 16, "symmetric": False},
    "w8a16": GROUPS | {"num_bits": 8},
    "w8a8": {"type": "int", "num_bits": 8, "strategy": "channel"},
    "fp8": {"type": "float", "num_bits": 8, "strategy": "channel"},
}


def import_alone(name):
    """The packages' own __init__ files want an older transformers."""
    parts = name.split(".")
    [root] = importlib.util.find_spec(parts[0]).submodule_search_locations
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(
            ".".join(parts[:depth]), types.ModuleType(parts[depth - 1])
        )
        package.__path__ = ["/".join([root, *parts[1:depth]])]
    return importlib.import_module(name)


AWQ = import_alone("awq.modules.linear.gemm")
AUTO_GPTQ = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")


def random_model(model_type="llama"):
    config = AutoConfig.for_model(model_type, **COMMON | SIZES, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config)
    for key, value in model.named_parameters():
        value.copy_(random_tensor(key, value.shape))
    return model


def pack_linear(linear, settings):
    """Returns the library's tensors, and gives `linear` the weights that they stand for."""
    (outputs, inputs), bits = linear.weight.shape, settings["bits"]
    size = inputs if settings["group_size"] < 0 else settings["group_size"]
    groups = (torch.randperm(inputs) if settings.get("desc_act") else torch.arange(inputs)) // size
    shape = outputs, int(groups.max()) + 1
    scales = ((1 + torch.rand(shape)) * 3 / inputs**0.5 / 2**bits).half().float()
    zeros = (2 ** (bits - 1) + torch.randint(-2, 3, shape)).float()
    codes = (linear.weight / scales[:, groups] + zeros[:, groups]).round().clip(0, 2**bits - 1)
    linear.weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
    if settings["quant_method"] == "awq":
        arguments = {"scales": scales.T.contiguous(), "zeros": zeros.T.contiguous()}
        packed = AWQ.WQLinear_GEMM.from_linear(linear, bits, size, **arguments)
        weight = AWQ.dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), bits, size
        )
    else:
        packed = AUTO_GPTQ.QuantLinear(
            bits, size, inputs, outputs, True, weight_dtype=torch.float32
        )
        packed.pack(linear, scales, zeros, groups.int())
        weight = packed(torch.eye(inputs))
    linear.weight.copy_(weight.T)
    tensors = packed.state_dict()
    return {key: each.half() if each.is_floating_point() else each for key, each in tensors.items()}


def save_packed(name, folder):
    model = random_model("phi3" if name == "awq" else "llama")  # Phi's projections are fused.
    tensors = {key: value.bfloat16() for key, value in model.named_parameters()}
    for key, module in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, torch.nn.Linear):
            del tensors[f"{key}.weight"]
            packed = pack_linear(module, BY_AUTO_LIBRARY[name])
            tensors |= {f"{key}.{word}": each.contiguous() for word, each in packed.items()}
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_diff_dict() | {"quantization_config": BY_AUTO_LIBRARY[name]}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return model


def save_compressed(name, folder):
    model, group = random_model().bfloat16(), {"targets": ["Linear"], "weights": COMPRESSED[name]}
    if name == "w8a8":
        group["input_activations"] = COMPRESSED[name] | {"strategy": "token", "dynamic": True}
    # V stays as it is, so that Q, K and V cannot form one matrix.
    config = QuantizationConfig(config_groups={"all": group}, ignore=["lm_head", "re:.*v_proj"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            groups = module.weight.view(*module.weight_scale.shape, -1)
            scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
            module.weight_scale.copy_(scales)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    (folder / "generation_config.json").unlink()
    # Unpacked as floats, the weights are not rounded to the type of their scales.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for key, value in model.named_parameters():
        value.data = value.float() if key.endswith("_scale") else value.data
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    for module in model.modules():
        module.quantization_enabled = False  # We round activations in our own way.
    return model


@torch.no_grad()
def main():
    for name in [*BY_AUTO_LIBRARY, *COMPRESSED]:
        torch.manual_seed(0)
        shutil.rmtree(folder := tiny.REFERENCE / "quantized" / name, ignore_errors=True)
        model = (save_compressed if name in COMPRESSED else save_packed)(name, folder)
        token_ids = torch.randint(256, (1, 40))
        arrays = top(model.eval()(token_ids).logits, "causal")
        np.savez_compressed(folder / "expected.npz", token_ids=token_ids[0].int().numpy(), **arrays)


if __name__ == "__main__":
    main()
