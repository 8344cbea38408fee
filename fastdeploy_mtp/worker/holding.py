"""Streams one worker's part of a model and head onto its device, after checking that it fits."""

import hashlib
import os
from importlib import metadata

import msgspec
from tqdm import tqdm

from fastdeploy_mtp.backend import CacheShape, KVCache, KvScales, create_backend
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.stage_messages import LEADER, Identity, Room
from fastdeploy_mtp.models.config import layer_of
from fastdeploy_mtp.models.decoder import Decoder
from fastdeploy_mtp.models.files import read_json
from fastdeploy_mtp.models.layers.parts import WeightLoader
from fastdeploy_mtp.models.mtp_head import HeadLayer, MtpHead, head_loader
from fastdeploy_mtp.models.stack import Stack
from fastdeploy_mtp.models.vocabulary import Vocabulary, spare_table_size
from fastdeploy_mtp.quantization.settings import WINT4, WINT8, Precision
from fastdeploy_mtp.worker.blueprint import Blueprint
from fastdeploy_mtp.worker.split.ranks import RankGroup
from fastdeploy_mtp.worker.split.wiring import Wiring

_QUIET_SECONDS = 5


def mebibytes(size: int) -> str:
    return f"{round(size / 2**20):,} MiB"


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value, order="sorted")).hexdigest()


class Holding:
    """Only the leader has a `model` and a `head`. Its other ranks have their `head_layer`."""

    def __init__(self, blueprint: Blueprint, wiring: Wiring | None = None) -> None:
        self._blueprint, files = blueprint, blueprint.files
        self._place = place = wiring.place if wiring else LEADER
        if wiring and wiring.meeting.size > 1:
            os.environ.setdefault("GLOG_minloglevel", "1")  # Paddle would log each connection.
        self.backend, self.ranks = create_backend(blueprint.config), None
        if wiring and wiring.meeting.size > 1:
            self.ranks = RankGroup(self.backend, wiring.meeting, wiring.alarm)
            self.backend = self.ranks.backend

        own = files.checkpoint.select(self._holds)
        self._load = WeightLoader(
            self.backend, own, files.config.attention, blueprint.precision, self.ranks
        )
        self._load_head = None
        if files.head and place.stage == 0:
            load_head = head_loader(self.backend, files.head, self.ranks)
            self._load_head = load_head if place == LEADER or load_head.ranks else None
        self._check_fit()
        self.model: Decoder | None = None
        self.head: MtpHead | None = None
        self.head_layer: HeadLayer | None = None

    def identity(self) -> Identity:
        blueprint, files = self._blueprint, self._blueprint.files
        scales = [each for each in (*blueprint.scales.layers, blueprint.scales.head) if each]
        return Identity(
            backend=self.backend.arithmetic,
            weights=files.fingerprint,
            model_config=_digest(read_json(files.folder / "config.json")),
            mtp_head=files.head.checkpoint.fingerprint() if files.head else "",
            kv_scales=_digest([(s.steps.tobytes(), s.zero_points.tobytes()) for s in scales]),
            probe=_digest([probe.inputs.tobytes() for probe in blueprint.probes.values()]),
            release=metadata.version("fastdeploy-mtp"),
        )

    def load(self) -> None:
        """Every rank must have come this far: nothing can interrupt their meeting."""
        if self.ranks:
            self.ranks.join()
        checkpoints = [load.checkpoint for load in (self._load, self._load_head) if load]
        with tqdm(
            desc="loading",
            total=sum(each.size for each in checkpoints),
            unit=" weights",
            unit_scale=True,
            delay=_QUIET_SECONDS,
            mininterval=1,
            disable=self._place != LEADER,
        ) as bar:
            for each in checkpoints:
                each.on_read = bar.update
            self._read_weights()
        self._load.checkpoint.check_all_read()

    def room(self) -> Room:
        quant_type = self._blueprint.scales.quant_type
        shapes = [self.stack.cache_shape] * len(self.stack.indices)
        shapes += [self.head_layer.cache_shape] if self.head_layer else []
        block_bytes = sum(self.backend.kv_block_bytes(shape, quant_type) for shape in shapes)
        return Room(self.backend.available_memory(), block_bytes)

    def allocate(self, num_blocks: int) -> tuple[list[KVCache], KVCache | None]:
        """The layers' caches, and the head's."""
        scales = self._blueprint.scales

        def cache(load: WeightLoader, shape: CacheShape, whole: KvScales | None) -> KVCache:
            own = load.shard.scales(load.attention, whole)
            return self.backend.kv_cache(shape, num_blocks, own)

        layers = [scales.layers[i] if scales.layers else None for i in self.stack.indices]
        caches = [cache(self._load, self.stack.cache_shape, each) for each in layers]
        if not (self._load_head and self.head_layer):
            return caches, None
        return caches, cache(self._load_head, self.head_layer.cache_shape, scales.head)

    def _holds(self, name: str) -> bool:
        layer = layer_of(name, self._blueprint.files.config.num_hidden_layers)
        if layer is None:
            return self._place == LEADER
        return layer in self._blueprint.stages[self._place.stage]

    def _read_weights(self) -> None:
        blueprint, load, vocabulary = self._blueprint, self._load, None
        config, source, limits = blueprint.files.config, blueprint.files.head, blueprint.limits
        # The largest tensors come first, while there is most room to hold one twice.
        if self._place == LEADER:
            vocabulary = Vocabulary(
                self.backend, load.checkpoint, config, limits, load.precision.fine
            )
        if source and self._load_head and vocabulary:
            self.head = MtpHead(self._load_head, source, vocabulary, limits)
            self.head_layer = self.head.layer
        elif source and self._load_head:
            self.head_layer = HeadLayer(self._load_head, source, limits)
        layers = blueprint.stages[self._place.stage]
        self.stack = Stack(load, config, limits, layers, blueprint.tapped_layers)
        if vocabulary:
            self.model = Decoder(load, config, vocabulary, self.stack, limits)

    def _bytes_needed(self, precision: Precision) -> int:
        config, load = self._blueprint.files.config, self._load
        sizes = {16: self.backend.float_bytes, 8: 1, 4: 0.5625}  # with the groups' scales
        total = -spare_table_size(load.checkpoint, config) * sizes[precision.fine]
        for name, tensor in load.checkpoint.tensors.items():
            if layer_of(name, config.num_hidden_layers) is None:
                total += tensor.size * sizes[precision.fine]
            else:
                bits = precision.experts if ".experts." in name else precision.dense
                total += tensor.size * sizes[bits] / load.shard.size
        if self._load_head:
            total += self._load_head.checkpoint.size / self._load_head.shard.size
        return round(total)

    def _check_fit(self) -> None:
        precision, config = self._load.precision, self._blueprint.config
        if (needed := self._bytes_needed(precision)) > (free := self.backend.available_memory()):
            whose = self._blueprint.files.name + f" for {self._place}" * (config.num_workers > 1)
            advice = "".join(
                f". With quantization wint{each.dense} they need {mebibytes(size)}"
                for each in (WINT8, WINT4)
                if (size := self._bytes_needed(each)) < needed
            )
            raise InputError(
                f"the weights of {whose} need {mebibytes(needed)}, but {self.backend.description} "
                f"has {mebibytes(free)} available{advice}"
            )
