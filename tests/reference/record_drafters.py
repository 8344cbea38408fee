"""Has the drafters' own libraries save tiny random EAGLE-3 and DFlash drafters, with their logits.

From the project's root, in an environment with torch, transformers, speculators 0.9, dflash 0.1
and ml-dtypes, and with a checkout of SafeAILab/EAGLE:

    PYTHONPATH=EAGLE/eagle/model python -m tests.reference.record_drafters
"""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import cnets
import dflash.model as zlab
import numpy as np
import torch
from configs import EConfig
from safetensors.torch import save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig, AutoModelForCausalLM

from tests.drafters import DEPTH, DRAFTERS, FORCED, LENGTHS, PROMPT, write_target
from tests.tiny import VOCAB_SIZE

LAYER = {"hidden_size": 72, "intermediate_size": 26, "vocab_size": VOCAB_SIZE}
LAYER |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 36}
LAYER |= {"num_hidden_layers": 1, "rms_norm_eps": 1e-5, "max_position_embeddings": 128}
WINDOWED = {"sliding_window": 6, "use_sliding_window": True}
KEPT = torch.arange(1, VOCAB_SIZE, 3)  # a draft vocabulary
MASK, BLOCK = 256, 5
NOT_SAVED = ("verifier_", "embed_tokens")


def randomize(drafter, has_draft_vocabulary=True):
    for name, value in drafter.named_parameters():
        scale = 0.2 if value.ndim == 1 or "embed" in name else value.shape[1] ** -0.5
        value.copy_((scale * torch.randn(value.shape) + (value.ndim == 1)).bfloat16())
    if has_draft_vocabulary:
        drafter.d2t.copy_(KEPT - torch.arange(len(KEPT)))
    return drafter.eval()


def weights(drafter, left_out=NOT_SAVED):
    tensors = drafter.state_dict()
    for name, value in list(tensors.items()):
        tensors[name] = value.bfloat16() if value.is_floating_point() else value
        if name.startswith(left_out):
            del tensors[name]
    return tensors


def states(target, length, entering):
    outputs = target(torch.tensor([PROMPT[:length]]), output_hidden_states=True).hidden_states
    return torch.cat([outputs[layer] for layer in entering], -1)


def by_speculators(kind, config_class, layer, **options):
    proposal = GreedyTokenProposalConfig(speculative_tokens=DEPTH)
    common = SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[proposal],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
    )
    layer = AutoConfig.for_model(**LAYER | layer, attn_implementation="eager")
    return config_class(
        transformer_layer_config=layer,
        draft_vocab_size=len(KEPT),
        speculators_config=common,
        **options,
    )


def eagle3(target, folder):
    settings = LAYER | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    settings |= {"draft_vocab_size": len(KEPT), "pad_token_id": 0}
    (config := EConfig(**settings)).rope_scaling = None
    config.rope_theta = 10000.0
    head = randomize(cnets.Model(config))
    head.embed_tokens = target.model.embed_tokens
    (folder / "config.json").write_text(json.dumps(settings))
    torch.save(weights(head), folder / "pytorch_model.bin")
    for length in LENGTHS:
        hidden, token_ids = head.fc(states(target, length, (2, 4, 5))), PROMPT[1:length]
        for _ in range(DEPTH):
            token_ids = [*token_ids, FORCED]
            last = head(hidden, torch.tensor([token_ids]))[:, -1:]
            hidden = torch.cat([hidden, last], 1)
            yield head.lm_head(head.norm(last))[0, 0]


def eagle3_by_speculators(layer, **options):
    def record(target, folder):
        entering = options["eagle_aux_hidden_state_layer_ids"]
        config = by_speculators("eagle3", Eagle3SpeculatorConfig, layer, **options)
        head, found = randomize(Eagle3DraftModel(config)), []
        config.save_pretrained(folder)
        (folder / "config.py").unlink()  # a copy of the library's source
        save_file(weights(head, "verifier_"), folder / "model.safetensors")
        head.lm_head.register_forward_hook(lambda _, __, logits: found.append(logits[0]))
        for length in LENGTHS:
            token_ids = torch.tensor([PROMPT[1:length] + [FORCED] * DEPTH])
            hidden = torch.nn.functional.pad(states(target, length, entering), (0, 0, 0, DEPTH - 1))
            head(hidden, token_ids, torch.zeros_like(token_ids), ttt_steps=DEPTH)
            yield from (each[length - 1] for each in found[-DEPTH:])

    return record


