"""What a device must offer, and how its adapter is found.

Ops write into buffers made at start. Each handles the first `count[0]` rows, read from a buffer, so
that a pass can be recorded once and replayed for any batch. An output's later rows may be lost.
Activations are float32.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from fastdeploy_mtp.config import FP8, INT8, EngineConfig, refuse_unknown
from fastdeploy_mtp.errors import EngineError, InputError
from fastdeploy_mtp.ipc.messages import Clipping

ENTRY_POINT_GROUP = "fastdeploy_mtp.backends"
NO_PARENT = -1
REJECTED = -1
KV_BOUNDS = {INT8: 127, FP8: 448}

# A back end owns these layouts; everyone else only hands them back to it.
Matrix = Any
MatrixStack = Any
KVCache = Any


class Buffer(Protocol):
    """Device memory that the host can fill and read."""

    def write(self, values: Sequence[Any] | np.ndarray) -> None:
        """Fills the leading rows."""

    def write_row(self, row: int, values: Sequence[int] | np.ndarray) -> None:
        """Fills the start of one row."""

    def read(self, rows: int) -> np.ndarray:
        """The leading rows, valid until the buffer next changes."""


@dataclass(frozen=True)
class Norm:
    gain: Buffer
    epsilon: float


@dataclass(frozen=True)
class Latent:
    """A slot holds one vector: every head's key, whose last `rank` channels are their value."""

    rank: int
    score_scale: float


@dataclass(frozen=True)
class CacheShape:
    kv_heads: int
    head_dim: int
    block_size: int
    latent: Latent | None = None

    @property
    def slot(self) -> tuple[int, int, int]:
        """[K and V, kv heads, head_dim]. A latent cache has only K."""
        return 1 if self.latent else 2, self.kv_heads, self.head_dim

    @property
    def value_dim(self) -> int:
        return self.latent.rank if self.latent else self.head_dim

    @property
    def score_scale(self) -> float:
        return self.latent.score_scale if self.latent else self.head_dim**-0.5


@dataclass(frozen=True)
class Routing:
    """Experts are ranked by score plus bias, and weighed by score. Ties go to the first.

    Only those in the best `chosen_groups` of equal groups compete. A group's rank is the sum of its
    two best.
    """

    sigmoid: bool = False  # Otherwise the scores are a softmax.
    normalize: bool = True  # The chosen weights then add up to `scale`.
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1


@dataclass(frozen=True)
class KvScales:
    """One layer's cache stores x as the code nearest to x / step + zero point, within its bound."""

    quant_type: str
    steps: np.ndarray  # float32, in the shape of a slot
    zero_points: np.ndarray  # likewise, and not only whole numbers


@dataclass(frozen=True)
class Rows:
    """The flat run of rows in one pass. Every field is int32."""

    count: Buffer
    token_ids: Buffer
    positions: Buffer
    slots: Buffer  # block * block_size + offset: where the row's K and V go
    # The row that a draft follows, else NO_PARENT. One from an earlier pass is listed past `count`,
    # with its position, slot and parent.
    parents: Buffer
    key_ranges: Buffer  # flat (start, end) pairs of visible logical positions
    table_of_row: Buffer
    block_tables: Buffer


class MaskInputs(NamedTuple):
    """The arguments of update_attn_mask_offsets, in order."""

    ids_remove_padding: Buffer
    seq_lens_this_time: Buffer
    seq_lens_encoder: Buffer
    seq_lens_decoder: Buffer
    cu_seqlens_q: Buffer
    attn_mask_offsets_full: Buffer
    attn_mask_offsets_decoder: Buffer
    is_block_step: Buffer
    decode_states: Buffer
    mask_rollback: Buffer


class LogitEdits(NamedTuple):
    """Changes to distinct columns: the repetition penalty is applied, then the bias is added."""

    columns: np.ndarray
    repetition_penalties: np.ndarray
    biases: np.ndarray


