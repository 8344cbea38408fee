"""A model's vocabulary as llguidance needs it."""

from llguidance import LLTokenizer, TokenizerWrapper


def grammar_tokenizer(source: str, vocab_size: int, eos_token_ids: list[int]) -> LLTokenizer:
    """`source` is the text of a tokenizer.json."""
    spelling = _SpellingOut(LLTokenizer(source, vocab_size, eos_token_ids, slices=[]))
    return LLTokenizer(TokenizerWrapper(spelling), vocab_size, eos_token_ids)


class _SpellingOut:
    """Keeps text that a grammar forces as text.

    llguidance would make a special token of an enum's "<code>", and then refuse that token itself.
    """

    bos_token_id = None

    def __init__(self, tokenizer: LLTokenizer) -> None:
        token_ids = range(tokenizer.vocab_size)
        self.eos_token_id = tokenizer.eos_token
        self.tokens = [tokenizer.decode_bytes([each]) for each in token_ids]
        self.special_token_ids = list(filter(tokenizer.is_special_token, token_ids))
        self._tokenizer = tokenizer
        self._special = set(self.special_token_ids)

    def __call__(self, text: bytes) -> list[int]:
        token_ids = []
        for token_id in self._tokenizer.tokenize_bytes(text):
            if token_id in self._special:
                token_ids += self._tokenizer.greedy_tokenize(self.tokens[token_id].decode())
            else:
                token_ids.append(token_id)
        return token_ids
