"""Attention over a latent cache, in which all heads share one vector."""

import numpy as np

from fastdeploy_mtp.backend import Backend, Buffer, Latent
from fastdeploy_mtp.config import FP8, INT8
from fastdeploy_mtp.conformance import attention
from fastdeploy_mtp.conformance.kv_cache import stored
from fastdeploy_mtp.conformance.support import Check, expect_close, floats


class LatentLayer(attention.Layer):
    def __init__(
        self, backend: Backend, kv_type: str | None, heads: int = 2, turned: int = 6, rank: int = 21
    ) -> None:
        latent = Latent(rank, 0.8 * rank**-0.5)
        super().__init__(backend, kv_type, (heads, 1, turned + rank), latent=latent, rotated=turned)

    def store(self, qkv: np.ndarray, attends: bool) -> Buffer:
        backend = self.backend
        queries, keys = (floats(backend, part) for part in np.split(qkv, [-self.dim], 1))
        table = floats(backend, self.rope)
        backend.rope_and_cache(self.rows, keys, table, self.cache)
        if attends:
            backend.rotate(self.rows, queries, table, self.dim)
        return queries


def causal(backend: Backend, kv_type: str | None) -> None:
    for heads, turned, rank, length in [(3, 6, 21, 275), (48, 64, 512, 60)]:
        layer = LatentLayer(backend, kv_type, heads, turned, rank)
        layer.check_last(qkv := layer.random(length), 3)
        keys = attention.rotated(qkv[:, None, -layer.dim :], layer.rope)[:, None]
        expected = stored(keys, layer.scales)[0] if layer.scales else keys
        slots = np.array(layer.slots(range(length)))
        expect_close(backend.read_kv(layer.cache, slots), expected, rtol=1e-3, atol=1e-6)


CHECKS = [
    *(
        Check(f"{each or 'fp16'} latent attention: causal", causal, (each,), each)
        for each in (None, INT8, FP8)
    ),
    Check("fp16 latent attention: any key range", attention.any_key_range, (None, LatentLayer)),
    Check(f"{INT8} latent attention: trees", attention.trees, (INT8, False, LatentLayer), INT8),
    Check(
        "exact: fp16 latent attention in any chunks",
        attention.any_chunks,
        (None, LatentLayer),
        is_exactness=True,
    ),
    Check(
        "exact: fp16 latent attention in a tree",
        attention.trees,
        (None, True, LatentLayer),
        is_exactness=True,
    ),
]
