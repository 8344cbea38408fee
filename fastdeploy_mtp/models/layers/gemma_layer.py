"""Gemma's decoder layer, which normalises each block's result as well as its input."""

from dataclasses import dataclass

from fastdeploy_mtp.backend import Buffer, Norm
from fastdeploy_mtp.models.layers.block_output import BlockOutput
from fastdeploy_mtp.models.layers.decoder_layer import (
    BlockInput,
    DecoderLayer,
    FeedForward,
    LayerSpec,
)
from fastdeploy_mtp.models.layers.mlp import MlpSpec
from fastdeploy_mtp.models.layers.moe import MoeSpec
from fastdeploy_mtp.models.layers.norm import RMSNormSpec
from fastdeploy_mtp.models.layers.per_layer_inputs import PerLayerInput, PerLayerInputSpec
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace


@dataclass(frozen=True)
class GemmaLayerSpec(LayerSpec):
    per_layer_input: PerLayerInputSpec | None = None
    has_layer_scalar: bool = False

    def build(
        self, load: WeightLoader, prefix: str, space: Workspace, x: BlockInput | None = None
    ) -> DecoderLayer:
        def norm(name: str) -> Norm:
            return self.input_norm.build(load, f"{prefix}.{name}")

        def output(name: str) -> BlockOutput:
            return BlockOutput(load, space, norm(name))

        x = BlockInput(space.residual, load.hidden_size, norm("input_layernorm"))
        mixer = self.mixer.build(load, prefix, space, x, output("post_attention_layernorm"))
        before, after = norm("pre_feedforward_layernorm"), output("post_feedforward_layernorm")
        blocks = [self.mlp.build(load, prefix, space, before, after)]
        if self.per_layer_input:
            after = output("post_per_layer_input_norm")
            blocks.append(PerLayerInput(self.per_layer_input, load, prefix, space, after))
        if self.has_layer_scalar:
            blocks.append(LayerScalar(load, f"{prefix}.layer_scalar", space))
        return DecoderLayer(mixer, tuple(blocks))


class LayerScalar:
    def __init__(self, load: WeightLoader, name: str, space: Workspace) -> None:
        self._backend, self._width, self._residual = load.backend, load.hidden_size, space.residual
        self._factor = space.column(load.floats(name, 1).item())

    def forward(self, count: Buffer) -> None:
        self._backend.scale_rows(count, self._residual, self._factor, self._width)


@dataclass(frozen=True)
class MlpAndExpertsSpec:
    """Both read the residual, and each result has its own norm before they are added."""

    mlp: MlpSpec
    experts: MoeSpec
    norm: RMSNormSpec

    def check_tensor_parallel(self, size: int) -> None:
        self.mlp.check_tensor_parallel(size)
        self.experts.check_tensor_parallel(size)

    def build(
        self, load: WeightLoader, prefix: str, space: Workspace, norm: Norm, out: BlockOutput
    ) -> FeedForward:
        return MlpAndExperts(self, load, prefix, space, norm, out)


class MlpAndExperts:
    def __init__(
        self,
        spec: MlpAndExpertsSpec,
        load: WeightLoader,
        prefix: str,
        space: Workspace,
        norm: Norm,
        out: BlockOutput,
    ) -> None:
        self._out, self._both = out, space.shared("MLP and experts", load.hidden_size)

        def output(number: int) -> BlockOutput:
            after = spec.norm.build(load, f"{prefix}.post_feedforward_layernorm_{number}")
            return BlockOutput(load, space, after, into=self._both)

        self._mlp = spec.mlp.build(load, prefix, space, norm, output(1))
        before = spec.norm.build(load, f"{prefix}.pre_feedforward_layernorm_2")
        self._experts = spec.experts.build(load, prefix, space, before, output(2))

    def forward(self, count: Buffer) -> None:
        self._out.clear(count, self._both)
        self._mlp.forward(count)
        self._experts.forward(count)
        self._out.add_whole(count, self._both)