class SampleSpec(NamedTuple):
    """How to sample one row. A token's noise depends only on `noise_key` and the token's id."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    noise_key: int = 0  # below 2**63
    num_logprobs: int = -1  # 0 gives only the sampled token's; -1 gives none
    edits: LogitEdits | None = None
    allowed: bytes | None = None  # a bit for each token id, lowest first


@dataclass(frozen=True)
class Samples:
    """Column 0 is the sampled token; the likeliest tokens follow."""

    token_ids: Buffer
    logprobs: Buffer


class Backend(Protocol):
    description: str
    arithmetic: str
    """Workers of one engine must agree on this."""
    exact: bool
    """Whether a row's bits are independent of the batch, the chunking and the thread count."""
    checks_first_runs: bool
    """Whether a recorded pass is slow the first time that it meets each power of two of rows."""
    weight_bytes: int
    buffer_bytes: int
    """What the matrices and buffer() have allocated so far."""
    float_bytes: int
    """What an unquantised weight takes."""

    def available_memory(self) -> int: ...

    def buffer(self, shape: Sequence[int], dtype: str) -> Buffer:
        """A buffer of zeros."""

    def matrix(
        self, weight: np.ndarray, *, bits: int, gated: bool = False, bias: np.ndarray | None = None
    ) -> Matrix:
        """Packs [outputs, inputs] weights in 16, 8 or 4 bits. Gated ones hold gate rows first."""

    def matrix_stack(
        self, weights: Iterable[np.ndarray], size: int, *, bits: int, gated: bool = False
    ) -> MatrixStack:
        """Packs `size` matrices of one shape, holding one unpacked at a time."""

    def kv_block_bytes(self, shape: CacheShape, quant_type: str | None = None) -> int:
        """Raises InputError for a type that the device lacks."""

    def kv_cache(
        self, shape: CacheShape, num_blocks: int, scales: KvScales | None = None
    ) -> KVCache:
        """One layer's cache, 8-bit if it has scales. Unwritten slots may hold anything."""

    def read_kv(self, cache: KVCache, slots: np.ndarray) -> np.ndarray:
        """What attention sees in the slots: float32 [slots, *shape.slot]."""

    def clipping(self) -> Clipping:
        """Counts what has been written to 8-bit caches."""

    def reset_clipping(self) -> None: ...

    def record(self, run_pass: Callable[[], None]) -> Callable[[], None]:
        """A quick way to repeat `run_pass`, which may only call the ops up to build_mtp_rows."""

    def embed(self, count: Buffer, table: Matrix, token_ids: Buffer, out: Buffer) -> None:
        """The table has at least 8 bits."""

    def linear(
        self,
        count: Buffer,
        x: Buffer,
        matrix: Matrix,
        out: Buffer,
        *,
        norm: Norm | None = None,
        accumulate: bool = False,
    ) -> None:
        """norm(x) times the matrix, plus its bias. A gated matrix gives silu(gate) * up."""

    def grouped_linear(
        self, count: Buffer, x: Buffer, stack: MatrixStack, chosen: Buffer, out: Buffer
    ) -> None:
        """Part j of out[i] is matrix chosen[i, j] times x[i], or times its part j if x is wider.

        A row chooses no matrix twice. Matrices that no row chose are not read.
        """

    def route(
        self,
        count: Buffer,
        logits: Buffer,
        bias: Buffer,
        routing: Routing,
        chosen: Buffer,
        weights: Buffer,
    ) -> None:
        """Fills each row of `chosen` with experts, best first."""

    def add_weighted(self, count: Buffer, parts: Buffer, weights: Buffer, out: Buffer) -> None:
        """Adds part j of parts[i] times weights[i, j] to out[i], in order of j."""

    def norm_heads(self, count: Buffer, x: Buffer, norm: Norm, first_column: int = 0) -> None:
        """In place. The gain is [heads, head_dim], and covers the columns from the first on."""

    def rms_norm(self, count: Buffer, x: Buffer, norm: Norm, out: Buffer) -> None: ...

    def gather_rows(self, count: Buffer, x: Buffer, indices: Buffer, out: Buffer) -> None: ...

    def rotate(self, rows: Rows, x: Buffer, rope_table: Buffer, head_dim: int) -> None:
        """In place, as much of each head as the table is wide. It holds cosines, then sines."""

    def rope_and_cache(self, rows: Rows, qkv: Buffer, rope_table: Buffer, cache: KVCache) -> None:
        """Rotates Q in place, and stores rotated K and V. For a latent cache, qkv is only K."""

    def attention(self, rows: Rows, qkv: Buffer, cache: KVCache, out: Buffer) -> None:
        """Keys come through the block table, except that a draft and its ancestors use their slots.

        Those slots lie in the same table's blocks. For a latent cache, qkv is only Q.
        """

    def move_kv(self, count: Buffer, cache: KVCache, sources: Buffer, destinations: Buffer) -> None:
        """Copies slots. No source is the destination of an earlier move."""

    def mtp_norm_concat(
        self,
        count: Buffer,
        embeddings: Buffer,
        embedding_norm: Norm,
        hidden: Buffer,
        hidden_rows: Buffer,
        hidden_norm: Norm,
        out: Buffer,
    ) -> None:
        """out[i] = concat(norm(embeddings[i]), norm(hidden[hidden_rows[i]]))."""

    def build_mtp_rows(
        self,
        target: Rows,
        next_tokens: Buffer,
        num_drafting: Buffer,
        drafting_rows: Buffer,
        head: Rows,
        hidden_rows: Buffer,
    ) -> None:
        """Gives the head a row for each target row that was not rejected, drafting rows first.

        Fills `hidden_rows` and the head's count, token ids, positions and slots.
        """

    def update_attn_mask_offsets(self, inputs: MaskInputs, key_ranges: Buffer) -> None: ...

    def sample(self, logits: Buffer, specs: Sequence[SampleSpec], out: Samples) -> None: ...

    def rank_drafts(
        self, logits: Buffer, specs: Sequence[SampleSpec], out: Samples, token_of_column: Buffer
    ) -> None:
        """Fills `out` with the tokens that would come nearest to being sampled, best first.

        A token's score is its edited logit plus the temperature times its noise, or -inf if it is
        filtered out. The logprobs are the log-softmax of the scores.
        """

    def verify_drafts(
        self, count: Buffer, sampled_rows: Buffer, samples: Samples, rows: Rows, next_tokens: Buffer
    ) -> None:
        """Sets each sampled row's next token: its sample, or REJECTED for a draft that fell."""


