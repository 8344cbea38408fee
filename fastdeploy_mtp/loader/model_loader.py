"""Streams one worker's part of a model and head onto its device, after checking that it fits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tqdm import tqdm

from fastdeploy_mtp.backend import Backend, Graphs, graphs_of
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.host import mebibytes
from fastdeploy_mtp.ipc.messages import DRIVER, KVCapacity, Pools, WorkerId
from fastdeploy_mtp.loader.draft_models import draft_pools, plan_draft_model
from fastdeploy_mtp.loader.image_encoders import TEXT_ONLY_ADVICE
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.loader.weight_bytes import bytes_per_value, quantization_advice
from fastdeploy_mtp.models.assistant import Assistant, AssistantLayers
from fastdeploy_mtp.models.config import ModelConfig, MtpSpec
from fastdeploy_mtp.models.decoder import Decoder
from fastdeploy_mtp.models.dflash import DFlash
from fastdeploy_mtp.models.draft_model import DraftModel
from fastdeploy_mtp.models.eagle3 import Eagle3Head
from fastdeploy_mtp.models.head_source import DFlashSpec, Eagle3Spec, HeadSource
from fastdeploy_mtp.models.layers.kv_cache import PagedCache
from fastdeploy_mtp.models.layers.names import layer_of
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader
from fastdeploy_mtp.models.mtp_head import HeadLayer, MtpHead
from fastdeploy_mtp.models.rows import make_rows
from fastdeploy_mtp.models.sharding import Ranks
from fastdeploy_mtp.models.stack import LayerStack
from fastdeploy_mtp.models.vision.encoder import Encoder
from fastdeploy_mtp.models.vision.spec import VisionSpec
from fastdeploy_mtp.models.vocabulary import LM_HEAD, Vocabulary, spare_table_size
from fastdeploy_mtp.quantization.settings import WINT8, Precision

HEAD_PRECISION = WINT8  # It cannot change the output, and a smaller head is faster.
_QUIET_SECONDS = 5


class ModelLoader:
    """With a split model, only the driver has a `model`, `head`, `draft_model` and `encoder`.

    Every worker has a `stack` of layers, and each rank of the first stage may have a `head_layer`.
    """

    def __init__(
        self,
        plan: LoadPlan,
        backend: Backend,
        worker: WorkerId = DRIVER,
        ranks: Ranks | None = None,
    ) -> None:
        self.plan, self.backend, self._worker = plan, backend, worker
        files, hidden_size = plan.files, plan.files.config.hidden_size
        own = files.checkpoint.select(self._holds)
        self._load = WeightLoader(backend, own, hidden_size, plan.precision, ranks, plan.keeps_fp8)
        self._load_head = None
        if files.head and worker.stage == 0:
            if not isinstance(files.head.spec, MtpSpec):
                hidden_size = files.head.spec.hidden_size
            head_ranks = ranks if ranks and files.head.can_be_split(ranks.shard.size) else None
            if worker == DRIVER or head_ranks:
                self._load_head = WeightLoader(
                    backend, files.head.checkpoint, hidden_size, HEAD_PRECISION, head_ranks
                )
        self._load_encoder = None
        if files.encoder and worker == DRIVER:
            self._load_encoder = replace(
                self._load, checkpoint=files.encoder.checkpoint, ranks=None
            )
        self._draft_loader, self._draft_pools = None, Pools(0)
        if files.draft_model and worker == DRIVER:
            self._draft_loader = ModelLoader(plan_draft_model(plan), backend)
        self._check_fit()
        self.draft_model: DraftModel | None = None
        self.encoder: Encoder | None = None
        self.model: Decoder | None = None
        self.head: MtpHead | Assistant | Eagle3Head | DFlash | None = None
        self._unquantized_caches: Sequence[PagedCache] = ()
        self.head_layer: HeadLayer | AssistantLayers | None = None

    @property
    def caches(self) -> list[PagedCache]:
        return [*self.stack.caches, *(self.head_layer.caches if self.head_layer else ())]

    def load(self) -> None:
        loads = self._load, self._load_head, self._load_encoder
        checkpoints = [load.checkpoint for load in loads if load]
        with tqdm(
            desc="loading",
            total=sum(each.size for each in checkpoints),
            unit=" weights",
            unit_scale=True,
            delay=_QUIET_SECONDS,
            mininterval=1,
            disable=self._worker != DRIVER,
        ) as bar:
            for each in checkpoints:
                each.on_read = (
                    self._check_room if self.plan.config.has_dummy_weights else bar.update
                )
            self._read_weights()
        self._load.checkpoint.check_all_read()
        if graphs := graphs_of(self.backend):
            self._reserve_work_space(graphs)
        if self._draft_loader:
            self._draft_loader.load()

    def kv_capacity(self) -> KVCapacity:
        backend, quant_type = self.backend, self.plan.scales.quant_type
        capacity = KVCapacity(backend.available_memory(), 0)
        for cache in self.caches:
            if cache.is_windowed:
                capacity.window_block_bytes += backend.kv_block_bytes(cache.shape, quant_type)
            else:
                capacity.block_bytes += backend.kv_block_bytes(cache.shape, quant_type)
        for layer in self.stack.recurrent_layers:
            capacity.state_bytes += backend.state_bytes(layer.shape)
        for cache in self._unquantized_caches:
            capacity.block_bytes += backend.kv_block_bytes(cache.shape)
        if draft := self._draft_loader:
            own = draft.kv_capacity()
            self._draft_pools = draft_pools(draft.plan.limits, own, self.plan)
            # So that the two pools together stay within the share that was asked for.
            taken = own.bytes_of(self._draft_pools) / self.plan.options.gpu_memory_utilization
            capacity.available_bytes -= min(int(taken), capacity.available_bytes // 2)
        return capacity

    def allocate_caches(self, pools: Pools) -> None:
        scales = self.plan.scales
        for cache in self.caches:
            own = scales.by_layer[cache.name] if scales.quant_type else None
            cache.allocate(self.backend, pools, own)
        for layer in self.stack.recurrent_layers:
            layer.allocate(pools.states)
        for cache in self._unquantized_caches:
            cache.allocate(self.backend, pools, None)
        if (draft := self._draft_loader) and draft.model:
            draft.allocate_caches(self._draft_pools)
            self.draft_model = DraftModel(
                draft.model,
                draft.plan.limits,
                self._draft_pools.blocks,
                self.plan.config.enable_prefix_caching,
                draft.plan.files.source.tokenizer_folder,
                self.plan.files.source.tokenizer_folder,
                self.plan.files.config.vocab_size,
            )

    def _reserve_work_space(self, graphs: Graphs) -> None:
        """It grows with a step's tokens, so it must be there before the pool takes what is free."""
        for cache in self.caches:
            cache.allocate(self.backend, Pools(1, 1), None)
        for layer in self.stack.recurrent_layers:
            layer.allocate(1)
        rows = make_rows(self.backend, self.plan.limits)
        graphs.reserve(lambda: self.stack.forward(rows))
        if head := self.head_layer:
            graphs.reserve(lambda: head.forward(rows, rows.count))

    def _holds(self, name: str) -> bool:
        layer = layer_of(name, self.plan.files.config.num_hidden_layers)
        if layer is None:
            return self._worker == DRIVER
        return layer in self.plan.stages[self._worker.stage]

    def _read_weights(self) -> None:
        plan, load, vocabulary = self.plan, self._load, None
        config, source, limits = plan.files.config, plan.files.head, plan.limits
        # The largest tensors come first, while there is most room to hold one twice.
        if self._worker == DRIVER:
            vocabulary = Vocabulary(load, config, limits)
        layers = plan.stages[self._worker.stage]
        self.stack = LayerStack(
            load, config, limits, layers, plan.aux_layers, normalizes_aux=plan.normalizes_aux
        )
        if vocabulary:
            self.model = Decoder(load, config, vocabulary, self.stack, limits)
        if source and self._load_head:
            self._read_head(self._load_head, source, vocabulary)
        if plan.files.encoder and self._load_encoder:
            self._read_encoder(self._load_encoder, plan.files.encoder.spec)

    def _read_encoder(self, load: WeightLoader, spec: VisionSpec) -> None:
        if not hasattr(self.backend, "layer_norm"):  # A plug-in may be older than these ops.
            raise InputError(f"{self.backend.description} cannot encode images. {TEXT_ONLY_ADVICE}")
        try:
            self.encoder = spec.build(load, self.plan.limits.tokens)
            load.checkpoint.check_all_read()
        except InputError as error:
            raise InputError(f"{error}. {TEXT_ONLY_ADVICE}") from None

    def _read_head(
        self, load: WeightLoader, source: HeadSource, vocabulary: Vocabulary | None
    ) -> None:
        spec, limits = source.spec, self.plan.limits
        if isinstance(spec, Eagle3Spec | DFlashSpec):
            assert vocabulary
            parts = source.aux_layers, vocabulary, limits
            self.head = (
                Eagle3Head(load, spec, *parts)
                if isinstance(spec, Eagle3Spec)
                else DFlash(load, spec, *parts)
            )
            self._unquantized_caches = self.head.caches
        elif isinstance(spec, ModelConfig):
            self.head_layer = layers = AssistantLayers(load, spec, limits, self.stack)
            if vocabulary:
                self.head = Assistant(load, spec, layers, self.plan.files.config, vocabulary)
        elif vocabulary:
            self.head = MtpHead(load, source, vocabulary, limits)
            self.head_layer = self.head.layer
        else:
            self.head_layer = HeadLayer(load, spec, limits)

    def _bytes_needed(self, precision: Precision) -> int:
        config, load = self.plan.files.config, self._load
        bytes_of = partial(
            bytes_per_value, precision=precision, float_bytes=self.backend.float_bytes
        )
        total = -spare_table_size(load.checkpoint, config) * bytes_of(LM_HEAD, "", in_layer=False)
        for name, tensor in load.checkpoint.tensors.items():
            in_layer = layer_of(name, config.num_hidden_layers) is not None
            share = tensor.size / (load.shard.size if in_layer else 1)
            total += share * bytes_of(
                name, tensor.dtype, in_layer=in_layer, is_quantized=tensor.is_quantized
            )
        if self._load_head:
            total += self._load_head.checkpoint.size / self._load_head.shard.size
        if self._load_encoder:
            total += self._load_encoder.checkpoint.size * bytes_of("", "", in_layer=False)
        if draft := self._draft_loader:
            total += draft._bytes_needed(draft.plan.precision)
        return round(total)

    def _check_room(self, num_values: int) -> None:
        """For dummy weights, whose sizes are known only as they are made."""
        if 4 * num_values > self.backend.available_memory():
            raise InputError(
                f"the dummy weights of {self.plan.files.name} do not fit: "
                f"{self.backend.description} was full after {mebibytes(self.backend.weight_bytes)}"
            )

    def _check_fit(self) -> None:
        precision, config = self._load.precision, self.plan.config
        if (needed := self._bytes_needed(precision)) > (free := self.backend.available_memory()):
            whose = self.plan.files.name + f" for {self._worker}" * (config.num_workers > 1)
            advice = quantization_advice(self._bytes_needed, precision)
            raise InputError(
                f"the weights of {whose} need {mebibytes(needed)}, but {self.backend.description} "
                f"has {mebibytes(free)} available{advice}"
            )
