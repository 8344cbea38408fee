"""Drafts what followed the longest earlier occurrence of the text's end.

Token ids are held as the characters of a string, whose search runs at C speed.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastdeploy_mtp.config import SpeculativeConfig
from fastdeploy_mtp.sampling.sequence import SequenceState
from fastdeploy_mtp.speculative.proposer import DraftStep, Proposer, ProposerContext

# Earlier outputs are indexed by runs of these lengths, and each run keeps its newest places. The
# longer finds a long match that commoner text has pushed out of the shorter's places.
_KEY_LENGTHS, _PLACES_PER_KEY = (3, 12), 4
# Most matches are short. Where a draft needs such a chance, they only take time to rate.
_HIGH_CHANCE, _SHORTEST_THEN = 0.6, 4


class Match(NamedTuple):
    length: int
    following: str


def _as_text(token_ids: Sequence[int]) -> str:
    return "".join(map(chr, token_ids))


def _match_length(text: str, source: str, end: int, known: int, most: int) -> int:
    """How far `text` and `source[:end]` end alike, given that `known` tokens do."""
    most = min(most, end, len(text))
    while known < most and source[end - known - 1] == text[-known - 1]:
        known += 1
    return known


def find_in_itself(text: str, shortest: int, longest: int, count: int) -> Match | None:
    """The newest of the longest matches. Each search starts where the last one stopped."""
    length, end, before = shortest - 1, 0, len(text) - 1
    while length < min(longest, before):
        start = text.rfind(text[-length - 1 :], 0, before)
        if start < 0:
            break
        end = start + length + 1
        length, before = _match_length(text, text, end, length + 1, longest), end - 1
    if not end:
        return None
    following = text[end : end + count]
    # A match that runs into the text's end is a cycle.
    return Match(length, (following * -(-count // len(following)))[:count])


class Prediction:
    """A client's guess at the output, such as a file before an edit."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self._text = _as_text(token_ids)
        self._end = 0  # of the last match

    def find(self, output: str, shortest: int, longest: int, count: int) -> Match | None:
        """Of the longest matches, the first from where the last one ended.

        Edits go through a text in order, which tells apart the places that look alike.
        """
        if self._text.startswith(output):
            length, end = longest, len(output)
        else:
            length, end = shortest - 1, 0
            while length < min(longest, len(output)):
                ending = output[-length - 1 :]
                start = self._text.find(ending, max(0, self._end - length))
                if (start := start if start >= 0 else self._text.rfind(ending)) < 0:
                    break
                end = start + length + 1
                length = _match_length(output, self._text, end, length + 1, longest)
        if length >= _SHORTEST_THEN:  # A short match in new text is chance.
            self._end = end
        return Match(length, self._text[end : end + count]) if end else None


def _runs(output: str) -> Iterator[tuple[str, int]]:
    for size in _KEY_LENGTHS:
        for end in range(size, len(output)):
            yield output[end - size : end], end


class OutputCache:
    """The newest outputs, up to a number of tokens. A search sees only those with its own salt."""

    def __init__(self, max_tokens: int) -> None:
        self.num_tokens = 0
        self._max_tokens = max_tokens
        self._outputs: deque[tuple[bytes, str]] = deque()
        self._places: dict[tuple[bytes, str], list[tuple[str, int]]] = {}

    def add(self, salt: bytes, output: str) -> None:
        output = output[: self._max_tokens]
        if len(output) <= min(_KEY_LENGTHS):
            return
        while self.num_tokens + len(output) > self._max_tokens:
            self._drop_oldest()
        self._outputs.append((salt, output))
        self.num_tokens += len(output)
        for run, end in _runs(output):
            places = self._places.setdefault((salt, run), [])
            places[:] = [(output, end), *places[: _PLACES_PER_KEY - 1]]

    def find(self, salt: bytes, text: str, shortest: int, longest: int, count: int) -> Match | None:
        best = None
        places = (self._places.get((salt, text[-size:]), ()) for size in _KEY_LENGTHS)
        for output, end in itertools.chain(*places):
            length = _match_length(text, output, end, 0, longest)
            if length >= (best.length + 1 if best else shortest):
                best = Match(length, output[end : end + count])
        return best

    def clear(self) -> None:
        self._outputs.clear()
        self._places.clear()
        self.num_tokens = 0

    def _drop_oldest(self) -> None:
        salt, output = self._outputs.popleft()
        self.num_tokens -= len(output)
        for run, _ in _runs(output):
            key = salt, run
            if kept := [place for place in self._places.get(key, ()) if place[0] is not output]:
                self._places[key] = kept
            else:
                self._places.pop(key, None)


class SuffixProposer(Proposer):
    def __init__(self, config: SpeculativeConfig) -> None:
        self._sizes = config.min_ngram_size, config.max_ngram_size
        self._texts: dict[SequenceState, str] = {}
        self._predictions: dict[SequenceState, Prediction] = {}
        tokens = config.suffix_cache_tokens
        self._cache = OutputCache(tokens) if tokens else None

    def propose(self, step: DraftStep) -> None:
        if step.min_chance >= 1:
            return
        shortest, longest = self._sizes
        if step.min_chance > _HIGH_CHANCE:
            shortest = min(max(shortest, _SHORTEST_THEN), longest)
        for tree in step.trees:
            sequence = tree.sequence
            text = self._texts.get(sequence, "")
            text = self._texts[sequence] = text + _as_text(sequence.token_ids[len(text) :])
            matches = [find_in_itself(text, shortest, longest, tree.max_nodes)]
            if predicted := sequence.sampling.prediction:
                if sequence not in self._predictions:
                    self._predictions[sequence] = Prediction(predicted)
                output = text[len(sequence.request.prompt_token_ids) :]
                find = self._predictions[sequence].find
                matches.append(find(output, shortest, longest, tree.max_nodes))
            if self._cache:
                salt = sequence.request.salt_digest
                matches.append(self._cache.find(salt, text, shortest, longest, tree.max_nodes))
            for match in filter(None, matches):
                node, tokens = tree.root, list(map(ord, match.following))
                if sequence.grammar:
                    del tokens[sequence.grammar.count_allowed(tokens) :]
                for length, token in enumerate(tokens, match.length):
                    node = step.add(tree, node, token, match_length=length)
                    if node.chance < step.min_chance:
                        break

    def release(self, sequence: SequenceState, is_finished: bool) -> None:
        self._texts.pop(sequence, None)
        self._predictions.pop(sequence, None)
        request = sequence.request
        if is_finished and self._cache and request.sampling.speculative:
            output = sequence.token_ids[len(request.prompt_token_ids) :]
            # A step may have gone on past the end.
            stops = (
                at + 1 for at, each in enumerate(output) if each in request.sampling.stop_token_ids
            )
            self._cache.add(request.salt_digest, _as_text(output[: next(stops, None)]))

    def reset_caches(self) -> None:
        if self._cache:
            self._cache.clear()


def create(context: ProposerContext) -> Proposer:
    return SuffixProposer(context.config)
