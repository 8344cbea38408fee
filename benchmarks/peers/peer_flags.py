"""Each peer's fastest flags. Where there are several, all run, and the fastest counts.

Slower on Zen 4 and 5 were no flash attention and llama.cpp's Q8_0 cache. Tried only on Zen 4, and
slower, were llama.cpp's unified cache and ngram-mod, and ik_llama.cpp's suffix drafts.
"""

from pathlib import Path
from typing import NamedTuple

from fastdeploy_mtp_backends.cpu import available_isas

LLAMA_CPP, IK_LLAMA_CPP = "llama.cpp", "ik_llama.cpp"
DRAFT_MODEL = Path("SmolLM2-135M-Instruct-Q8_0.gguf")


class Flags(NamedTuple):
    choices: tuple[str, ...]  # The flags below are added to the first.
    ngram: str
    draft_model: str
    translates_drafts: bool = False  # from another tokenizer
    small_cache: str = ""
    huge_pages: str = ""  # for the weights. It matters only to one stream, if at all.


FLAGS = {
    LLAMA_CPP: Flags(
        choices=("-fa on",),
        ngram="--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
        draft_model=f"--spec-type draft-simple --spec-draft-n-max 3 -md {DRAFT_MODEL}",
        huge_pages="--load-mode none",
    ),
    IK_LLAMA_CPP: Flags(
        # Which is fastest depends on the processor, the weights and the number of rows.
        choices=(
            "-fa on -mqkv -ctk bf16 -ctv bf16 -rtr",
            "-fa on -mqkv -ctk bf16 -ctv bf16",
            "-fa on -mqkv -rtr",
        ),
        ngram="--spec-type ngram-simple:n_max=3,ngram_size_n=2,ngram_size_m=3",
        draft_model=f"--spec-type draft:n_max=3,p_min=0.4 -md {DRAFT_MODEL}",
        translates_drafts=True,
        small_cache="-ctk q8_KV -ctv q8_0",
    ),
}
if "avx512" not in available_isas():
    # Here the fork aborts with a bf16 cache, and flash attention is not always the faster.
    for name, choices in (
        (LLAMA_CPP, ("-fa on", "-fa off")),
        (IK_LLAMA_CPP, ("-fa on -mqkv -rtr", "-fa off -mqkv -rtr")),
    ):
        FLAGS[name] = FLAGS[name]._replace(choices=choices)
