"""The speeds that our engine would have at the machine's whole bandwidth and peak arithmetic."""

import os
import shlex
import subprocess
from pathlib import Path

from benchmarks.peers.turns import LIMIT, Entrant, Run, Sample
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.loader.paddle_layout import open_checkpoint
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.models.layers.attention import AttentionSpec
from fastdeploy_mtp.models.layers.moe import MoeSpec
from fastdeploy_mtp.models.layers.names import layer_of
from fastdeploy_mtp_backends.cpu import available_isas


def _weights_of_a_token(folder: Path, config: ModelConfig) -> int:
    """Those in the layers, but for the experts that it does not choose."""
    moe = next((each.mlp for each in config.layers if isinstance(each.mlp, MoeSpec)), None)
    share = moe.experts_per_token / moe.num_experts if moe else 1
    tensors = open_checkpoint(folder, config).tensors
    in_layers = (name for name in tensors if layer_of(name, config.num_hidden_layers) is not None)
    return round(sum(tensors[n].size * (share if ".experts." in n else 1) for n in in_layers))


class Limits:
    def __init__(self, folder: Path, threads: int) -> None:
        self.isa = available_isas()[-1]
        self._program, self._threads = folder / "limits", threads
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        flags = f"-std=c++17 -O2 -march=native -pthread -DFDMTP_ISA_{self.isa.upper()}".split()
        source = Path(__file__).with_suffix(".cc")
        subprocess.run([*compiler, *flags, source, "-o", self._program], check=True)

    def entrant(self, model: str, bits: int, length: int) -> Entrant:
        """For a prompt of this length, and then for decoding with an int8 cache."""
        config = read_model_config(folder := locate(model))
        in_layers, in_head = (
            _weights_of_a_token(folder, config),
            config.vocab_size * config.hidden_size,
        )
        mixers = [each.mixer for each in config.layers if isinstance(each.mixer, AttentionSpec)]
        # A prompt token meets the layers' weights, and on average half of the keys and values.
        operations = 2 * (in_layers + length * sum(each.query_size for each in mixers))
        # Scales count, and a 4-bit model's LM head has 8 bits.
        held_bits = {16: 12 if self.isa in ("avx512", "neon_i8mm") else 16, 8: 8, 4: 4.25}[bits]
        read = round(in_layers * held_bits + in_head * max(8, held_bits)) // 8
        read += 2 * length * sum(each.kv_size for each in mixers)
        kind = "bf16" if bits == 16 else "int8"

        def measure(_: int) -> Run:
            return Run(self._sample(kind, operations), self._sample("bytes", read))

        return Entrant(LIMIT, f"{operations} {kind} operations, {read} bytes a token", measure)

    def _sample(self, kind: str, per_token: int) -> Sample:
        per_second = float(subprocess.check_output([self._program, str(self._threads), kind]))
        return Sample(per_second / per_token, 1.0)
