"""What every worker derives from the options and the model's files, before it loads a weight."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from fastdeploy_mtp.backend import Backend
from fastdeploy_mtp.config import DeviceOptions, EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.messages import WorkerId
from fastdeploy_mtp.loader.kv_scales import find_scales
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.layers.attention import AttentionSpec
from fastdeploy_mtp.models.layers.names import layer_of
from fastdeploy_mtp.models.probe import Probe
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.vocabulary import spare_table_size
from fastdeploy_mtp.quantization.settings import BF16, requested_quantization, resolve_quantization

_LONGEST_DEFAULT_CONTEXT = 1 << 20  # Tables have an entry for each position.


class LoadPlan:
    def __init__(self, config: EngineConfig, aux_layers: Sequence[int] = ()) -> None:
        """Training names `aux_layers`, whose output it wants besides that of the last layer."""
        self.config = config
        self.files = files = ModelFiles(config)
        quantization = resolve_quantization(config, files.config.quantization)
        self.precision = quantization.precision
        self.keeps_fp8 = requested_quantization(config).precision == BF16
        self.scales = find_scales(config, quantization, files)
        self.options = config.device_options()
        self.limits = _limits(config, self.options, files)
        self.aux_layers = sorted({*aux_layers, *(files.head.aux_layers if files.head else ())})
        self.normalizes_aux = not (files.head and files.head.is_published_drafter)
        for layer in files.config.layers:
            layer.check_tensor_parallel(config.tensor_parallel_size)
        self.stages = split_layers(config, files)
        if files.head and isinstance(files.head.spec, ModelConfig) and len(self.stages) > 1:
            raise InputError(
                "an assistant reads the last layers' KV caches at every draft, so it cannot be "
                "used with pipeline_parallel_size. Use tensor_parallel_size, or a head from "
                "train-mtp"
            )
        self.probes = files.probes([layers[-1] for layers in self.stages[:-1]])

    def adopt_defaults(self, backend: Backend) -> None:
        """A plan is made first, since it finds mistakes sooner than a back end starts."""
        # A plug-in may be older than `defaults`.
        self.options = self.config.device_options(getattr(backend, "defaults", self.options))
        self.limits = _limits(self.config, self.options, self.files)

    def probe_at(self, worker: WorkerId) -> Probe | None:
        return None if worker.rank else self.probes.get(self.stages[worker.stage][-1])


def choose_context(config: EngineConfig, model: ModelConfig) -> int:
    context = config.max_model_len or min(model.max_position_embeddings, _LONGEST_DEFAULT_CONTEXT)
    if context > model.max_position_embeddings:
        raise InputError(
            f"max_model_len {context} is above the model's max_position_embeddings, "
            f"{model.max_position_embeddings}"
        )
    return context


def _limits(config: EngineConfig, options: DeviceOptions, files: ModelFiles) -> Limits:
    model = files.config
    tokens, context = options.max_num_batched_tokens, choose_context(config, model)
    max_model_len = context
    if config.num_gpu_blocks_override:
        context = min(context, config.num_gpu_blocks_override * config.block_size)
    sequences = min(options.max_num_seqs, tokens)
    sampled = min(tokens, sequences * (1 + config.speculative_config.max_drafts))
    images = files.encoder.spec.image_tokens(model, context) if files.encoder else None
    window = model.window if model.window and model.window < max_model_len else None
    if images and images.full_attention_is_causal:
        window = model.window  # Those layers need ranges of keys of their own.
    sizes = tokens, sampled, sequences, context, config.block_size, max_model_len
    return Limits(*sizes, window, model.has_states, config.pipeline_parallel_size, images)


def split_layers(config: EngineConfig, files: ModelFiles) -> list[range]:
    count, stages = files.config.num_hidden_layers, config.pipeline_parallel_size
    if stages > count:
        raise InputError(f"pipeline_parallel_size {stages} is above the model's {count} layers")
    if stages == 1 and not config.stage_sizes:
        return [range(count)]
    if config.stage_sizes and (total := sum(config.stage_sizes)) != count:
        raise InputError(f"pipeline_layers adds up to {total}; the model has {count} layers")
    last = _last_start(files.config)
    if stages > last + 1 or sum((config.stage_sizes or ())[:-1]) > last:
        raise InputError(
            f"the model's last {count - last} layers share KV caches, so they must be in one stage"
        )
    weights = _count_weights(files)
    if not (sizes := config.stage_sizes):
        *earlier, _ = _balance(np.append(weights[:last], weights[last:].sum()), stages)
        sizes = [*earlier, count - sum(earlier)]
    return [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]


def _last_start(model: ModelConfig) -> int:
    """The last layer with which a stage can begin: none may read another stage's cache."""
    count, mixers = model.num_hidden_layers, (layer.mixer for layer in model.layers)
    sources = [each.kv_source for each in mixers if isinstance(each, AttentionSpec)]
    return min((layer_of(f"{each}.", count) or 0 for each in sources if each), default=count - 1)


def _count_weights(files: ModelFiles) -> np.ndarray:
    """By layer. The first stands for the vocabulary too.

    A trained head is small, and is left out so that its probes fit the split with or without it.
    """
    weights = np.ones(files.config.num_hidden_layers)  # Dummy weights are not listed.
    for name, tensor in files.checkpoint.tensors.items():
        weights[layer_of(name, len(weights)) or 0] += tensor.size
    weights[0] -= spare_table_size(files.checkpoint, files.config)
    if files.encoder:
        weights[0] += files.encoder.checkpoint.size
    if files.head and not files.head.trained:
        weights[0] += files.head.checkpoint.size
    return weights


def _balance(weights: np.ndarray, stages: int) -> list[int]:
    if stages == 1:
        return [len(weights)]
    running = np.cumsum(weights[: len(weights) - (stages - 1)])
    size = 1 + int(np.abs(running - weights.sum() / stages).argmin())
    return [size, *_balance(weights[size:], stages - 1)]
