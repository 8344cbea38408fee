"""Reads a PEFT LoRA adapter's folder, and sorts its tensors by the weight that they change."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.finite import check_finite
from fastdeploy_mtp.formats.lora_config import MERGE_ADVICE, read_lora_config
from fastdeploy_mtp.formats.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from fastdeploy_mtp.formats.stored_tensor import StoredTensor

_ROOT = "base_model.model."
_LORA = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector)(?:\.weight)?"
)
_TOKENS = ".token_adapter.trainable_tokens_delta"
_WRAPPER = re.compile(
    r"\.(?:token_adapter\.)?(?P<kind>base_layer|original_module|modules_to_save)\."
)
_TABLES = ("embed_tokens", "lm_head")


@dataclass(frozen=True)
class Factors:
    """The weight gains scale * b @ a."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    magnitude: StoredTensor | None = None  # DoRA's length for each row


class LoraAdapter:
    """Its tables go by the names of the base's tensors, as PEFT saw them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, read_lora_config(folder / ADAPTER_CONFIG)
        self.factors: dict[str, Factors] = {}
        self.biases: dict[str, tuple[StoredTensor, float]] = {}  # with their scales
        self.token_rows: dict[str, tuple[StoredTensor, list[int]]] = {}
        # Whole tensors. One of the base changes a table that is tied to it, and a copy does not.
        self.of_base: dict[str, StoredTensor] = {}
        self.copies: dict[str, StoredTensor] = {}
        self._tensors = _list_tensors(folder)
        modules: dict[str, dict[str, StoredTensor]] = {}
        for stored_name, tensor in self._tensors.items():
            name = stored_name.removeprefix(_ROOT)
            if found := _LORA.fullmatch(name):
                modules.setdefault(found["module"], {})[found["part"]] = tensor
            elif name.endswith(_TOKENS):
                self._add_tokens(name.removesuffix(_TOKENS), tensor)
            else:
                wrapper = _WRAPPER.search(name)
                name = _WRAPPER.sub(".", name)
                is_copy = (
                    wrapper["kind"] == "modules_to_save" if wrapper else self.config.saves(name)
                )
                (self.copies if is_copy else self.of_base)[name] = tensor
        for module, parts in modules.items():
            self._add_lora(module, parts)
        if not self.factors:
            self._refuse("holds no LoRA tensors")
        if self.config.trainable_token_indices and not self.token_rows:
            self._refuse("lacks the rows for trainable_token_indices")

    @property
    def vocab_size(self) -> int | None:
        """That of its own embedding or LM head, if it has one."""
        for name, tensor in (self.of_base | self.copies).items():
            if name.removesuffix(".weight").endswith(_TABLES):
                return tensor.shape[0]
        return None

    def check_values(self) -> None:
        for tensor in self._tensors.values():
            check_finite(tensor, tensor.read())

    def fingerprint(self, of_base: str) -> str:
        """Of the merged weights. They are not read, as their last bits depend on the processor."""
        settings = (
            sorted((name, each.scale) for name, each in self.factors.items()),
            sorted((name, ids) for name, (_, ids) in self.token_rows.items()),
            sorted(self.copies),
        )
        digest = hashlib.sha256(f"{of_base} {settings}".encode())
        for name, tensor in sorted(self._tensors.items()):
            digest.update(name.encode())
            digest.update(tensor.read().view("u1").data)
        return digest.hexdigest()

    def _refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self.folder / ADAPTER_WEIGHTS} {problem}")

    def _add_tokens(self, module: str, rows: StoredTensor) -> None:
        token_ids = self.config.token_ids(module)
        if not token_ids and module.endswith("lm_head") and self.config.trainable_token_indices:
            return  # PEFT saves the embedding's rows again under a tied head's name.
        if len(token_ids) != rows.shape[0]:
            raise InputError(
                f"{rows} has {rows.shape[0]} rows, but trainable_token_indices has {len(token_ids)}"
            )
        self.token_rows[f"{module}.weight"] = rows, token_ids

    def _add_lora(self, module: str, parts: dict[str, StoredTensor]) -> None:
        config, rank = self.config, self.config.rank(module)
        is_embedding = any("embedding" in part for part in parts)
        if is_embedding and config.use_dora:
            self._refuse(f"has use_dora on an embedding, which is not supported. {MERGE_ADVICE}")
        pair = [f"lora_embedding_{x}" if is_embedding else f"lora_{x}.weight" for x in "AB"]
        optional = {"lora_magnitude_vector": config.use_dora, "lora_B.bias": config.lora_bias}
        expected = {*pair, *(part for part, is_on in optional.items() if is_on)}
        if missing := expected - parts.keys():
            self._refuse(f"lacks {module}.{min(missing)}")
        if extra := parts.keys() - expected:
            self._refuse(f"holds {module}.{min(extra)}, which {ADAPTER_CONFIG} does not ask for")
        if not config.targets(module) and not (
            config.ensure_weight_tying and module.endswith(_TABLES)
        ):
            self._refuse(f"adapts {module}, which is not among target_modules")
        a, b = (parts[each] for each in pair)
        if a.shape[0] != rank or b.shape[1:2] != (rank,):
            self._refuse(
                f"has factors of {list(a.shape)} and {list(b.shape)} for {module}, but "
                f"{ADAPTER_CONFIG} gives it rank {rank}"
            )
        for part in expected.difference(pair):
            if parts[part].size != b.shape[0]:
                raise InputError(f"{parts[part]} has {parts[part].size} values, not {b.shape[0]}")
        if is_embedding:
            a, b = b.transposed(), a.transposed()
        scale = config.scale(module)
        self.factors[f"{module}.weight"] = Factors(a, b, scale, parts.get("lora_magnitude_vector"))
        if config.lora_bias:
            self.biases[f"{module}.bias"] = parts["lora_B.bias"], scale


def _list_tensors(folder: Path) -> dict[str, StoredTensor]:
    if not (path := folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(
            f"the LoRA adapter in {folder} lacks {ADAPTER_WEIGHTS}. If it has adapter_model.bin, "
            "which is a pickle, load that with PEFT and save it again"
        )
    tensors = Checkpoint.open(path).tensors
    for tensor in tensors.values():
        if tensor.dtype not in ("BF16", "F16", "F32") or not (tensor.shape and tensor.size):
            raise InputError(f"{tensor} is {tensor.dtype} {list(tensor.shape)}; expected floats")
    return tensors
