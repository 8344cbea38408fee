"""The scheduler against a stand-in worker that records what each slot holds."""

import random
import sys

import pytest
from msgspec.structs import replace

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.engine.request import allowed_cuts
from fastdeploy_mtp.engine.scheduler import Scheduler
from fastdeploy_mtp.ipc.messages import NO_STATE, Pools, Request, RunResult, Sampling, StepResult
from fastdeploy_mtp.models.rows import slot_of
from tests.tiny import bidirectional_offsets


class SlotKeeper:
    def __init__(self, rng, window=None):
        self.rng, self.window = rng, window
        self.window_slots, self.states = {}, {}
        self.requests, self.tokens, self.slots = {}, {}, {}

    def step(self, plan):
        for request_id in plan.released:
            del self.tokens[request_id]
        for admission in plan.admitted:
            request = admission.request
            assert request.request_id not in self.tokens
            self.requests[request.request_id] = request
            self.tokens[request.request_id] = request.prompt_token_ids + admission.output_token_ids
        return StepResult([self._run(run) for run in plan.runs])

    def _run(self, run):
        request, tokens = self.requests[run.request_id], self.tokens[run.request_id]
        if run.is_ahead:
            tokens_left = len(request.prompt_token_ids) + request.sampling.max_tokens - len(tokens)
            if not tokens_left:
                return RunResult([], postponed=True)
            assert run.start < len(tokens)
            run = replace(
                run, start=len(tokens) - 1, max_drafts=min(run.max_drafts, tokens_left - 1)
            )
        end = run.start + run.num_tokens
        cuts = allowed_cuts(request.attention_mask_offset or [])
        assert all(edge in cuts or edge > cuts[-1] for edge in (run.start, end))
        fresh = []
        if end == len(tokens):
            fresh = self.rng.choices(range(2), k=self.rng.randint(1, 1 + run.max_drafts))
            tokens += fresh
        self._read_and_write(run, run.block_ids, self.slots, 0)
        if self.window:
            first = max(0, run.start - self.window - 1)
            self._read_and_write(run, run.window_block_ids, self.window_slots, first)
        if run.state != NO_STATE:
            source = self.states[run.source_state] if run.start else (request.cache_salt, [])
            assert source == (request.cache_salt, tokens[: run.start])
            assert (run.source_state == NO_STATE) == (run.start == 0)
            self.states[run.state] = request.cache_salt, tokens[: -1 if fresh else end]
        return RunResult(fresh, None, run.max_drafts)

    def _read_and_write(self, run, block_ids, slots, first):
        salt, tokens = self.requests[run.request_id].cache_salt, self.tokens[run.request_id]
        for position in range(first, run.start + run.num_tokens + run.max_drafts):
            slot, contents = slot_of(block_ids, 16, position), (salt, tokens[: position + 2])
            if position < run.start:
                assert slots[slot] == contents
            else:
                slots[slot] = contents if position + 1 < len(tokens) else "rejected"


def make_scheduler(blocks, drafts=3, others=(), **options):
    config = EngineConfig("unused", block_size=16, **options)
    return Scheduler(config, Pools(blocks, *others), drafts)


