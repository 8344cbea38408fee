"""The ops of Gated DeltaNet, which keeps one state for each sequence in place of a KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from fastdeploy_mtp.backend.memory import Buffer

StateCache = Any  # A back end owns its layout.


@dataclass(frozen=True)
class StateShape:
    key_heads: int
    value_heads: int  # Each run of value_heads / key_heads shares a key head.
    key_dim: int
    value_dim: int
    conv_taps: int

    @property
    def channels(self) -> int:
        """Of Q, K and V together, in that order."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def size(self) -> int:
        """The numbers in one state."""
        matrices = self.value_heads * self.key_dim * self.value_dim
        return matrices + (self.conv_taps - 1) * self.channels


@dataclass(frozen=True)
class StateRows:
    """A sequence's rows are neighbours: at least one real token, and then its drafts.

    Its first row goes on from the state `sources`, which is zeros for NO_STATE. What its last real
    token leaves is stored in `states`, which no other sequence of the pass names. A draft goes on
    from its parent, and stores nothing.
    """

    count: Buffer
    parents: Buffer
    sources: Buffer
    states: Buffer

    def __iter__(self) -> Iterator[Buffer]:
        return iter((self.count, self.parents, self.sources, self.states))


class RecurrentOps(Protocol):
    def state_bytes(self, shape: StateShape) -> int: ...

    def state_cache(self, shape: StateShape, num_states: int) -> StateCache:
        """One layer's states. Each holds the convolution's last inputs, and a matrix a head."""

    def causal_conv(
        self, rows: StateRows, x: Buffer, weights: Buffer, cache: StateCache, out: Buffer
    ) -> None:
        """SiLU of each channel's convolution. `weights` is [taps, channels], oldest tap first."""

    def gated_delta_rule(
        self,
        rows: StateRows,
        qkv: Buffer,
        gates: Buffer,
        rates: Buffer,
        cache: StateCache,
        out: Buffer,
    ) -> None:
        """Takes each value head's matrix S through its tokens, one at a time.

        A row of `gates` holds every head's b and then every head's a. `rates` is [2, heads]: A and
        dt_bias. For each token:

            S *= exp(-A * softplus(a + dt_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            out = q @ S
        """
