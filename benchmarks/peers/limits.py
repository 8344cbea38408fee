"""The speeds that our engine would have at the machine's whole bandwidth and peak arithmetic."""

import os
import shlex
import subprocess
from pathlib import Path

from benchmarks.peers.turns import LIMIT, Entrant, Run, Sample
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.loader.paddle_layout import open_checkpoint
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.models.layers.attention import AttentionSpec
from fastdeploy_mtp_backends.cpu import available_isas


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
        weights, layer = open_checkpoint(folder, config).size, config.layers[0].mixer
        assert isinstance(layer, AttentionSpec)
        # A prompt token meets the layers' weights, and on average half of the keys and values.
        attention = length * layer.query_size * config.num_hidden_layers
        operations = 2 * (weights - config.vocab_size * config.hidden_size + attention)
        held_bits = 12 if bits == 16 and self.isa == "avx512" else bits
        read = weights * held_bits // 8 + 2 * length * layer.kv_size * config.num_hidden_layers
        kind = "bf16" if bits == 16 else "int8"

        def measure(_: int) -> Run:
            return Run(self._sample(kind, operations), self._sample("bytes", read))

        return Entrant(LIMIT, f"{operations} {kind} operations, {read} bytes a token", measure)

    def _sample(self, kind: str, per_token: int) -> Sample:
        per_second = float(subprocess.check_output([self._program, str(self._threads), kind]))
        return Sample(per_second / per_token, 1.0)