@pytest.mark.parametrize("stages", [1, 2, 4, "async"])
@pytest.mark.parametrize("seed", range(40))
def test_every_request_ends_with_its_own_kv_and_returns_its_blocks(seed, stages):
    rng, is_async = random.Random(seed), stages == "async"
    stages, plans = (1, 2) if is_async else (stages, stages)
    rows, seats = rng.choice([10, 11, 32]), rng.choice([1, 4, 16])
    options = {"max_num_batched_tokens": rows, "max_num_seqs": seats, "async_scheduling": is_async}
    window, states = rng.choice([None, 1, 16, 21]), rng.choice([0, 2, 3, 9])
    options["others"] = -(-((window or 0) + rows) // 16) + rng.choice([1, 1, 2, 9]), states, window
    scheduler = make_scheduler(rng.randint(6, 14), **options, pipeline_parallel_size=stages)
    worker, lengths, unfinished, under_way = SlotKeeper(rng, window), {}, {}, []
    for step in range(10_000):
        if step < 200 and rng.random() < 0.2:
            prompt = [0] * rng.randint(1, 50) + rng.choices(range(2), k=rng.randint(0, 3))
            wide = len(prompt) > 20 and rng.random() < 0.3
            offsets = bidirectional_offsets(len(prompt), (10, 20)) if wide else None
            unfinished[step], lengths[step] = rng.randint(1, 40), 0
            sampling = Sampling(unfinished[step], priority=rng.randint(-1, 1) * (seed % 2))
            group = rng.choice([None, -1, -1, -2])
            scheduler.add(Request(step, prompt, sampling, offsets, rng.choice("ab"), [], group))
        if unfinished and rng.random() < 0.1:
            scheduler.pause(rng.choice(list(unfinished)), step < 200 and rng.random() < 0.3)
        if unfinished and rng.random() < 0.02:
            scheduler.abort(victim := rng.choice(list(unfinished)))
            del unfinished[victim]
        if rng.random() < 0.01:
            scheduler.kv_cache.reset_prefix_cache()
        plan = scheduler.schedule()
        assert sum(run.num_tokens + run.max_drafts for run in plan.runs) <= rows
        assert len(plan.runs) <= seats
        # A block's KV is moved, and the head's is written, only after the step has come back.
        busy = {b for each, _ in under_way for r in each.runs for b in r.block_ids[r.start // 16 :]}
        assert is_async or busy.isdisjoint(block for run in plan.runs for block in run.block_ids)
        written = [r.state for each in (plan, *(each for each, _ in under_way)) for r in each.runs]
        assert is_async or not states or len(set(written)) == len(written)
        under_way.append((plan, worker.step(plan)))
        for delta in scheduler.commit(*under_way.pop(0)) if len(under_way) == plans else ():
            lengths[delta.request_id] += len(delta.token_ids)
            if delta.finish_reason:
                assert lengths[delta.request_id] == unfinished.pop(delta.request_id)
        if step > 200 and not (scheduler.has_work or scheduler.has_paused):
            break
    assert not unfinished and not worker.tokens
    assert not any(group.pool.num_used for group in scheduler.kv_cache.groups)


def test_requests_settle_into_even_micro_batches():
    scheduler, worker = make_scheduler(99, pipeline_parallel_size=3), SlotKeeper(random.Random(0))
    for request_id in range(8):
        scheduler.add(Request(request_id, [0], Sampling(99)))
    under_way, members = [], []
    for _ in range(12):
        under_way.append((plan := scheduler.schedule(), worker.step(plan)))
        members.append([run.request_id for run in plan.runs])
        if len(under_way) == 3:
            scheduler.commit(*under_way.pop(0))
    # A request that changes its micro-batch goes without drafts for a step.
    assert members[-3:] == members[-6:-3] and sorted(map(len, members[-3:])) == [2, 3, 3]


def lines_run_by_steps(queue, context, max_tokens):
    scheduler, lines = make_scheduler(9999, max_num_seqs=2, max_num_batched_tokens=9999), []
    for request_id in range(queue):
        scheduler.add(Request(request_id, [request_id] * context, Sampling(max_tokens)))

    def step():
        scheduler.commit(scheduler.schedule(), StepResult([RunResult([1]), RunResult([1])]))
        scheduler.stats()

    def count(frame, event, _):
        lines.append(event)
        return count

    step()
    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        for _ in range(20):  # past the end of a block
            step()
    finally:
        sys.settrace(tracer)
    assert scheduler.stats().waiting == queue - 2 * -(-21 // max_tokens)
    return lines.count("line")


def test_decoding_does_no_more_for_a_longer_queue_or_context():
    assert lines_run_by_steps(5, 40, 99) == lines_run_by_steps(500, 40 + 16 * 200, 99) > 0


def test_admitting_and_finishing_do_no_more_for_a_longer_queue():
    assert lines_run_by_steps(50, 40, 2) == lines_run_by_steps(500, 40, 2) > 0


def test_a_lower_priority_value_is_admitted_first_and_preempted_last():
    scheduler = make_scheduler(4, drafts=0, max_num_seqs=2)
    worker, finished = SlotKeeper(random.Random(0)), []

    def step():
        plan = scheduler.schedule()
        deltas = scheduler.commit(plan, worker.step(plan))
        finished.extend(delta.request_id for delta in deltas if delta.finish_reason)
        return plan.preempted

    for request_id, priority in enumerate([5, 9, 0, -1]):
        scheduler.add(Request(request_id, [request_id], Sampling(60, priority=priority)))
        if request_id == 0:
            step()
    preempted = [each for _ in range(400) for each in step()]
    assert finished == [3, 2, 0, 1] and preempted[0] == 0


def test_drafts_shrink_rather_than_preempt():
    scheduler, worker = make_scheduler(2, drafts=5), SlotKeeper(random.Random(0))
    for request_id in range(2):
        scheduler.add(Request(request_id, [request_id] * 13, Sampling(10)))
    plan = scheduler.schedule()
    scheduler.commit(plan, worker.step(plan))
    assert [run.max_drafts for run in scheduler.schedule().runs] == [2, 2]
    assert scheduler.stats().preemptions == 0


def test_a_block_as_wide_as_the_step_does_not_wait_for_others_to_finish():
    scheduler, worker = make_scheduler(99, max_num_batched_tokens=32), SlotKeeper(random.Random(0))
    scheduler.add(Request(0, [0], Sampling(500)))
    scheduler.add(Request(1, [1] * 32, Sampling(1), [31] * 32))
    scheduler.add(Request(2, [0], Sampling(1)))
    served = []
    for _ in range(3):
        plan = scheduler.schedule()
        served.append([delta.request_id for delta in scheduler.commit(plan, worker.step(plan))])
    assert served == [[0, 2], [0], [1]]


def test_nothing_after_a_stop_token_is_kept_or_cached():
    scheduler = make_scheduler(4)
    scheduler.add(Request(0, [0] * 13, Sampling(10, stop_token_ids=frozenset([7]))))
    scheduler.commit(scheduler.schedule(), StepResult([RunResult([1])]))
    [delta] = scheduler.commit(
        scheduler.schedule(), StepResult([RunResult([7, 2, 3, 4], None, 3, ["mtp"] * 3)])
    )
    assert (delta.token_ids, delta.accepted, delta.finish_reason) == ([7], ["mtp"], "stop")
    scheduler.add(Request(1, [0] * 13 + [1, 7, 2, 3, 4], Sampling(1)))
    assert scheduler.schedule().runs[0].start == 0
