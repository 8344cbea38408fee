"""How a language model treats the tokens that stand for an image."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.backend import Backend, Buffer
from fastdeploy_mtp.ipc.messages import ImageInput
from fastdeploy_mtp.models.rope import Rotary

Embeddings = Mapping[int, np.ndarray]  # the encoder's output for some rows of a pass, by row


@dataclass(frozen=True)
class MRope:
    """Qwen's M-RoPE. Its frequencies take turns among three positions: time, row and column.

    Text has the same position three times, which gives plain RoPE.
    """

    rotary: Rotary
    sections: tuple[int, int, int]  # how many frequencies each has
    token_side: int  # in pixels
    context: int

    def positions(self, images: Sequence[ImageInput], indices: Sequence[int]) -> list[list[int]]:
        """Of a sequence's tokens. Text resumes after an image's greatest, so it falls behind."""
        at, shift = np.array(indices)[:, None], 0
        found = at.repeat(3, 1)
        for image in images:
            width, within = image.width // self.token_side, at - image.offset
            own = image.offset + shift + np.hstack([0 * within, within // width, within % width])
            shift += max(width, image.length // width) - image.length
            found = np.where(within < 0, found, np.where(within < image.length, own, at + shift))
        return found.tolist()

    def rotations(self, positions: Sequence[Sequence[int]]) -> np.ndarray:
        """Each row's cosines, then its sines."""
        return self._table[np.array(positions)[:, self._axes], np.arange(self.rotary.dim)]

    @functools.cached_property
    def _table(self) -> np.ndarray:
        return self.rotary.table(self.context)

    @functools.cached_property
    def _axes(self) -> np.ndarray:
        turn, axis = np.divmod(np.arange(self.rotary.dim // 2), 3)
        return np.tile(np.where(turn < np.array(self.sections)[axis], axis, 0), 2)


@dataclass(frozen=True)
class ImageTokens:
    token_id: int  # what tables other than the embedding are read at
    mrope: MRope | None = None
    deepstack_layers: int = 0  # Each of this many first layers adds more of the encoder's output.
    full_attention_is_causal: bool = False  # They see each other only in layers with a window.


class ImageRows:
    """Puts some columns of the encoder's output in place of a pass's rows."""

    def __init__(self, backend: Backend, tokens: int, columns: slice) -> None:
        self._backend, self._columns, self._is_empty = backend, columns, True
        self._count, self._rows = backend.buffer((1,), "int32"), backend.buffer((tokens,), "int32")
        self._values = backend.buffer((tokens, columns.stop - columns.start), "float32")

    def write(self, embeddings: Embeddings) -> None:
        if embeddings:
            self._rows.write(list(embeddings))
            self._values.write(np.stack([each[self._columns] for each in embeddings.values()]))
        if embeddings or not self._is_empty:
            self._count.write([len(embeddings)])
        self._is_empty = not embeddings

    def scatter(self, out: Buffer) -> None:
        self._backend.scatter_rows(self._count, self._values, self._rows, out)
