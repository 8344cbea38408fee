"""The dense gated MLP."""

from dataclasses import dataclass

from fastdeploy_mtp.backend import Activation, Buffer, Matrix, Norm
from fastdeploy_mtp.models.layers.block_output import BlockOutput
from fastdeploy_mtp.models.layers.decoder_layer import FeedForward
from fastdeploy_mtp.models.layers.names import layer_of
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace
from fastdeploy_mtp.models.sharding import check_enough

# Their down projections write a few huge activations, which 4-bit weights would get wrong.
_EARLY_LAYERS = 4


@dataclass(frozen=True)
class MlpSpec:
    size: int
    bias: bool = False
    activation: Activation = Activation.SILU

    def check_tensor_parallel(self, size: int) -> None:
        check_enough(size, self.size, "MLP channels")

    def build(
        self, load: WeightLoader, prefix: str, space: Workspace, norm: Norm, out: BlockOutput
    ) -> FeedForward:
        return Mlp(self, load, prefix, space, norm, out)

    def load_matrices(self, load: WeightLoader, name: str) -> tuple[Matrix, Matrix]:
        kept, hidden = load.shard.inner(self.size), load.hidden_size
        is_early = layer_of(name, _EARLY_LAYERS) is not None
        gate_up = load.matrix(
            gate_up_proj(name, self.size, kept), hidden, self.bias, self.activation
        )
        return gate_up, load.matrix(
            down_proj(name, hidden), self.size, self.bias, kept_inputs=kept, is_sensitive=is_early
        )


def gate_up_proj(name: str, size: int, kept: slice) -> list[Projection]:
    return [Projection(f"{name}.{part}_proj", size, None, kept) for part in ("gate", "up")]


def down_proj(name: str, hidden_size: int) -> list[Projection]:
    return [Projection(f"{name}.down_proj", hidden_size)]


class Mlp:
    def __init__(
        self,
        spec: MlpSpec,
        load: WeightLoader,
        prefix: str,
        space: Workspace,
        norm: Norm,
        out: BlockOutput,
    ) -> None:
        self._backend, self._x, self._norm, self._out = load.backend, space.residual, norm, out
        self._gate_up, self._down = spec.load_matrices(load, f"{prefix}.mlp")
        [self._inner] = space.borrow(load.shard.inner_size(spec.size))

    def forward(self, count: Buffer) -> None:
        self._backend.linear(count, self._x, self._gate_up, self._inner, norm=self._norm)
        self._out.add_product(count, self._inner, self._down)
