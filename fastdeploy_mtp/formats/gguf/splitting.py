"""How byte-level BPE splits text into words. A GGUF file only names its way, in `pre`."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each splits the pieces that the one before left.
    ignores_merges: bool = False  # A word that is in the vocabulary is one token.
    adds_bos: bool = False  # unless the file says


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str = "", without: str = "") -> str:
    upper, lower = f"[{_UPPER}{without}]", f"[{_LOWER}{without}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _words(_THREE_DIGITS)
_TEKKEN = rf"{_cased_words()}|{_ONE_DIGIT}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_cased_words(_ENDINGS + '?')}|{_THREE_DIGITS}|{_SIGNS}[\r\n/]*|{_SPACES}"
_KIMI_WORDS = _cased_words(_ENDINGS + "?", without=r"&&[^\p{Han}]")
_KIMI = rf"\p{{Han}}+|{_KIMI_WORDS}|{_THREE_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"
_DEEPSEEK3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    _ONE_DIGIT,
)

_BY_NAMES = {
    "chatglm-bpe dbrx smaug-bpe": Splitting((_LLAMA3,)),  # Phi-4 is dbrx, and SmolLM3 smaug-bpe.
    "deepseek-coder": Splitting(_DEEPSEEK_CODER),
    "deepseek-v3": Splitting(_DEEPSEEK3),
    "glm4 glm5": Splitting((_LLAMA3,), ignores_merges=True),
    "gpt-2": Splitting((_GPT2,)),
    "gpt-4o": Splitting((_GPT4O,)),
    "kimi-k2": Splitting((_KIMI,)),
    "llama-bpe llama-v3 llama3": Splitting((_LLAMA3,), ignores_merges=True, adds_bos=True),
    "pixtral tekken": Splitting((_TEKKEN,), ignores_merges=True, adds_bos=True),
    "deepseek-r1-qwen qwen2": Splitting((_words(_ONE_DIGIT),)),
    "qwen35": Splitting((_words(_ONE_DIGIT, r"\p{L}\p{M}"),)),
    "refact smollm starcoder": Splitting((_ONE_DIGIT, _GPT2)),
}
SPLITTINGS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
