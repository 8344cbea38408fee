"""Gated DeltaNet: a mixer that keeps a state of fixed size in place of every token's K and V.

Drafts never write the state. Their inputs are kept, and those that are accepted go through the same
ops again, so the state gets the bits that plain decoding would have given it.
"""

from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.backend import (
    Activation,
    Buffer,
    Norm,
    Rows,
    StateCache,
    StateRows,
    StateShape,
    filled_buffer,
)
from fastdeploy_mtp.models.layers.block_output import BlockOutput
from fastdeploy_mtp.models.layers.decoder_layer import BlockInput, Mixer
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.layers.workspace import Workspace
from fastdeploy_mtp.models.sharding import Heads, channels, check_enough

_L2_EPSILON = 1e-6


@dataclass(frozen=True)
class GatedDeltaSpec:
    shape: StateShape
    norm_epsilon: float
    output_gate: Activation = Activation.SILU

    def __post_init__(self) -> None:
        if self.shape.value_heads % self.shape.key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if self.shape.conv_taps < 2:
            raise ValueError("linear_conv_kernel_dim must be at least 2")

    @property
    def kv_cache(self) -> None:
        return None

    def check_tensor_parallel(self, size: int) -> None:
        check_enough(size, self.shape.value_heads, "linear attention heads")

    def build(
        self, load: WeightLoader, prefix: str, space: Workspace, x: BlockInput, out: BlockOutput
    ) -> Mixer:
        return GatedDeltaNet(self, load, f"{prefix}.linear_attn", space, x, out)


class GatedDeltaNet:
    def __init__(
        self,
        spec: GatedDeltaSpec,
        load: WeightLoader,
        name: str,
        space: Workspace,
        x: BlockInput,
        out: BlockOutput,
    ) -> None:
        backend, whole = load.backend, spec.shape
        self._backend, self._x, self._out, self._activation = backend, x, out, spec.output_gate
        heads = load.shard.heads(whole.value_heads, whole.key_heads)
        key_size, value_size = whole.key_heads * whole.key_dim, whole.value_heads * whole.value_dim
        keys, values = channels(heads.keys, whole.key_dim), channels(heads.queries, whole.value_dim)

        def projections(parts: str, size: int, kept: slice) -> list[Projection]:
            return [Projection(f"{name}.in_proj_{part}", size, None, kept) for part in parts]

        qkv = projections("qk", key_size, keys) + projections("v", value_size, values)
        self._to_qkv = load.matrix(qkv, x.width)
        self._to_z = load.matrix(projections("z", value_size, values), x.width)
        # Never quantised: it is small, and an error in a rate of decay compounds.
        ba = load.weight(projections("ba", whole.value_heads, channels(heads.queries, 1)), x.width)
        self._to_ba = backend.matrix(ba, bits=16)
        gains = np.tile(load.gain(f"{name}.norm", whole.value_dim), (len(heads.queries), 1))
        self._norm = Norm(filled_buffer(backend, gains), spec.norm_epsilon)
        output = [Projection(f"{name}.out_proj", load.hidden_size)]
        self._output = load.matrix(output, value_size, kept_inputs=values)
        self._recurrence = Recurrence(whole, load, name, space, heads)
        space.recurrent_layers.append(self._recurrence)

    def update_cache(self, rows: Rows) -> None:
        backend, x, recurrence = self._backend, self._x, self._recurrence
        assert rows.recurrent and rows.draft_slots is not None
        backend.linear(rows.count, x.states, self._to_qkv, recurrence.qkv, norm=x.norm)
        backend.linear(rows.count, x.states, self._to_ba, recurrence.ba, norm=x.norm)
        recurrence.keep_drafts(rows.count, rows.draft_slots)
        recurrence.run(rows.recurrent)

    def forward(self, rows: Rows) -> None:
        backend, count, x = self._backend, rows.count, self._x
        result, z = self._recurrence.result, self._recurrence.z
        backend.linear(count, x.states, self._to_z, z, norm=x.norm)
        backend.norm_heads(count, result, self._norm)
        backend.gate(count, z, self._activation, result, result)
        self._out.add_product(count, result, self._output)


class Recurrence:
    """The part of the layer that reads and writes the state: from `qkv` and `ba` to `result`."""

    _states: StateCache

    def __init__(
        self, whole: StateShape, load: WeightLoader, name: str, space: Workspace, heads: Heads
    ) -> None:
        self._backend = backend = load.backend
        own_keys, own_values, dim = len(heads.keys), len(heads.queries), whole.key_dim
        self.shape = shape = StateShape(own_keys, own_values, dim, whole.value_dim, whole.conv_taps)

        taps = load.floats(f"{name}.conv1d.weight", whole.channels, 1, whole.conv_taps)[:, 0]
        q, k, v = np.split(taps, [whole.key_heads * dim, 2 * whole.key_heads * dim])
        keys, values = channels(heads.keys, dim), channels(heads.queries, whole.value_dim)
        self._taps = filled_buffer(backend, np.concatenate([q[keys], k[keys], v[values]]).T)
        a_log, dt_bias = (
            load.floats(f"{name}.{n}", whole.value_heads) for n in ("A_log", "dt_bias")
        )
        rates = np.stack([np.exp(a_log), dt_bias])[:, channels(heads.queries, 1)]
        self._rates = filled_buffer(backend, rates)
        # An RMS norm with these gains gives K length 1, and Q length 1 / sqrt(dim).
        gains = np.repeat([1 / dim, dim**-0.5], own_keys * dim).reshape(-1, dim)
        self._l2_norm = Norm(filled_buffer(backend, gains.astype(np.float32)), _L2_EPSILON / dim)

        inputs, value_size = (shape.channels, 2 * own_values), own_values * shape.value_dim
        self.qkv, self.ba, self._convolved, self.result, self.z = space.borrow(
            *inputs, shape.channels, value_size, value_size
        )
        kept = [backend.buffer((space.limits.draft_slots, width), "float32") for width in inputs]
        self._inputs_and_kept = list(zip((self.qkv, self.ba), kept, strict=True))

    def allocate(self, num_states: int) -> None:
        self._states = self._backend.state_cache(self.shape, num_states)

    def run(self, rows: StateRows) -> None:
        backend, convolved, states = self._backend, self._convolved, self._states
        backend.causal_conv(rows, self.qkv, self._taps, states, convolved)
        backend.norm_heads(rows.count, convolved, self._l2_norm)
        backend.gated_delta_rule(rows, convolved, self.ba, self._rates, states, self.result)

    def keep_drafts(self, count: Buffer, draft_slots: Buffer) -> None:
        for inputs, kept in self._inputs_and_kept:
            self._backend.scatter_rows(count, inputs, draft_slots, kept)

    def replay(self, rows: StateRows, draft_slots: Buffer) -> None:
        for inputs, kept in self._inputs_and_kept:
            self._backend.gather_rows(rows.count, kept, draft_slots, inputs)
        self.run(rows)
