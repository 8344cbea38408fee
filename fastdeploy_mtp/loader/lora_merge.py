"""Matches an adapter's tensors to its base's. They are merged later, as the layers read them."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.gguf.files import is_gguf
from fastdeploy_mtp.formats.lora_adapter import Factors, LoraAdapter
from fastdeploy_mtp.formats.merged_tensor import MergedTensor
from fastdeploy_mtp.formats.model_folder import read_config
from fastdeploy_mtp.formats.stored_tensor import StoredTensor
from fastdeploy_mtp.formats.tensor_layout import Tensors, encoder_of, text_model_of
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.vocabulary import EMBEDDING, LM_HEAD

_ENCODER = re.compile(
    r"(model\.)?(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector|connector)\."
)
_TABLES = (EMBEDDING, LM_HEAD)


@dataclass
class _Change:
    """What the adapter does to one of the tensors that the layers read."""

    of_base: StoredTensor | None = None
    copy: StoredTensor | None = None
    factors: Factors | None = None
    bias: tuple[StoredTensor, float] | None = None
    token_rows: tuple[StoredTensor, list[int]] | None = None

    @property
    def is_computed(self) -> bool:
        return bool(self.factors or self.bias or self.token_rows)


def merge_adapter(
    adapter: LoraAdapter, base: Checkpoint, config: ModelConfig, may_change_nothing: bool = False
) -> tuple[Checkpoint, ModelConfig]:
    """`config` has the adapter's vocabulary. The one returned may have its tables untied."""
    # A GGUF file holds only the language model, and does not say whether there was more.
    may_have_encoder = is_gguf(base.folder) or "text_config" in read_config(base.folder)

    def parts(name: str, tensor: StoredTensor) -> Tensors:
        """Its rows are shared out among projections as those of the base's tensor are."""
        if may_have_encoder and _ENCODER.match(name):
            return {}
        return config.tensor_layout.apply(text_model_of({name: tensor}))

    tables = _TABLES if config.tie_word_embeddings else ()
    changes, tensors = _find_changes(adapter, base, parts, tables), dict(base.tensors)
    if not changes and not may_change_nothing:
        raise InputError(f"the adapter in {adapter.folder} changes nothing in the language model")
    sources = {name: name for name in tensors}
    if config.tie_word_embeddings and changes.keys() & _TABLES:
        stored = next((name for name in _TABLES if name in tensors), EMBEDDING)
        sources |= {name: stored for name in _TABLES if name not in tensors}
        embedding, head = changes[EMBEDDING], changes[LM_HEAD]
        if _stores_two_tables(base) or not _share(embedding, head, adapter):
            config = replace(config, tie_word_embeddings=False)
        elif embedding.is_computed or embedding.copy:
            del changes[LM_HEAD]
            _remove(tensors, LM_HEAD)
    for name, change in changes.items():
        _remove(tensors, name)
        tensors[name] = _merge(sources.get(name, name), change, base, config)
    for name in _TABLES:
        if name in tensors and adapter.vocab_size not in (None, tensors[name].shape[0]):
            raise InputError(
                f"the adapter in {adapter.folder} has a vocabulary of {adapter.vocab_size}, but "
                f"{tensors[name]} has {tensors[name].shape[0]} rows. Save both tables with it"
            )
    return replace(base.select(lambda _: False), tensors=tensors), config


def merge_into_encoder(
    adapter: LoraAdapter, base: Checkpoint, pattern: str, config: ModelConfig
) -> Checkpoint:
    """`base` has an image encoder's tensors, whose names begin with the pattern."""
    tensors = dict(base.tensors)
    changes = _find_changes(adapter, base, lambda name, each: encoder_of({name: each}, pattern))
    for name, change in changes.items():
        _remove(tensors, name)
        tensors[name] = _merge(name, change, base, config)
    return replace(base.select(lambda _: False), tensors=tensors)


def _stores_two_tables(base: Checkpoint) -> bool:
    """Some checkpoints do, though their config ties them."""
    first_rows = [base.tensors[name].read(1) for name in _TABLES if name in base.tensors]
    return len(first_rows) == 2 and not np.array_equal(first_rows[0], first_rows[1])


