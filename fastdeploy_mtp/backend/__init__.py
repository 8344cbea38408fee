"""What a device must offer. The implementations are in backends/, or in plug-ins."""

from fastdeploy_mtp.backend.async_ops import AsyncOps, Readback
from fastdeploy_mtp.backend.collectives import Collectives, RecordedCollectives, Rendezvous
from fastdeploy_mtp.backend.layers import NO_PARENT, LayerOps, MaskInputs, Norm, Routing, Rows
from fastdeploy_mtp.backend.memory import (
    KV_BOUNDS,
    Activation,
    Buffer,
    CacheShape,
    KVCache,
    KvScales,
    Latent,
    Matrix,
    MatrixStack,
    Memory,
    Weight,
    filled_buffer,
)
from fastdeploy_mtp.backend.plugins import ENTRY_POINT_GROUP, create_backend, refuse_cpu_options
from fastdeploy_mtp.backend.protocol import Backend, Graphs, Recording, graphs_of
from fastdeploy_mtp.backend.recurrent import StateCache, StateRows, StateShape
from fastdeploy_mtp.backend.sampling import REJECTED, LogitEdits, Samples, SampleSpec, SamplingOps

__all__ = [
    "ENTRY_POINT_GROUP",
    "KV_BOUNDS",
    "NO_PARENT",
    "REJECTED",
    "Activation",
    "AsyncOps",
    "Backend",
    "Buffer",
    "CacheShape",
    "Collectives",
    "Graphs",
    "KVCache",
    "KvScales",
    "Latent",
    "LayerOps",
    "LogitEdits",
    "MaskInputs",
    "Matrix",
    "MatrixStack",
    "Memory",
    "Norm",
    "Readback",
    "RecordedCollectives",
    "Recording",
    "Rendezvous",
    "Routing",
    "Rows",
    "SampleSpec",
    "Samples",
    "SamplingOps",
    "StateCache",
    "StateRows",
    "StateShape",
    "Weight",
    "create_backend",
    "filled_buffer",
    "graphs_of",
    "refuse_cpu_options",
]
