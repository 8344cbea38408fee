"""Gives every family's stored tensors the same form: one name for each projection of each expert.

Nothing is read or copied. A part of a stacked or fused tensor is a view of its place in the file.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.stored_tensor import DTYPES, StoredTensor

Tensors = Mapping[str, StoredTensor]

_TEXT_ROOT = re.compile(r"(?:model\.)?(?:language|text)_model\.(?:model\.)?(?P<rest>.*)")
# transformers has saved the same tensors under several names.
_ENCODER_SPELLINGS = {
    r"^model\.": "",
    r"^vision_tower\.vision_model\.": "vision_tower.",
    r"^(vision_embedder|embed_vision\.multimodal_embedder)\.": "embed_vision.",
}
_OUTSIDE_TEXT_ROOT = ("lm_head.", "mtp.")
_STACKED = re.compile(
    r"(?P<experts>.*\.experts)\.(?P<part>gate_up_proj|down_proj)(?:_(?P<kind>\w+))?"
)
_STACKED_KINDS = {None: "weight", "scale_inv": "weight_scale_inv", "scale": "weight_scale"}


@dataclass(frozen=True)
class Fusion:
    """Several projections in one tensor. Its rows form equal groups, each with some of them all."""

    outputs: Mapping[str, int]  # by name, in their order
    groups: int = 1

    def rows(self) -> dict[str, np.ndarray]:
        by_group = np.arange(sum(self.outputs.values())).reshape(self.groups, -1)
        ends = np.cumsum(list(self.outputs.values()))[:-1] // self.groups
        return dict(zip(self.outputs, map(np.ravel, np.split(by_group, ends, 1)), strict=True))


@dataclass(frozen=True)
class TensorLayout:
    renamed: Mapping[str, str] = field(default_factory=dict)  # patterns, and their replacements
    fused: Mapping[str, Fusion] = field(default_factory=dict)  # by the last word of the module
    unused: str | None = None  # a pattern, for what is published and never read
    experts_are_transposed: bool = False
    # If they are published both ways: the shape of a down projection that is not transposed.
    plain_expert_shape: tuple[int, int] | None = None

    def apply(self, tensors: Tensors) -> dict[str, StoredTensor]:
        shapes = {each.shape[1:] for name, each in tensors.items() if name.endswith(".down_proj")}
        if self.experts_are_transposed and self.plain_expert_shape in shapes:
            return replace(self, experts_are_transposed=False).apply(tensors)
        found = {}
        for name, tensor in tensors.items():
            if self.unused and re.match(self.unused, name):
                continue
            for pattern, replacement in self.renamed.items():
                name = re.sub(pattern, replacement, name)
            for part_name, part in self._unstack(name, tensor):
                found.update(self._unfuse(part_name, part))
        return found

    def _unstack(self, name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
        stacked = _STACKED.fullmatch(name)
        if not (stacked and tensor.shape and tensor.size and tensor.dtype in DTYPES):
            yield name, tensor
            return
        kind = _STACKED_KINDS.get(stacked["kind"], stacked["kind"])
        for index, part in enumerate(tensor.unstacked()):
            if kind == "weight" and self.experts_are_transposed:
                part = part.transposed()
            yield f"{stacked['experts']}.{index}.{stacked['part']}.{kind}", part

    def _unfuse(self, name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
        module, _, kind = name.rpartition(".")
        parent, _, word = module.rpartition(".")
        if not (fusion := self.fused.get(word)):
            return {name: tensor}
        if kind.startswith("weight_scale"):  # They stay whole, as a block may span two parts.
            return {f"{parent}.{part}.{kind}": tensor for part in fusion.outputs}
        if tensor.shape[:1] != (expected := sum(fusion.outputs.values()),):
            raise InputError(
                f"{tensor} has shape {list(tensor.shape)}; expected {expected} outputs"
            )
        return {
            f"{parent}.{part}.{kind}": tensor.with_rows(rows)
            for part, rows in fusion.rows().items()
        }


def text_model_of(tensors: Tensors) -> dict[str, StoredTensor]:
    """Of a multimodal model, only the language model, named as a text-only folder would name it."""
    rests = {name: found["rest"] for name in tensors if (found := _TEXT_ROOT.match(name))}
    if not rests:
        return dict(tensors)
    kept = {name: each for name, each in tensors.items() if name.startswith(_OUTSIDE_TEXT_ROOT)}
    for name, rest in rests.items():
        kept[rest if rest.startswith(_OUTSIDE_TEXT_ROOT) else f"model.{rest}"] = tensors[name]
    return kept


def encoder_of(tensors: Tensors, pattern: str) -> dict[str, StoredTensor]:
    """Those of an image encoder: their names, in one spelling, begin with the pattern."""
    found = {}
    for name, tensor in tensors.items():
        for spelling, replacement in _ENCODER_SPELLINGS.items():
            name = re.sub(spelling, replacement, name)
        if re.match(pattern, name):
            found[name] = tensor
    return found
