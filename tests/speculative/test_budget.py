"""What is drafted under given costs, and how costs and chances are learnt."""

import itertools
import random

import numpy as np
import pytest

from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.speculative.acceptance import AcceptanceModel
from fastdeploy_mtp.speculative.budget import AdaptiveBudget, StepLoad
from fastdeploy_mtp.speculative.cost import PassCost, StepCosts, Work, token_counts
from fastdeploy_mtp.speculative.drafter import Drafter
from fastdeploy_mtp.speculative.history import DraftHistory
from fastdeploy_mtp.speculative.proposer import Proposer
from fastdeploy_mtp.text.tokenizer import Tokenizer
from tests.support import InProcess, new_tree, set_costs
from tests.tiny import SMOLLM2

CHAT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"


def random_tree(rng):
    tree = new_tree([0] * rng.choice([10, 2000]), rng.randint(1, 4))
    for token in range(4):
        parent = rng.choice([tree.root, *tree.nodes])
        taken = sum(each.chance for each in parent.children.values())
        tree.child(parent, token).chance = (parent.chance - taken) * rng.choice([rng.random(), 1])
    return tree


def costs_of(seconds, per_token_key=1e-9, rows=64):
    return StepCosts(
        PassCost(seconds, per_token_key, rows), {0: PassCost({1: 0.03, 8: 0.05}, 1e-9, rows)}
    )


def load_of(trees, prompt_rows=0):
    keys = sum(tree.position for tree in trees)
    return StepLoad(Work(len(trees), keys, keys), prompt_rows)


@pytest.mark.parametrize("seed", range(30))
def test_no_other_choice_of_nodes_pays_better(seed):
    rng = random.Random(seed)
    trees = [random_tree(rng) for _ in range(2)]
    costs = costs_of({1: 1, 4: 1 + rng.uniform(0.1, 0.5), 16: rng.uniform(2, 4)}, 5e-5)
    load, speed_up = load_of(trees), rng.uniform(1, 2)
    price = speed_up * 2 / costs.target.of(load.decoding)

    def profit(chosen):
        rows, keys, cached = load.decoding
        work = Work(rows + len(chosen), keys + sum(tree.position for tree, _ in chosen), cached)
        return sum(node.chance for _, node in chosen) - price * costs.target.of(work)

    def is_valid(chosen):
        nodes = [node for _, node in chosen]
        connected = all(node.parent in [tree.root, *nodes] for tree, node in chosen)
        return connected and all(
            sum(t is tree for t, _ in chosen) <= tree.max_nodes for tree in trees
        )

    AdaptiveBudget(trees, load, costs, speed_up).choose_to_verify()
    ours = [(tree, node) for tree in trees for node in tree.chosen]
    every = [(tree, node) for tree in trees for node in tree.nodes]
    choices = (each for size in range(9) for each in itertools.combinations(every, size))
    assert is_valid(ours)
    assert profit(ours) == pytest.approx(max(map(profit, filter(is_valid, choices))))
    for tree in trees:
        rows = [tree.root, *tree.chosen]
        assert all(rows.index(node.parent) < rows.index(node) for node in tree.chosen)


def test_long_context_and_prompt_rows_raise_the_bar():
    def drafts(context, prompt_rows):
        tree = new_tree([0] * context)
        for token, chance in enumerate([0.5, 0.2, 0.1]):
            tree.child(tree.root, token).chance = chance
        costs = costs_of({1: 1, 4: 1.05, 16: 4}, per_token_key=1e-4)
        AdaptiveBudget([tree], load_of([tree], prompt_rows), costs, 1).choose_to_verify()
        return len(tree.chosen)

    assert (drafts(10, 0), drafts(2000, 0), drafts(10, 500)) == (3, 2, 1)


