"""The mixture-of-experts MLP."""

from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.backend import Buffer, Norm, Routing, filled_buffer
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
    num_shared_experts: int = 0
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

    def build(self, load: WeightLoader, prefix: str, space: Workspace, norm: Norm) -> FeedForward:
        return MixtureOfExperts(self, load, prefix, space, norm)


class MixtureOfExperts:
    """Each rank holds a part of every expert, so all have the same work whatever is chosen."""

    def __init__(
        self, spec: MoeSpec, load: WeightLoader, prefix: str, space: Workspace, norm: Norm
    ) -> None:
        backend, mlp, hidden = load.backend, f"{prefix}.mlp", load.hidden_size
        count, size, chosen = spec.num_experts, spec.expert_size, spec.experts_per_token
        self._backend, self._space, self._routing = backend, space, spec.routing
        self._norm = norm
        # Never quantised: it is small, and its errors would change which experts run.
        router = load.weight([Projection(f"{mlp}.gate", count)], hidden)
        self._router = backend.matrix(router, bits=16)
        bias = np.zeros(count, np.float32)
        if spec.bias_name:
            shape = [1] * spec.bias_is_row + [count]
            bias[:] = load.checkpoint.tensor(f"{mlp}.{spec.bias_name}", *shape).ravel()
        self._bias = filled_buffer(backend, bias)

        names = [f"{mlp}.experts.{index}" for index in range(count)]
        kept = load.shard.inner(size)
        gate_ups = (load.weight(gate_up_proj(name, size, kept), hidden) for name in names)
        self._gate_ups = backend.matrix_stack(
            gate_ups, count, bits=load.precision.experts, gated=True
        )
        downs = (load.weight(down_proj(name, hidden), size, kept) for name in names)
        self._downs = backend.matrix_stack(downs, count, bits=load.precision.experts)
        shared_size = spec.num_shared_experts * size
        self._shared = (
            MlpSpec(shared_size).load_matrices(load, f"{mlp}.shared_experts")
            if shared_size
            else None
        )

        [self._chosen] = space.borrow(chosen, dtype="int32")
        inner, shared_inner = (
            chosen * load.shard.inner_size(size),
            load.shard.inner_size(shared_size),
        )
        self._normed, self._logits, self._weights, self._inner, self._parts, self._shared_inner = (
            space.borrow(hidden, count, chosen, inner, chosen * hidden, shared_inner or 1)
        )

    def forward(self, count: Buffer) -> None:
        backend, space, normed, chosen = self._backend, self._space, self._normed, self._chosen
        backend.rms_norm(count, space.residual, self._norm, normed)
        backend.linear(count, normed, self._router, self._logits)
        backend.route(count, self._logits, self._bias, self._routing, chosen, self._weights)
        backend.grouped_linear(count, normed, self._gate_ups, chosen, self._inner)
        backend.grouped_linear(count, self._inner, self._downs, chosen, self._parts)
        backend.add_weighted(count, self._parts, self._weights, space.update)
        if self._shared:
            gate_up, down = self._shared
            backend.linear(count, normed, gate_up, self._shared_inner)
            backend.linear(count, self._shared_inner, down, space.update, accumulate=True)
        space.apply_update(count)