@dataclass(frozen=True)
class Meeting:
    """Where the workers that share a layer find each other."""

    rank: int
    size: int
    own_host: str
    first_host: str
    port: int  # It is free on the first rank's host.


@runtime_checkable
class Collectives(Protocol):
    """What a back end adds to allow tensor parallelism."""

    def join_ranks(self, meeting: Meeting) -> None: ...

    def sum_over_ranks(self, rows: int, x: Buffer) -> None:
        """In place, and in order of rank, so that no row's bits depend on where it lies."""


def create_backend(config: EngineConfig) -> Backend:
    adapters = metadata.entry_points(group=ENTRY_POINT_GROUP)
    if config.backend == "gpu" and "gpu" not in adapters.names:  # Paddle's word for it
        raise InputError("backend 'gpu' is not supported. Did you mean 'cuda'?")
    refuse_unknown("backend", [config.backend], sorted(adapters.names))
    adapter = adapters[config.backend]
    try:
        return adapter.load()(config)
    except (InputError, EngineError):
        raise
    except Exception as error:  # A plug-in or a driver can raise anything.
        raise EngineError(
            f"the {adapter.name} backend ({adapter.value}) could not start: "
            f"{type(error).__name__}: {error}"
        ) from error


def refuse_cpu_options(config: EngineConfig, backend: str) -> None:
    for name in ("cpu_isa", "num_threads"):
        if getattr(config, name):
            raise InputError(f"{name} does not apply to the {backend} backend")


def filled_buffer(backend: Backend, values: np.ndarray) -> Buffer:
    buffer = backend.buffer(values.shape, values.dtype.name)
    buffer.write(values)
    return buffer
