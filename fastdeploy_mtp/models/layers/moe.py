"""The mixture-of-experts MLP."""

from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.backend import Activation, Buffer, MatrixStack, Norm, Routing, filled_buffer
from fastdeploy_mtp.models.layers.block_output import BlockOutput
from fastdeploy_mtp.models.layers.decoder_layer import FeedForward
from fastdeploy_mtp.models.layers.mlp import MlpSpec, down_proj, gate_up_proj
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace
from fastdeploy_mtp.models.sharding import check_enough


@dataclass(frozen=True)
class MoeSpec:
    num_experts: int
    experts_per_token: int
    expert_size: int
    routing: Routing
    shared_size: int = 0  # of the MLP that every token takes
    has_shared_gate: bool = False  # A sigmoid weighs that MLP's result.
    activation: Activation = Activation.SILU
    has_biases: bool = False  # in the router and in every expert
    # The router has a norm of its own, and each expert's result a learned factor.
    has_router_scales: bool = False
    bias_name: str | None = None  # of the bias that is added to the scores when ranking experts
    bias_is_row: bool = False  # It is stored as [1, experts].

    def __post_init__(self) -> None:
        count, groups, chosen = self.num_experts, self.routing.groups, self.routing.chosen_groups
        if count % groups or chosen > groups or (groups > 1 and count < 2 * groups):
            raise ValueError(f"{count} experts cannot form {groups} groups to pick {chosen} of")
        if self.experts_per_token > (competing := count // groups * chosen):
            raise ValueError(f"a token cannot take {self.experts_per_token} of {competing} experts")

    def check_tensor_parallel(self, size: int) -> None:
        check_enough(size, self.expert_size, "channels in an expert")

    def build(
        self, load: WeightLoader, prefix: str, space: Workspace, norm: Norm, out: BlockOutput
    ) -> FeedForward:
        return MixtureOfExperts(self, load, f"{prefix}.mlp", space, norm, out)


class MixtureOfExperts:
    """Each rank holds a part of every expert, so all have the same work whatever is chosen."""

    def __init__(
        self,
        spec: MoeSpec,
        load: WeightLoader,
        name: str,
        space: Workspace,
        norm: Norm,
        out: BlockOutput,
    ) -> None:
        backend, hidden = load.backend, load.hidden_size
        count, size, chosen = spec.num_experts, spec.expert_size, spec.experts_per_token
        self._backend, self._routing = backend, spec.routing
        self._x, self._norm, self._out = space.residual, norm, out
        # Never quantised: it is small, and its errors would change which experts run.
        router = [Projection(f"{name}.gate", count)]
        router_bias = load.bias(router) if spec.has_biases else None
        self._router = backend.matrix(load.weight(router, hidden), bits=16, bias=router_bias)
        self._router_norm = self._expert_scales = None
        if spec.has_router_scales:
            gain = load.floats(f"{name}.gate.scale", hidden) * hidden**-0.5
            self._router_norm = Norm(filled_buffer(backend, gain), norm.epsilon)
            scales = load.floats(f"{name}.gate.per_expert_scale", count).reshape(-1, 1, 1)
            self._expert_scales = backend.matrix_stack(iter(scales), count, bits=16)
            self._scaled_weights = space.shared("scaled expert weights", chosen)
        bias = np.zeros(count, np.float32)
        if spec.bias_name:
            shape = [1] * spec.bias_is_row + [count]
            bias[:] = load.checkpoint.tensor(f"{name}.{spec.bias_name}", *shape).ravel()
        self._bias = filled_buffer(backend, bias)

        kept = load.shard.inner(size)
        self._gate_ups, self._downs = _load_experts(spec, load, name, kept)
        self._shared = self._shared_gate = None
        if spec.shared_size:
            self._shared = MlpSpec(spec.shared_size).load_matrices(load, f"{name}.shared_experts")
        if spec.has_shared_gate:
            gate = load.weight([Projection(f"{name}.shared_expert_gate", 1)], hidden)
            self._shared_gate, self._ones = backend.matrix(gate, bits=16), space.column(1)

        [self._chosen] = space.borrow(chosen, dtype="int32")
        self._shared_size = load.shard.inner_size(spec.shared_size)
        inner = chosen * (kept.stop - kept.start)
        self._normed, self._logits, self._weights, self._inner, self._parts, *for_shared = (
            space.borrow(
                hidden, count, chosen, inner, chosen * hidden, self._shared_size or 1, 1, 1
            )
        )
        self._shared_inner, self._shared_logit, self._shared_weight = for_shared

    def forward(self, count: Buffer) -> None:
        backend, normed, chosen = self._backend, self._normed, self._chosen
        backend.rms_norm(count, self._x, self._norm, normed)
        source = self._x if self._router_norm else normed
        backend.linear(count, source, self._router, self._logits, norm=self._router_norm)
        backend.route(count, self._logits, self._bias, self._routing, chosen, self._weights)
        backend.grouped_linear(count, normed, self._gate_ups, chosen, self._inner)
        backend.grouped_linear(count, self._inner, self._downs, chosen, self._parts)
        total, weights = self._out.begin_sum(count), self._weights
        if self._expert_scales is not None:
            weights = self._scaled_weights
            backend.grouped_linear(count, self._weights, self._expert_scales, chosen, weights)
        backend.add_weighted(count, self._parts, weights, total)
        if self._shared:
            gate_up, down = self._shared
            backend.linear(count, normed, gate_up, self._shared_inner)
            if self._shared_gate is not None:
                weight = self._shared_weight
                backend.linear(count, normed, self._shared_gate, self._shared_logit)
                backend.gate(count, self._shared_logit, Activation.SIGMOID, self._ones, weight)
                backend.scale_rows(count, self._shared_inner, weight, self._shared_size)
            backend.linear(count, self._shared_inner, down, total, accumulate=True)
        self._out.end_sum(count)


def _load_experts(
    spec: MoeSpec, load: WeightLoader, name: str, kept: slice
) -> tuple[MatrixStack, MatrixStack]:
    count, size, hidden = spec.num_experts, spec.expert_size, load.hidden_size
    names = [f"{name}.experts.{index}" for index in range(count)]
    gate_ups = [gate_up_proj(each, size, kept) for each in names]
    downs = [down_proj(each, hidden) for each in names]
    return (
        load.experts(gate_ups, hidden, spec.has_biases, spec.activation),
        load.experts(downs, size, spec.has_biases, kept_inputs=kept),
    )
