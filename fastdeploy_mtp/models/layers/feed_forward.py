"""A layer's second block, dense or with experts, which adds its result to the residual."""

import numpy as np

from fastdeploy_mtp.backend import Buffer, Matrix, filled_buffer
from fastdeploy_mtp.models.config import Experts, layer_of
from fastdeploy_mtp.models.layers.parts import Projection, WeightLoader, Workspace

# Their down projections write a few huge activations, which 4-bit weights would get wrong.
_EARLY_LAYERS = 4


def _gate_up(name: str, size: int, kept: slice) -> list[Projection]:
    return [Projection(f"{name}.{part}_proj", size, None, kept) for part in ("gate", "up")]


def _own_size(load: WeightLoader, size: int) -> int:
    return len(range(size)[load.shard.inner(size)])


def _down(name: str, hidden_size: int) -> list[Projection]:
    return [Projection(f"{name}.down_proj", hidden_size)]


def _load_mlp(load: WeightLoader, name: str, size: int) -> tuple[Matrix, Matrix]:
    hidden, bias = load.attention.shape.hidden_size, load.attention.shape.mlp_bias
    kept = load.shard.inner(size)
    is_early = layer_of(name, _EARLY_LAYERS) is not None
    gate_up = load.matrix(_gate_up(name, size, kept), hidden, bias, gated=True)
    return gate_up, load.matrix(
        _down(name, hidden), size, bias, kept_inputs=kept, is_sensitive=is_early
    )


class Dense:
    def __init__(self, load: WeightLoader, prefix: str, space: Workspace) -> None:
        size = load.attention.shape.intermediate_size
        self._backend, self._space = load.backend, space
        self._norm = load.norm(f"{prefix}.post_attention_layernorm")
        self._gate_up, self._down = _load_mlp(load, f"{prefix}.mlp", size)
        [self._inner] = space.borrow(_own_size(load, size))

    def run(self, count: Buffer) -> None:
        backend, space = self._backend, self._space
        backend.linear(count, space.residual, self._gate_up, self._inner, norm=self._norm)
        backend.linear(count, self._inner, self._down, space.update, accumulate=True)
        space.apply_update(count)


class MixtureOfExperts:
    """Each rank holds a part of every expert, so all have the same work whatever is chosen."""

    def __init__(self, load: WeightLoader, prefix: str, space: Workspace, experts: Experts) -> None:
        backend, mlp, hidden = load.backend, f"{prefix}.mlp", load.attention.shape.hidden_size
        count, size, chosen = experts.count, experts.size, experts.per_token
        self._backend, self._space, self._routing = backend, space, experts.routing
        self._norm = load.norm(f"{prefix}.post_attention_layernorm")
        # Never quantised: it is small, and its errors would change which experts run.
        router = load.weight([Projection(f"{mlp}.gate", count)], hidden)
        self._router = backend.matrix(router, bits=16)
        bias = np.zeros(count, np.float32)
        if experts.bias_name:
            shape = [1] * experts.bias_is_row + [count]
            bias[:] = load.checkpoint.tensor(f"{mlp}.{experts.bias_name}", *shape).ravel()
        self._bias = filled_buffer(backend, bias)

        names = [f"{mlp}.experts.{index}" for index in range(count)]
        kept = load.shard.inner(size)
        gate_ups = (load.weight(_gate_up(name, size, kept), hidden) for name in names)
        self._gate_ups = backend.matrix_stack(
            gate_ups, count, bits=load.precision.experts, gated=True
        )
        downs = (load.weight(_down(name, hidden), size, kept) for name in names)
        self._downs = backend.matrix_stack(downs, count, bits=load.precision.experts)
        shared_size = experts.num_shared * size
        self._shared = (
            _load_mlp(load, f"{mlp}.shared_experts", shared_size) if shared_size else None
        )

        [self._chosen] = space.borrow(chosen, dtype="int32")
        inner, shared_inner = chosen * _own_size(load, size), _own_size(load, shared_size)
        self._normed, self._logits, self._weights, self._inner, self._parts, self._shared_inner = (
            space.borrow(hidden, count, chosen, inner, chosen * hidden, shared_inner or 1)
        )

    def run(self, count: Buffer) -> None:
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