def dflash(target, folder, scale=1.0, **options):
    own = {"block_size": BLOCK, "num_target_layers": 8, "architectures": ["DFlashDraftModel"]}
    own["dflash_config"] = {"mask_token_id": MASK, "target_layer_ids": [0, 3, 6]}
    own["dflash_config"]["input_embedding_scale"] = scale
    config = AutoConfig.for_model("qwen3", **LAYER | {"num_hidden_layers": 2}, **own, **options)
    drafter = randomize(zlab.DFlashDraftModel(config), has_draft_vocabulary=False)
    config.save_pretrained(folder)
    save_file(weights(drafter), folder / "model.safetensors")
    block = scale * target.model.embed_tokens(torch.tensor([[FORCED] + [MASK] * (BLOCK - 1)]))
    for length in LENGTHS:
        outputs = target(torch.tensor([PROMPT[:length]]), output_hidden_states=True).hidden_states
        context = zlab.extract_context_feature(outputs, drafter.target_layer_ids)
        positions = torch.arange(length + BLOCK)[None]
        hidden = drafter(position_ids=positions, noise_embedding=block, target_hidden=context)
        yield from drafter.compute_logits(hidden, target.lm_head)[0]


def dflash_by_speculators(target, folder):
    layer = {"model_type": "qwen3", "num_hidden_layers": 2, **WINDOWED}
    layer["layer_types"] = ["sliding_attention", "full_attention"]
    own = {"block_size": BLOCK, "mask_token_id": MASK, "aux_hidden_state_layer_ids": [2, 6]}
    config = by_speculators("dflash", DFlashSpeculatorConfig, layer, **own, sample_from_anchor=True)
    drafter = randomize(DFlashDraftModel(config))
    drafter.embed_tokens = target.model.embed_tokens
    config.save_pretrained(folder)
    (folder / "config.py").unlink()
    save_file(weights(drafter), folder / "model.safetensors")
    for length in LENGTHS:
        token_ids = torch.tensor([PROMPT[:length] + [FORCED] * (BLOCK + 1)])
        hidden = torch.nn.functional.pad(states(target, length, (2, 6)), (0, 0, 0, BLOCK + 1))
        is_anchor = (torch.arange(token_ids.numel()) == length)[None]
        inputs = hidden, token_ids, is_anchor, hidden[..., :72], torch.zeros_like(token_ids)
        yield from drafter._backbone_forward(*inputs, max_anchors=1)[1][0]


RECORDERS = {
    "eagle3": eagle3,
    "eagle3-speculators": eagle3_by_speculators(
        {"model_type": "qwen3", "layer_types": ["sliding_attention"], **WINDOWED},
        eagle_aux_hidden_state_layer_ids=[1, 7],
        norm_before_residual=True,
        fc_norm=True,
        norm_output=True,
    ),
    "eagle3-norm_before_fc": eagle3_by_speculators(
        {"model_type": "llama"}, eagle_aux_hidden_state_layer_ids=[3, 1, 6], norm_before_fc=True
    ),
    "dflash": dflash,
    "dflash-scaled": functools.partial(
        dflash,
        scale=3.0,
        output_multiplier=2.0,
        final_logit_softcapping=5.0,
        layer_types=["sliding_attention", "full_attention"],
        **WINDOWED,
    ),
    "dflash-speculators": dflash_by_speculators,
}

if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        target = AutoModelForCausalLM.from_pretrained(write_target(Path(scratch)), dtype="float32")
        for name, record in RECORDERS.items():
            torch.manual_seed(0)
            shutil.rmtree(folder := DRAFTERS / name, ignore_errors=True)
            folder.mkdir(parents=True)
            logits = torch.stack(list(record(target, folder))).numpy()
            np.save(folder / "expected.npy", logits.reshape(len(LENGTHS), -1, logits.shape[-1]))
