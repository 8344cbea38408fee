"""How steps and seats are shared out, on a machine whose time is a formula."""

import random
from collections import Counter

import pytest

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.engine.pacing import StepPacer
from fastdeploy_mtp.engine.scheduler import Scheduler
from fastdeploy_mtp.ipc.messages import Pools, Request, RunResult, Sampling, StepResult


class Machine:
    def __init__(self, token_seconds=0.004, pass_seconds=0.02, is_server=True, blocks=9999):
        self._times, self._pacer = (token_seconds, pass_seconds), StepPacer(is_server)
        self.scheduler = Scheduler(EngineConfig("unused"), Pools(blocks), 0, pacer=self._pacer)
        self.now, self.steps, self.first_token, self.computed = 0.0, [], {}, Counter()
        self._lengths = {}

    def add(self, length, max_tokens=1, n=1, priority=0, group_id=None, seed=None):
        """Returns the id of its first choice."""
        first = len(self._lengths)
        prompt = random.Random(seed or first).choices(range(999), k=length)
        for request_id in range(first, first + n):
            self._lengths[request_id] = length
            sampling = Sampling(max_tokens, priority=priority)
            self.scheduler.add(
                Request(
                    request_id, prompt, sampling, group_id=first if group_id is None else group_id
                )
            )
        return first

    def step(self):
        plan, (per_token, per_pass) = self.scheduler.schedule(), self._times
        seconds = per_pass + sum(r.num_tokens * per_token * (1 + r.start / 1200) for r in plan.runs)
        self.now += seconds
        self.steps.append(seconds)
        self._pacer.observe(plan, seconds)
        results = []
        for run in plan.runs:
            self.computed[run.request_id] += run.num_tokens
            is_sampled = run.start + run.num_tokens == self._lengths[run.request_id]
            self._lengths[run.request_id] += is_sampled
            results.append(RunResult([0] * is_sampled))
        for delta in self.scheduler.commit(plan, StepResult(results)):
            self.first_token.setdefault(delta.request_id, self.now)

    def wait_for(self, request_id):
        started = self.now
        while request_id not in self.first_token:
            assert len(self.steps) < 9999
            self.step()
        return self.now - started


@pytest.mark.parametrize("token_seconds", [0.004, 0.0005])
def test_a_long_prompt_leaves_short_gaps_and_loses_little(token_seconds):
    alone = Machine(token_seconds, is_server=False)
    seconds_alone = alone.wait_for(alone.add(5000))
    assert len(alone.steps) == 10
    machine = Machine(token_seconds)
    machine.wait_for(machine.add(5, max_tokens=9999))
    machine.step()
    assert machine.wait_for(machine.add(5000)) < 1.25 * seconds_alone
    assert max(machine.steps) < 0.4


def test_a_slow_models_prompts_do_not_spend_their_steps_on_reading_weights():
    machine = Machine(token_seconds=0.002, pass_seconds=0.5)
    machine.wait_for(machine.add(5, max_tokens=9999))
    machine.step()
    assert machine.wait_for(machine.add(5000)) < 1.5 * 5000 * 0.002 * (1 + 2500 / 1200)


@pytest.mark.parametrize(
    "load,blocks",
    [
        ({"length": 5000}, 999),
        *(({"length": 200, "max_tokens": 999, "n": 128}, b) for b in (999, 20)),
    ],
)
def test_a_short_request_starts_within_a_few_steps(load, blocks):
    machine = Machine(blocks=blocks)
    machine.add(**load)
    for _ in range(30):
        machine.step()
    machine.wait_for(machine.add(30))
    assert len(machine.steps) <= 33 and max(machine.steps) < 0.8


def test_choices_compute_their_prompt_once():
    machine = Machine()
    machine.wait_for(machine.add(640 + 3, n=20) + 19)
    assert sum(machine.computed.values()) == 640 + 20 * 3


def test_short_prompts_starve_no_long_one_and_priority_comes_first():
    machine = Machine()
    oldest, later, urgent = machine.add(2000), machine.add(900), machine.add(1000, priority=-1)
    while oldest not in machine.first_token:
        assert machine.now < 200
        machine.wait_for(machine.add(60))
    assert machine.first_token[urgent] < machine.first_token.get(later, machine.now + 1)


def test_the_choices_of_one_prompt_do_not_hold_up_the_rest_of_a_batch():
    machine = Machine(is_server=False)
    for _ in range(16):
        machine.add(100, max_tokens=99, n=2, group_id=0)
    for _ in range(7):
        machine.step()
    assert len(machine.first_token) == 32


def test_no_one_waits_for_a_prefix_that_a_far_longer_prompt_has_yet_to_start():
    machine = Machine()
    machine.add(2200)
    machine.add(2400, seed="shared")
    assert machine.wait_for(machine.add(135, seed="shared")) < 2


def test_small_requests_pass_one_that_lacks_blocks_but_not_for_ever():
    machine = Machine(blocks=128)
    machine.wait_for(machine.add(3000, max_tokens=2000))
    large = machine.add(5500)
    waits = [machine.wait_for(machine.add(5)) for _ in range(33)]
    assert max(waits[:32]) < 0.5 and machine.computed[large]


def test_a_higher_priority_takes_a_seat():
    machine = Machine()
    machine.wait_for([machine.add(5, max_tokens=999, priority=1) for _ in range(32)][-1])
    assert machine.wait_for(machine.add(5)) < 1
