"""vLLM's offline interface. Its scripts run once `vllm` is changed to `fastdeploy_mtp.vllm`."""

from fastdeploy_mtp.vllm.inputs import TextPrompt, TokensPrompt
from fastdeploy_mtp.vllm.llm import LLM
from fastdeploy_mtp.vllm.outputs import CompletionOutput, RequestOutput
from fastdeploy_mtp.vllm.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
]
