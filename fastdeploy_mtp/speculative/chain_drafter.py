"""Decides when a step drafts chains on the device instead of trees on the host, and how long.

Trees accept more, but the host must wait for each level, and works on every node. That pays with a
few streams, and leaves a card idle with many.
"""

from collections.abc import Sequence

from fastdeploy_mtp.config import SpeculativeConfig
from fastdeploy_mtp.speculative.budget import StepLoad
from fastdeploy_mtp.speculative.cost import StepCosts, Work
from fastdeploy_mtp.speculative.device_chains import Chain, DeviceChains
from fastdeploy_mtp.speculative.drafter import Drafter
from fastdeploy_mtp.speculative.proposers.mtp import MtpProposer
from fastdeploy_mtp.speculative.tree import Node

_MANY_STREAMS = 8
# What is known of a depth fades toward this chance, so a depth that was given up is tried again.
_PRIOR_CHANCE, _PRIOR_TRIES, _KEPT = 0.7, 4, 0.98


class ChainDrafter:
    def __init__(self, drafter: Drafter, config: SpeculativeConfig) -> None:
        self._drafter = drafter
        models = {source: each for source, each in enumerate(drafter.proposers) if each.num_layers}
        heads = {source: each for source, each in models.items() if isinstance(each, MtpProposer)}
        self._needs_host = len(models) > len(heads)
        self._source = min(heads, default=0)
        self._head = heads.get(self._source)
        self._longest = min(config.max_drafts, config.num_model_steps)
        self._tries, self._hits = [0.0] * self._longest, [0.0] * self._longest
        self.nodes: list[Node] = []
        """They stand for any chain's drafts in a batch."""
        for depth in range(1, self._longest + 1):
            self.nodes.append(Node(self.nodes[-1] if self.nodes else None, (0,) * depth))
            self.nodes[-1].sources = 1 << self._source

    def choose_length(self, load: StepLoad, num_left_out: int) -> int | None:
        """None if the step should have trees. Some requests can have only those."""
        drafter = self._drafter
        if self._needs_host:
            return None
        if (
            self._head
            and drafter.costs
            and load.decoding.tokens - 2 * num_left_out >= _MANY_STREAMS
        ):
            return self._best_length(load, drafter.costs)
        if self._head and not drafter.costs and len(drafter.proposers) == 1 and not num_left_out:
            return self._longest
        return 0 if drafter.is_resting else None

    def draft(self, chains: Sequence[Chain], on_device: DeviceChains) -> None:
        """Once after each pass of the target, even with no chains."""
        if self._head:
            self._head.draft_chains(chains, on_device)

    def learn(self, outcomes: Sequence[tuple[int, int]], load: StepLoad, seconds: float) -> None:
        """Takes each chain's length and its accepted drafts, and the whole step's time."""
        self._drafter.note_rest()
        if (costs := self._drafter.costs) and not load.prompt_tokens:
            (streams, keys, _), lengths = load.decoding, [length for length, _ in outcomes]
            tokens = streams + sum(lengths)
            target = costs.target.of(work := Work(tokens, keys * tokens // streams, keys))
            head = (
                max(lengths) * costs.proposers[self._source].of(load.decoding) if self._head else 0
            )
            # No one waited between the passes, so they share the time as they were expected to.
            costs.observe_target(work, seconds * target / (target + head))
        self._tries = [_KEPT * each for each in self._tries]
        self._hits = [_KEPT * each for each in self._hits]
        for length, accepted in outcomes:
            for depth in range(min(length, accepted + 1)):
                self._tries[depth] += 1
                self._hits[depth] += depth < accepted

    def _best_length(self, load: StepLoad, costs: StepCosts) -> int:
        streams, keys, _ = load.decoding
        head_seconds = costs.proposers[self._source].of(load.decoding)
        # Prompt tokens must be computed some time, so they change only what a draft costs.
        for_prompts = costs.target.of_tokens(streams + load.prompt_tokens)
        for_prompts -= costs.target.of_tokens(streams)

        def seconds(length: int) -> float:
            work = Work(streams * (1 + length) + load.prompt_tokens, keys * (1 + length), keys)
            return costs.target.of(work) - for_prompts + length * head_seconds

        speeds, tokens, chance = [1 / seconds(0)], 1.0, 1.0
        for length, (hits, tries) in enumerate(zip(self._hits, self._tries, strict=True), 1):
            chance *= (hits + _PRIOR_CHANCE * _PRIOR_TRIES) / (tries + _PRIOR_TRIES)
            tokens += chance
            speeds.append(tokens / seconds(length))
        return speeds.index(max(speeds))
