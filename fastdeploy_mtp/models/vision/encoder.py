"""Takes a tile through an encoder: cut into patches, embed, run the layers, merge into tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fastdeploy_mtp.backend import Matrix, Norm
from fastdeploy_mtp.ipc.messages import ImageInput
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader
from fastdeploy_mtp.models.vision.layers import EncoderLayer, Heads, Patches
from fastdeploy_mtp.models.vision.spec import VisionSpec

Encoding = Generator[None, None, np.ndarray]


class Encoder(ABC):
    """Patches come token by token, so those that are merged are always neighbours in one piece."""

    layers: Sequence[EncoderLayer] = ()
    deepstack: Mapping[int, Callable[[], np.ndarray]] = {}
    """Like merge(), for the outputs of earlier layers, by their index."""

    def __init__(
        self,
        spec: VisionSpec,
        load: WeightLoader,
        step_tokens: int,
        width: int,
        heads: Heads | None,
    ) -> None:
        self._spec, self.backend, self.text_width = spec, load.backend, load.hidden_size
        self.load, self.group = replace(load, hidden_size=width), spec.merge_size**2
        self.piece_tokens = min(max(1, step_tokens // self.group), spec.max_tokens)
        sizes = self.piece_tokens * self.group, spec.max_tokens * self.group
        self.space = Patches(self.load, *sizes, heads)
        self.num_tokens = self.backend.buffer((1,), "int32")

    @abstractmethod
    def embed(self, pixels: np.ndarray, places: np.ndarray, grid: tuple[int, int]) -> None:
        """Fills the residual. A patch's pixels are [y, x, colour], and its place (row, column)."""

    @abstractmethod
    def merge(self) -> np.ndarray:
        """The embeddings of the tokens whose patches are in the residual."""

    def rope_coordinates(self, places: np.ndarray) -> np.ndarray:
        return places

    def encode(self, image: ImageInput) -> Encoding:
        """Yields between short pieces of work. Each token's deepstack features follow its own."""
        space, (pixels, places, grid) = self.space, self._cut(image)
        size = space.limits.tokens
        pieces = [range(at, min(at + size, len(places))) for at in range(0, len(places), size)]
        space.begin(self.rope_coordinates(places))
        for piece in pieces:
            space.select(piece)
            self.embed(self._normalize(pixels[piece]), places[piece], grid)
            space.store()
            yield
        features: dict[int, list[np.ndarray]] = {index: [] for index in (-1, *self.deepstack)}
        for index, layer in enumerate(self.layers):
            for piece in pieces:
                space.fetch(piece)
                layer.update_cache()
                yield
            for piece in pieces:
                space.fetch(piece)
                layer.attend()
                yield
                layer.feed_forward()
                space.store()
                if index in self.deepstack:
                    features[index].append(self.deepstack[index]())
                yield
        for piece in pieces:
            space.fetch(piece)
            features[-1].append(self.merge())
            yield
        return np.hstack([np.concatenate(parts) for parts in features.values()])

    def patch_embedding(
        self, weight: np.ndarray, bias: np.ndarray | None = None
    ) -> Callable[[np.ndarray, np.ndarray], None]:
        """A function that projects pixels and adds positions. It is small, so it keeps 16 bits."""
        space, weight = self.space, weight.reshape(len(weight), -1)
        matrix = self.backend.matrix(weight, bits=16, bias=bias)
        [inputs] = space.borrow(weight.shape[1])

        def embed(pixels: np.ndarray, positions: np.ndarray) -> None:
            inputs.write(pixels)
            space.residual.write(positions)
            self.backend.linear(space.count, inputs, matrix, space.residual, accumulate=True)

        return embed

    def projection(
        self, matrix: Matrix, inputs: int, norm: Norm | None = None
    ) -> Callable[[np.ndarray], np.ndarray]:
        """A function from merged patches to the language model's embeddings."""
        merged, out = (
            self.backend.buffer((self.piece_tokens, width), "float32")
            for width in (inputs, self.text_width)
        )

        def project(tokens: np.ndarray) -> np.ndarray:
            self.num_tokens.write([len(tokens)])
            merged.write(tokens)
            self.backend.linear(self.num_tokens, merged, matrix, out, norm=norm)
            return out.read(len(tokens)).copy()

        return project

    def by_token(self) -> np.ndarray:
        """The residual as [tokens, patches, width]."""
        return self.space.read(self.space.residual).reshape(-1, self.group, self.load.hidden_size)

    def _cut(self, image: ImageInput) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
        side, merge = self._spec.patch_side, self._spec.merge_size
        rows, columns = image.height // side, image.width // side
        pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
        pixels = pixels[: rows * side, : columns * side].reshape(rows, side, columns, side, 3)
        places = np.indices((rows, columns)).reshape(2, rows // merge, merge, -1, merge)
        places = places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        return pixels[places[:, 0], :, places[:, 1]], places, (rows, columns)

    def _normalize(self, pixels: np.ndarray) -> np.ndarray:
        settings, values = self._spec.processor, pixels.astype(np.float32)
        if settings.do_rescale:
            values *= settings.rescale_factor
        if settings.do_normalize:
            values -= np.array(settings.image_mean, np.float32)
            values /= np.array(settings.image_std, np.float32)
        return values.reshape(len(values), -1)
