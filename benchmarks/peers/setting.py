"""What a comparison is run on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers.limits import Limits
from benchmarks.peers.llama import Build
from fastdeploy_mtp import LLM

SMALL, LARGE = "135M", "360M"


class Weights(NamedTuple):
    quantization: str | None
    bits: int
    gguf_type: str

    @property
    def name(self) -> str:
        return self.quantization or "bf16"


BF16, WINT8, WINT4 = (
    Weights(None, 16, "BF16"),
    Weights("wint8", 8, "Q8_0"),
    Weights("wint4", 4, "Q4_0"),
)


class Tools(NamedTuple):
    peers: list[Build]
    avx2_peer: Build | None
    transformers_python: Path | None
    ggufs: Path
    prompts: Path
    limits: Limits
    threads: int
    scratch: Path


@dataclass(frozen=True)
class Setting:
    tools: Tools
    size: str
    weights: Weights

    @property
    def model(self) -> str:
        return f"HuggingFaceTB/SmolLM2-{self.size}-Instruct"

    @property
    def gguf(self) -> Path:
        return self.tools.ggufs / f"SmolLM2-{self.size}-Instruct-{self.weights.gguf_type}.gguf"

    @property
    def options(self) -> dict[str, Any]:
        """Of our engine, without speculation and with cold caches."""
        return {
            "model": self.model,
            "quantization": self.weights.quantization,
            "num_threads": self.tools.threads,
            "speculative_config": {"method": "none"},
            "enable_prefix_caching": False,
        }

    @property
    def flags(self) -> list[str]:
        """Of our commands, with the default speculation."""
        quantization = ["--quantization", self.weights.name] * bool(self.weights.quantization)
        return [*quantization, f"--num-threads={self.tools.threads}", "--no-enable-prefix-caching"]

    def llm(self, **options: Any) -> LLM:
        return LLM(**(self.options | options))
