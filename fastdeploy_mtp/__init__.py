"""LLM serving on PaddlePaddle, with bit-exact multi-token-prediction speculation."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastdeploy_mtp.chat.conversation import ToolCall
    from fastdeploy_mtp.client.kv_stats import KvCacheStats
    from fastdeploy_mtp.client.outputs import CompletionOutput, RequestMetrics, RequestOutput
    from fastdeploy_mtp.entrypoints.llm import LLM
    from fastdeploy_mtp.errors import EngineError, InputError
    from fastdeploy_mtp.ipc.messages import TokenLogprobs
    from fastdeploy_mtp.sampling_params import GuidedDecodingParams, SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineError",
    "GuidedDecodingParams",
    "InputError",
    "KvCacheStats",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "TokenLogprobs",
    "ToolCall",
]
# Imported on first use, so that the engine and the worker do not load the front end.
_MODULES = {
    "LLM": "entrypoints.llm",
    "CompletionOutput": "client.outputs",
    "EngineError": "errors",
    "GuidedDecodingParams": "sampling_params",
    "InputError": "errors",
    "KvCacheStats": "client.kv_stats",
    "RequestMetrics": "client.outputs",
    "RequestOutput": "client.outputs",
    "SamplingParams": "sampling_params",
    "TokenLogprobs": "ipc.messages",
    "ToolCall": "chat.conversation",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(f"{__name__}.ops")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
