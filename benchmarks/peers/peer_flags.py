"""Each peer's fastest flags. Where there are several, all run, and the fastest counts.

Slower on Zen 4 were: no flash attention; for llama.cpp, a unified or Q8_0 cache, ngram-mod and a
draft model; for ik_llama.cpp, no repacking, a BF16 or Q8_0 cache and suffix drafts.
"""

from pathlib import Path
from typing import NamedTuple

LLAMA_CPP, IK_LLAMA_CPP = "llama.cpp", "ik_llama.cpp"
DRAFT_MODEL = Path("SmolLM2-135M-Instruct-Q4_0.gguf")


class Flags(NamedTuple):
    always: str
    ngram: str
    draft_model: str = ""
    small_cache: str = ""
    huge_pages: str = ""  # for the weights. It matters only to one stream, if at all.


FLAGS = {
    LLAMA_CPP: Flags(
        always="-fa on",
        ngram="--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
        huge_pages="--load-mode none",
    ),
    IK_LLAMA_CPP: Flags(
        always="-fa on -rtr -mqkv",
        ngram="--spec-type ngram-simple:n_max=3,ngram_size_n=2,ngram_size_m=3",
        draft_model=f"--spec-type draft:n_max=3,p_min=0.4 -md {DRAFT_MODEL}",
        small_cache="-ctk q8_KV -ctv q8_0",
    ),
}
