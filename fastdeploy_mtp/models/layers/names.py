"""The names that transformers gives to the tensors of a decoder layer."""

import re


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}"


def layer_of(tensor_name: str, num_layers: int) -> int | None:
    found = re.match(r"model\.layers\.([0-9]{1,9})\.", tensor_name)
    return int(found[1]) if found and int(found[1]) < num_layers else None
