"""The ops that a forward pass is made of.

An op works on a matrix with one row for each token. It handles the first `count[0]` rows, and
reads that number from a buffer, so that a pass can be recorded once and replayed for any batch.
It may overwrite an output's later rows. Activations are float32.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fastdeploy_mtp.backend.memory import Activation, Buffer, KVCache, Matrix, MatrixStack
from fastdeploy_mtp.backend.recurrent import StateRows

NO_PARENT = -1


@dataclass(frozen=True)
class Norm:
    gain: Buffer
    epsilon: float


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
    # For the layers that keep something else than every token's K and V. No op reads these.
    windowed: "Rows | None" = None
    recurrent: StateRows | None = None
    draft_slots: Buffer | None = None  # where a recurrent layer keeps a draft's inputs, or -1
    # With M-RoPE, each row's own float32 entry of the RoPE table. No op reads it from here.
    rotations: Buffer | None = None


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


class LayerOps(Protocol):
    def embed(self, count: Buffer, table: Matrix, token_ids: Buffer, out: Buffer) -> None:
        """The table came in blocks, or has at least 8 bits."""

    def linear(
        self,
        count: Buffer,
        x: Buffer,
        matrix: Matrix,
        out: Buffer,
        *,
        norm: Norm | None = None,
        accumulate: bool = False,
        first_column: int = 0,
    ) -> None:
        """norm(x) times the matrix, plus its bias. A gated matrix applies its activation.

        `out` may be wider than the result. Its other columns are kept.
        """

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

    def scatter_rows(self, count: Buffer, x: Buffer, indices: Buffer, out: Buffer) -> None:
        """out[indices[i]] = x[i], unless the index is negative. Other rows of `out` are kept."""

    def gate(
        self,
        count: Buffer,
        gates: Buffer,
        activation: Activation,
        x: Buffer,
        out: Buffer,
        first_column: int = 0,
    ) -> None:
        """Gates as many columns of x as `gates` has, from the first on. `out` may be x."""

    def scale_rows(self, count: Buffer, x: Buffer, factors: Buffer, width: int) -> None:
        """In place: x[i, :width] *= factors[i, 0]."""

    def soft_cap(self, count: Buffer, x: Buffer, cap: float) -> None:
        """In place: cap * tanh(x / cap)."""

    def rotate(self, rows: Rows, x: Buffer, rope_table: Buffer, head_dim: int) -> None:
        """In place, as much of each head as the table is wide. It holds cosines, then sines."""

    def rope_and_cache(self, rows: Rows, qkv: Buffer, rope_table: Buffer, cache: KVCache) -> None:
        """Rotates Q in place, and stores rotated K and V. For a latent cache, qkv is only K."""

    def attention(
        self, rows: Rows, qkv: Buffer, cache: KVCache, out: Buffer, sinks: Buffer | None = None
    ) -> None:
        """Keys come through the block table, except that a draft and its ancestors use their slots.

        Those slots lie in the same table's blocks. Only the Q at the start of qkv is read, and
        only the blocks that a row's range of keys covers need exist. A sink is one more score in a
        head's softmax, whose value is zero. A latent cache takes none.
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