def test_costs_are_learnt_through_drift_noise_and_a_bad_start():
    def true_seconds(work):
        return max(20 + 0.4 * work.tokens, 8 + 2.2 * work.tokens) + 0.002 * work.token_keys

    rng, drift = random.Random(0), 1.0
    costs = costs_of({1: 26, 4: 60, 8: 22, 16: 60}, per_token_key=0.0005)
    for step in range(4000):
        rows, context = rng.choice([1, 2, 3, 4, 6, 8, 12, 16]), [50, 1500][step // 10 % 2]
        work, drift = Work(rows, rows * context, context), drift**0.99 * rng.lognormvariate(0, 0.02)
        hiccup = 10 if rng.random() < 0.02 else 1
        costs.observe_target(
            work, true_seconds(work) * drift * hiccup * rng.lognormvariate(0, 0.05)
        )
    for work in (Work(4, 200, 50), Work(16, 800, 50), Work(8, 12000, 1500)):
        one_row = Work(1, work.cached_keys, work.cached_keys)
        learnt = costs.target.of(work) / costs.target.of(one_row)
        assert learnt == pytest.approx(true_seconds(work) / true_seconds(one_row), rel=0.08)


@pytest.mark.parametrize("most", [1, 2, 5, 17, 512])
def test_a_table_covers_every_row_count_and_rises(most):
    assert token_counts(most)[0] == 1 and token_counts(most)[-1] == most
    cost = PassCost({1: 1.0}, 1e-9, most)
    assert all(0 < cost.of_tokens(rows) < cost.of_tokens(rows + 1) for rows in range(1, 600))


def test_chances_become_calibrated_for_an_overconfident_head():
    rng, model, history = random.Random(0), AcceptanceModel(), None
    said, happened = [], []
    for step in range(6000):
        tree = new_tree([0], history=history if step % 100 else None)
        history, node = tree.history, tree.child(tree.root, 1)
        node.probability = rng.uniform(0.05, 0.99)
        model.rate(tree, tree.root)
        is_right = rng.random() < 0.7 * node.probability**2
        model.learn(tree, [int(is_right)])
        said.append(node.chance)
        happened.append(is_right)
    said, happened = np.array(said[3000:]), np.array(happened[3000:])
    for low, high in ((0, 0.15), (0.15, 0.4), (0.4, 1)):
        within = (low <= said) & (said < high)
        assert said[within].mean() == pytest.approx(happened[within].mean(), abs=0.05)


@pytest.fixture(scope="module")
def engine():
    return InProcess(SMOLLM2, quantization="wint8", speculative_config={"method": "mtp"})


def count_head_passes(engine):
    [mtp], passes = engine.runner.drafter.proposers, []
    rank = type(engine.runner.backend).rank_drafts
    engine.runner.backend.rank_drafts = lambda *args: (passes.append(1), rank(mtp._backend, *args))
    return passes


def test_drafting_fades_out_under_load_and_comes_back(engine):
    set_costs(engine, free_tokens=6)
    passes, prompt = count_head_passes(engine), Tokenizer(locate(SMOLLM2)).encode(CHAT)
    drafts, head_passes = {}, {}
    for load in range(1, 25):
        engine.scheduler.add(Request(load, prompt, Sampling(900, temperature=0.5, seed=load)))
        engine.step()
        passes.clear()
        before = sum(delta.num_drafted for deltas in engine.deltas.values() for delta in deltas)
        for _ in range(6 if load in (1, 2, 4, 24) else 0):
            engine.step()
        after = sum(delta.num_drafted for deltas in engine.deltas.values() for delta in deltas)
        drafts[load], head_passes[load] = (after - before) / 6 / load, len(passes)
    assert drafts[1] > 3 > drafts[2] > 1 > drafts[4] > 0 and engine.branched
    assert drafts[24] == head_passes[24] == 0
    for request_id in range(2, 25):
        engine.scheduler.abort(request_id)
    before = engine.accepted(1)
    for _ in range(6):
        engine.step()
    assert engine.accepted(1) > before
    engine.scheduler.abort(1)


def test_the_head_rests_on_text_that_it_cannot_predict(engine):
    set_costs(engine, free_tokens=6, head_share=0.06)
    passes = count_head_passes(engine)
    [mtp] = engine.runner.drafter.proposers
    unknown = np.flatnonzero(mtp._ranker._num_columns == 0)[-300:].tolist()
    sampling = Sampling(200, temperature=5.0, logit_bias=dict.fromkeys(unknown, 100.0))
    engine.scheduler.add(Request(99, [1], sampling))
    for _ in range(60):
        engine.step()
    passes.clear()
    engine.finish()
    assert 2 <= len(passes) <= 12


def test_start_up_times_the_passes():
    costs = InProcess(SMOLLM2, quantization="wint8").runner.drafter.costs
    assert (
        0 < costs.target.of_tokens(1) < costs.target.of_tokens(64)
        and costs.target.per_token_key > 0
    )
    assert costs.proposers[1].of_tokens(1) > 0


@pytest.mark.parametrize("row_cost,head_cost", [(0.05, 0.7), (0.9, 0.05)])
def test_costs_too_high_to_be_tried_do_not_stop_drafting_for_good(row_cost, head_cost):
    """A row and a head pass really add 5% each, and every draft has an even chance."""

    class EvenHead(Proposer):
        num_layers = 1

        def propose(self, step):
            for tree, parent in step.choose_to_extend([(step.trees[0], step.trees[0].root)]):
                tree.child(parent, 1).chance = 0.5
                step.report_pass(Work(1, 0, 0), 0.05)

    costs = StepCosts(
        PassCost({rows: 1 + row_cost * (rows - 1) for rows in (1, 4, 8)}, 1e-9, 16),
        {0: PassCost({1: head_cost}, 1e-9, 16)},
    )
    drafter, load, drafted = Drafter({"even": EvenHead()}, 9), StepLoad(Work(1, 0, 0), 0), []
    drafter.costs = costs
    for _ in range(900):
        cost = drafter.draft([tree := new_tree([0] * 10)], load)
        drafter.learn([(tree, [0])], load, cost, 1 + 0.05 * len(tree.chosen))
        drafted.append(len(tree.chosen))
    assert not any(drafted[:20]) and all(drafted[-100:])


def test_a_head_that_is_sure_and_wrong_loses_its_credit_within_eight_steps():
    model, history = AcceptanceModel(), DraftHistory()
    for _ in range(8):
        tree = new_tree([0], history=history)
        node = tree.child(tree.root, 1)
        node.probability = 0.999
        model.rate(tree, tree.root)
        model.learn(tree, [0])
    model.rate(tree, tree.root)
    assert node.chance < 0.5


def test_rows_beyond_a_heavy_load_cost_what_the_last_ones_did():
    """At start-up more tokens seemed nearly free, and no step runs more than 32."""
    costs = costs_of({1: 16, 8: 24, 16: 32})
    for rows in [1] * 900 + [16, 32] * 200 + [32] * 50:
        costs.observe_target(Work(rows, 0, 0), max(15 + rows, 2 * rows))
    of_tokens = costs.target.of_tokens
    assert of_tokens(48) / of_tokens(32) == pytest.approx(1.5, rel=0.05)


def test_a_drafter_that_keeps_losing_rests_and_tries_again():
    class SureAndWrong(Proposer):
        def propose(self, step):
            for tree in step.trees:
                step.add_ranked(tree, tree.root, [(1, 0.99)])

    drafter, tried = Drafter({"wrong": SureAndWrong()}, vocab_size=9), []
    drafter.costs = StepCosts(PassCost({1: 1.0, 2: 1.2}, 1e-9, 64), {})
    for _ in range(500):
        # A new history each time, so that nothing but the rest can stop it.
        load, trees = load_of([tree := new_tree([0] * 9)]), [] if drafter.is_resting else [tree]
        cost = drafter.draft(trees, load)
        drafter.learn([(each, [2]) for each in trees], load, cost, 1 + 0.2 * len(tree.chosen))
        tried.append(len(tree.chosen))
    assert all(tried[:10]) and 5 <= sum(tried[100:]) <= 12
