"""Takes made-up requests through the real step: first to warm it up, then to time its passes."""

import random
import time

from PIL import Image

from fastdeploy_mtp.ipc.messages import Admission, ImageInput, Request, Run, Sampling, StepPlan
from fastdeploy_mtp.models.vision.spec import VisionSpec
from fastdeploy_mtp.sampling.sequence import SequenceState
from fastdeploy_mtp.speculative.cost import PassCost, StepCosts, token_counts
from fastdeploy_mtp.speculative.drafter import Drafter
from fastdeploy_mtp.speculative.tree import Node
from fastdeploy_mtp.worker.batch import Batch
from fastdeploy_mtp.worker.model_runner import ModelRunner
from fastdeploy_mtp.worker.scoring import lone_run

# Serving corrects the costs, so a rough start will do, and users wait for it.
_SECONDS = 0.4
_FIRST_TOKEN_COUNTS, _ALWAYS_TIMED = (1, 4, 8, 16), 8
_CONTEXT = 384


_PLAIN = Sampling(9, temperature=1.0)
_EVERY_KERNEL = Sampling(9, temperature=1.0, top_p=0.9, logit_bias={0: 1.0}, num_logprobs=1)


def warm_up(
    runner: ModelRunner,
    max_drafts: int,
    streams: int = 1,
    prompt_tokens: int = 1,
    sampling: Sampling = _PLAIN,
) -> None:
    """Prefill, drafting and release. The drafter must not have costs yet, or it might not draft."""
    limits, vocab_size = runner.limits, runner.target.model.config.vocab_size
    room = _longest_request(runner) - prompt_tokens - 1
    drafts = min(3, max_drafts, limits.sampled_tokens // streams - 1, room)
    prompt, request_ids = [index % vocab_size for index in range(prompt_tokens)], [*range(streams)]
    # The requests are all alike, so they write the same values and can share their blocks.
    blocks = [*range((prompt_tokens + drafts) // limits.block_size + 1)]

    def runs(start: int, num_tokens: int, num_drafts: int) -> list[Run]:
        return [
            lone_run(runner.pools, start, num_tokens, num_drafts, blocks, i) for i in request_ids
        ]

    admitted = [Admission(Request(each, prompt, sampling), []) for each in request_ids]
    runner.execute(StepPlan([], admitted, runs(0, prompt_tokens, 0)))
    runner.execute(StepPlan([], [], runs(prompt_tokens, 1, drafts)))
    runner.execute(StepPlan(request_ids, [], [], reset_caches=True))


def run_every_size(runner: ModelRunner, max_drafts: int) -> None:
    """The target and the drafter, so that neither a request nor a timing meets a slow first run."""
    limits = runner.limits
    most_streams = min(limits.sequences, runner.pools.states or limits.sequences)
    most_streams = max(1, min(most_streams, limits.sampled_tokens // (1 + min(2, max_drafts))))
    for shift in range((limits.tokens - 1).bit_length() + 1):
        tokens = min(limits.tokens, 1 << shift)
        streams = min(tokens, most_streams)
        prompt_tokens = min(tokens // streams, _longest_request(runner) - 1)
        warm_up(runner, min(2, max_drafts), streams, prompt_tokens, _EVERY_KERNEL)


def _longest_request(runner: ModelRunner) -> int:
    return min(runner.limits.context, runner.pools.blocks * runner.limits.block_size)


def encode_an_image(runner: ModelRunner, vision: VisionSpec) -> None:
    """Otherwise every stream would wait while the first image's kernels compile."""
    assert runner.encoder
    tile = vision.prepare(Image.new("RGB", (64, 64))).tiles[0]
    length = vision.num_tokens(tile.height, tile.width)
    runner.encoder.encode_now(ImageInput(b"", 0, length, tile.height, tile.width, tile.tobytes()))
    runner.execute(StepPlan([], [], [], freed_images=[b""]))


def measure_costs(runner: ModelRunner, drafter: Drafter) -> StepCosts:
    """Everything is written to block 0, so the pool stays untouched."""
    limits, deadline = runner.limits, time.perf_counter() + _SECONDS
    most = min(limits.sampled_tokens, limits.context)
    seconds: dict[int, float] = {}

    def measure(tokens: int) -> None:
        seconds[tokens] = min(seconds.get(tokens, 1e9), time_target(runner, tokens, 0))

    for tokens in sorted({min(tokens, most) for tokens in _FIRST_TOKEN_COUNTS}):
        if tokens <= _ALWAYS_TIMED or time.perf_counter() < deadline:
            measure(tokens)
    counts, extra = sorted(seconds), 0.0
    # With few tokens a pass waits for the weights, and that hides attention's time. So use many.
    context = min(_CONTEXT, limits.context - counts[-1])
    if time.perf_counter() < deadline:
        extra = time_target(runner, counts[-1], context) - seconds[counts[-1]]
    # One timing can be far off, and serving corrects this term only slowly.
    extra = min(max(extra, seconds[counts[-1]] / 20), seconds[counts[-1]] / 5)
    per_token_key = extra / (counts[-1] * max(1, context))
    for tokens in 2 * counts + [each for each in token_counts(most) if each not in counts]:
        if time.perf_counter() < deadline:
            measure(tokens)
    has_experts = runner.target.model.config.has_experts
    target = PassCost(seconds, per_token_key, limits.sampled_tokens, is_convex=not has_experts)
    return StepCosts(target, _measure_proposers(runner, drafter, target))


def _measure_proposers(
    runner: ModelRunner, drafter: Drafter, target: PassCost
) -> dict[int, PassCost]:
    """A pass of one token is timed. Larger ones are assumed to grow as the target's do."""
    depths = {source: each.num_layers for source, each in enumerate(drafter.proposers)}
    if not any(depths.values()):
        return {}
    drafter.fastest_pass.clear()
    warm_up(runner, max_drafts=3)
    costs, most = {}, runner.limits.sampled_tokens
    for source, depth in depths.items():
        if depth:
            share = drafter.fastest_pass.get(source, target.of_tokens(1)) / target.of_tokens(1)
            seconds = {tokens: share * target.of_tokens(tokens) for tokens in token_counts(most)}
            # A small model's layers are narrow, which its number of layers would not show.
            layers = min(depth / runner.target.model.config.num_hidden_layers, 2 * share)
            attention = target.per_token_key * layers
            costs[source] = PassCost(seconds, attention, most)
    return costs


def time_target(runner: ModelRunner, tokens: int, context: int) -> float:
    sequence = SequenceState(Admission(Request(0, [0] * (context + 1), Sampling(tokens)), []))
    blocks = [0] * -(-(context + tokens) // runner.limits.block_size)
    runner.target.set_block_tables([run := lone_run(runner.pools, context, 1, tokens - 1, blocks)])
    chain = [Node(None, ())]
    # Different tokens wake different experts, which is most of what a token costs in such a model.
    vocab_size = runner.target.model.config.vocab_size
    for token in random.Random(tokens).choices(range(vocab_size), k=tokens - 1):
        chain.append(Node(chain[-1], (*chain[-1].path, token)))
    started = time.perf_counter()
    batch = Batch(runner.limits)
    batch.add(run, sequence, chain[1:])
    runner.target.forward(batch)
    runner.sampler.sample(batch)
    return time.perf_counter() - started
