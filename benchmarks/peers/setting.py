"""What a comparison is run on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers.limits import Limits
from benchmarks.peers.llama import Build
from fastdeploy_mtp import LLM


class Repeats(NamedTuple):
    rounds: int
    steps: int  # of decoding, in each round


class Workload(NamedTuple):
    """A slower model gets fewer rounds, and shorter ones."""

    one_stream: Repeats
    many_streams: Repeats
    short_prompt: Repeats
    long_prompt: Repeats
    four_rows: int  # rounds
    has_short_chats: bool = False  # Prefill is not timed, but would take most of each turn.


_LONG = Workload(Repeats(8, 64), Repeats(3, 32), Repeats(6, 1), Repeats(2, 64), 101)
_MEDIUM = Workload(Repeats(2, 64), Repeats(2, 32), Repeats(2, 1), Repeats(1, 64), 101)
_SHORT = Workload(Repeats(2, 32), Repeats(1, 8), Repeats(1, 1), Repeats(1, 16), 15, True)


class Model(NamedTuple):
    name: str  # of its GGUF files too
    workload: Workload = _LONG
    is_random: bool = False
    drafter: str | None = None


DRAFTER = "SmolLM2-135M-Instruct"
SMOL_135M, SMOL_360M = SMALL = Model(DRAFTER), Model("SmolLM2-360M-Instruct")
SMOL_1_7B = Model("SmolLM2-1.7B-Instruct", _SHORT, drafter=DRAFTER)
SMOL_3B = Model("SmolLM3-3B", _SHORT, drafter=DRAFTER)
QWEN_4B = Model("Qwen3.5-4B", _SHORT, is_random=True)
MOE = Model("Qwen3-30B-A3B-slice", _MEDIUM, is_random=True)
MODELS = {each.name: each for each in (*SMALL, SMOL_1_7B, SMOL_3B, QWEN_4B, MOE)}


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
    is_quick: bool


@dataclass(frozen=True)
class Setting:
    tools: Tools
    model: Model
    weights: Weights

    @property
    def source(self) -> str:
        name = self.model.name
        return str(self.tools.ggufs / name) if self.model.is_random else f"HuggingFaceTB/{name}"

    @property
    def gguf(self) -> Path:
        return self.tools.ggufs / f"{self.model.name}-{self.weights.gguf_type}.gguf"

    @property
    def options(self) -> dict[str, Any]:
        """Of our engine, without speculation and with cold caches."""
        return {
            "model": self.source,
            "quantization": self.weights.quantization,
            "num_threads": self.tools.threads,
            "speculative_config": {"method": "none"},
            "enable_prefix_caching": False,
            "max_model_len": 8192,
        }

    @property
    def flags(self) -> list[str]:
        """Of our commands, with the default speculation."""
        quantization = ["--quantization", self.weights.name] * bool(self.weights.quantization)
        return [*quantization, f"--num-threads={self.tools.threads}", "--no-enable-prefix-caching"]

    def rounds(self, unless_quick: int) -> int:
        return 1 if self.tools.is_quick else unless_quick

    def llm(self, **options: Any) -> LLM:
        return LLM(**(self.options | options))