def _share(embedding: _Change, head: _Change, adapter: LoraAdapter) -> bool:
    """Gives each of two tied tables what reaches it from the other. Are they still one?"""
    embedding.of_base = embedding.of_base or head.of_base
    head.of_base = head.of_base or embedding.of_base
    head.token_rows = head.token_rows or embedding.token_rows
    if adapter.config.ensure_weight_tying and embedding.copy:
        return True
    # PEFT otherwise adapts or copies one without the other.
    token_ids = [each.token_rows and each.token_rows[1] for each in (embedding, head)]
    is_apart = any(each.factors or each.copy for each in (embedding, head))
    return token_ids[0] == token_ids[1] and not is_apart


def _remove(tensors: dict[str, StoredTensor], name: str) -> None:
    """With its FP8 scales."""
    for each in (name, f"{name}_scale", f"{name}_scale_inv"):
        tensors.pop(each, None)


def _find_changes(
    adapter: LoraAdapter,
    base: Checkpoint,
    own_parts: Callable[[str, StoredTensor], Tensors],
    tied_tables: Sequence[str] = (),
) -> defaultdict[str, _Change]:
    def parts(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
        for part, rows in own_parts(name, tensor).items():
            if part not in base.tensors and part not in tied_tables:
                raise InputError(f"{tensor} is for {name}, which the base in {base.folder} lacks")
            yield part, rows

    changes: defaultdict[str, _Change] = defaultdict(_Change)
    for name, tensor in adapter.of_base.items():
        for part, rows in parts(name, tensor):
            changes[part].of_base = rows
    for name, tensor in adapter.copies.items():
        for part, rows in parts(name, tensor):
            changes[part].copy = rows
    for name, factors in adapter.factors.items():
        magnitudes = dict(parts(name, factors.magnitude)) if factors.magnitude else {}
        for part, rows in parts(name, factors.b):
            changes[part].factors = replace(factors, b=rows, magnitude=magnitudes.get(part))
    for name, (tensor, scale) in adapter.biases.items():
        for part, rows in parts(name, tensor):
            changes[part].bias = rows, scale
    for name, (tensor, token_ids) in adapter.token_rows.items():
        for part, rows in parts(name, tensor):
            changes[part].token_rows = rows, token_ids
    return changes


def _merge(name: str, change: _Change, base: Checkpoint, config: ModelConfig) -> StoredTensor:
    if name not in base.tensors:
        raise InputError(f"the weights in {base.folder} lack the tensor {name}")
    tensor = base.tensors[name]
    shape = tensor.shape
    if whole := change.copy or change.of_base:
        if name in _TABLES:
            shape = (config.vocab_size, *shape[1:])
        _check_shape(whole, shape, tensor)
    if not change.is_computed:
        return whole or tensor
    if change.factors:
        a, path = change.factors.a, change.factors.a.path
        if len(shape) != 2:
            raise InputError(f"{a} is for {tensor}, but only LoRA on a matrix is supported")
        _check_shape(a, (a.shape[0], shape[1]), tensor)
        _check_shape(change.factors.b, (shape[0], a.shape[0]), tensor)
    if change.bias:
        _check_shape(change.bias[0], shape, tensor)
        path = change.bias[0].path
    if change.token_rows:
        rows, token_ids = change.token_rows
        _check_shape(rows, (len(token_ids), *shape[1:]), tensor)
        if max(token_ids) >= shape[0]:
            raise InputError(f"trainable_token_indices has {max(token_ids)}, which {tensor} lacks")
        path = rows.path
    read = functools.partial(base.weight if len(shape) == 2 else base.tensor, name, *shape)
    return MergedTensor(
        name,
        path,
        0,
        "F32",
        shape,
        read_base=whole.read if whole else read,
        is_base_quantized=tensor.is_quantized,
        factors=change.factors,
        bias=change.bias,
        token_rows=change.token_rows,
    )


def _check_shape(tensor: StoredTensor, shape: tuple[int, ...], of_base: StoredTensor) -> None:
    if tensor.shape != shape:
        order = -1 if tensor.is_column_major else 1
        raise InputError(
            f"{tensor} has shape {list(tensor.shape[::order])}, but {of_base} needs "
            f"{list(shape[::order])}. Is this the adapter's base?"
        )
