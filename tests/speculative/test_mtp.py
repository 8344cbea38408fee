"""The drafts themselves, which verification would hide."""

import numpy as np
import pytest

from fastdeploy_mtp.engine.request import RequestState
from fastdeploy_mtp.ipc.messages import Admission, Request, Run, Sampling, StepPlan
from fastdeploy_mtp.models.mtp_head import MtpHead
from fastdeploy_mtp.speculative.budget import FixedBudget
from fastdeploy_mtp_backends.portable import PortableBackend
from tests.oracles import share_of_drafts_as_trained
from tests.support import InProcess, fixed_drafts, set_costs

PROMPT = np.random.default_rng(0).integers(0, 256, 100).tolist()


def narrow(max_tokens, **options):
    """Few enough likely tokens for a random head to be right at times."""
    biases = dict.fromkeys(range(4), 40.0)
    return Sampling(max_tokens, temperature=3.0, logit_bias=biases, **options)


@pytest.fixture
def engine(tiny_model, tiny_head):
    def make(drafts=3, adaptive=False, reject=False, **options):
        speculative = fixed_drafts(drafts, tiny_head) | {
            "adaptive": adaptive,
            "benchmark_mode": reject,
        }
        return InProcess(tiny_model, speculative_config=speculative, block_size=16, **options)

    return make


@pytest.fixture
def head_passes(monkeypatch):
    """(rows, drafting rows) of each head pass. Only portable runs Python for every pass."""
    passes, forward = [], MtpHead.forward

    def counting(self, rows, num_drafting, *others):
        passes.append((int(rows.count.read(1)[0]), int(num_drafting.read(1)[0])))
        forward(self, rows, num_drafting, *others)

    monkeypatch.setattr(MtpHead, "forward", counting)
    return passes


@pytest.mark.parametrize("k", [1, 2, 4])
def test_k_drafts_take_k_head_passes_and_rejected_rows_take_none(engine, head_passes, k):
    engine = engine(k, backend="portable")
    engine.scheduler.add(Request(0, PROMPT[:10], narrow(200)))
    engine.step()
    waiting_rows = 10
    for _ in range(15):
        head_passes.clear()
        engine.step()
        assert head_passes == [(waiting_rows, 1)] + [(1, 1)] * (k - 1)
        assert engine.deltas[0][-1].num_drafted == k
        waiting_rows = len(engine.deltas[0][-1].token_ids)
    assert 0 < engine.accepted(0) < 15 * k


def test_deferred_catch_up_drafts_as_eager_catch_up(engine):
    """In the eager run, an empty step flushes each earlier token's row as soon as it exists."""
    deferred, eager = engine(), engine().runner
    deferred.finish(Request(0, PROMPT[:20], narrow(40)))
    assert deferred.accepted(0) > 5
    tokens, blocks = PROMPT[:20] + deferred.tokens(0), [0, 1, 2, 3]
    for position, drafts in deferred.drafts[0].items():
        admission = Admission(Request(0, PROMPT[:20], narrow(40)), tokens[20 : position - 1])
        eager.execute(StepPlan([], [admission], []))
        for start in range(position - 1):
            eager.execute(StepPlan([], [], []))
            eager.execute(StepPlan([], [], [Run(0, start, 1, 0, blocks)]))
        eager.execute(StepPlan([], [], [Run(0, position - 1, 1, len(drafts), blocks)]))
        assert eager.target.rows.token_ids.read(1 + len(drafts)).tolist() == [
            tokens[position - 1],
            *drafts,
        ]
        eager.execute(StepPlan([0], [], []))


def test_served_drafts_are_those_of_the_head_as_trained(tiny_model, tiny_head):
    engine = InProcess(
        tiny_model, backend="portable", speculative_config=fixed_drafts(3, tiny_head)
    )
    engine.finish(request := Request(0, PROMPT[:20], Sampling(25)))
    assert len(engine.drafts[0]) > 15
    assert share_of_drafts_as_trained(engine, request, tiny_model, tiny_head) == 1


def test_every_node_of_a_tree_is_what_the_head_gives_after_its_own_path(
    tiny_model, tiny_head, device
):
    """A fresh engine, made to draft one path as a chain, is the reference for that path's nodes."""

    def grow(choose_tips, width):
        engine = InProcess(
            tiny_model, **device, speculative_config=fixed_drafts(12, tiny_head), block_size=16
        )
        engine.scheduler.add(Request(0, PROMPT[:30], Sampling(40)))
        engine.scheduler.add(Request(1, PROMPT[5:20], Sampling(40)))
        engine.step()
        trees = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(FixedBudget, "max_children", width)
            patch.setattr(
                FixedBudget, "choose_to_extend", lambda _, source, tips, kind: choose_tips(tips)
            )
            patch.setattr(FixedBudget, "choose_to_verify", lambda self: trees.extend(self._trees))
            engine.step()
        return {(tree.table, node.path): node.probability for tree in trees for node in tree.nodes}

    bushy = grow(lambda tips: [tip for tip in tips if len(tip[1].path) < 3], width=2)
    leaves = [key for key in bushy if len(key[1]) == 3]
    assert len(leaves) == 16
    for table, path in leaves[::3]:

        def on_path(tips, table=table, path=path):
            return [
                (t, n)
                for t, n in tips
                if t.table == table and n.path in (path[:d] for d in range(3))
            ]

        assert grow(on_path, width=2)[table, path] == pytest.approx(bushy[table, path], rel=1e-3)


def test_catching_up_after_a_tree_leaves_the_head_as_after_a_chain(engine):
    chains, trees = engine(), engine(8, adaptive=True)
    set_costs(trees, free_tokens=64)
    request = Request(0, PROMPT[:20], narrow(60))
    for each in (chains, trees):
        each.scheduler.add(request)
        each.finish()
    assert trees.branched > 10 and trees.tokens(0) == chains.tokens(0)

    def head_cache(each):
        state = RequestState(Request(1, PROMPT[:20] + each.tokens(0), Sampling(1)), [], 16)
        assert each.scheduler.kv_cache.admit(state)
        blocks = state.blocks.ids[: state.num_computed // 16]
        each.scheduler.kv_cache.free(state)
        slots = np.array([16 * block + offset for block in blocks for offset in range(16)])
        return each.runner.backend.read_kv(each.worker.caches[-1].blocks, slots)

    assert len(head_cache(trees)) == 64 and np.array_equal(head_cache(trees), head_cache(chains))


def test_drafts_agree_whatever_the_chunks(engine):
    drafts = []
    for chunk in (16, 33, 99, 512):
        chunked = engine(max_num_batched_tokens=chunk)
        chunked.finish(Request(0, PROMPT, Sampling(20)))
        drafts.append(chunked.drafts[0])
    assert len(drafts[0]) > 10
    assert all(each == drafts[0] for each in drafts)


def test_drafts_agree_after_a_prefix_hit_that_ends_at_a_different_next_token(engine):
    other = [*PROMPT[:64], 255, *PROMPT[65:]]
    cold, warm = engine(), engine()
    cold.finish(Request(1, other, Sampling(20)))
    warm.finish(Request(0, PROMPT, Sampling(5)))
    warm.finish(Request(1, other, Sampling(20)))
    assert warm.deltas[1][0].num_cached_tokens == 48
    assert warm.drafts[1] == cold.drafts[1]


@pytest.mark.parametrize("ending", ["stop", "abort", "preempt"])
def test_waiting_rows_are_flushed_when_a_sequence_leaves(engine, head_passes, ending):
    cold, warm = engine(backend="portable"), engine(backend="portable")
    cold.finish(Request(1, PROMPT[:40], Sampling(20)))
    warm.scheduler.add(Request(0, PROMPT[:33], Sampling(1 if ending == "stop" else 9)))
    warm.step()
    if ending == "preempt":
        warm.scheduler._preempt([*warm.scheduler._running][-1])
    if ending != "stop":
        warm.scheduler.abort(0)

    head_passes.clear()
    assert warm.step().released == [0]
    assert head_passes == [(33, 0)]
    warm.finish(Request(1, PROMPT[:40], Sampling(20)))
    assert warm.deltas[1][0].num_cached_tokens == 32
    assert warm.drafts[1] == cold.drafts[1]


@pytest.mark.parametrize("caching", [True, False])
def test_drafts_agree_after_a_preemption(engine, caching):
    requests = [Request(i, PROMPT[i : i + 20], Sampling(60)) for i in range(4)]
    # With every draft rejected, both draft at every position.
    roomy = engine(1, reject=True)
    tight = engine(1, reject=True, num_gpu_blocks_override=12, enable_prefix_caching=caching)
    roomy.finish(*requests)
    tight.finish(*requests)
    assert tight.scheduler.stats().preemptions > 0
    for i in range(4):
        shared = roomy.drafts[i].keys() & tight.drafts[i].keys()
        assert max(shared) > 70
        assert all(tight.drafts[i][position] == roomy.drafts[i][position] for position in shared)


def test_a_request_drafts_in_every_step_while_others_come_and_go(engine):
    solo, busy = engine(), engine(max_num_batched_tokens=40)
    solo.finish(Request(0, PROMPT[:5], narrow(150)))
    busy.scheduler.add(Request(0, PROMPT[:5], narrow(150)))
    most_drafting, beside_a_chunk = 0, False
    for step in range(30):
        if step in (2, 4, 5):
            busy.scheduler.add(Request(step, PROMPT[step:], narrow(60, seed=step)))
        runs = busy.step().runs
        most_drafting = max(most_drafting, sum(run.max_drafts == 3 for run in runs))
        beside_a_chunk |= runs[0].max_drafts == 3 and runs[-1].num_tokens > 1
    busy.finish()
    assert most_drafting == 4 and beside_a_chunk
    assert busy.drafts[0] == solo.drafts[0]
    assert all(busy.accepted(i) > 0 for i in (0, 2, 4, 5))


def test_attention_takes_its_key_ranges_from_the_op_in_every_pass(engine, monkeypatch):
    calls, attention = [], PortableBackend.attention
    update = PortableBackend.update_attn_mask_offsets

    def spy_on_update(self, inputs, key_ranges):
        update(self, inputs, key_ranges)
        calls.append(("op", key_ranges))

    def spy_on_attention(self, rows, *others):
        calls.append(("attention", rows.key_ranges))
        attention(self, rows, *others)

    engine = engine(2, backend="portable")
    engine.scheduler.add(Request(0, PROMPT[:5], Sampling(9)))
    engine.step()
    monkeypatch.setattr(PortableBackend, "update_attn_mask_offsets", spy_on_update)
    monkeypatch.setattr(PortableBackend, "attention", spy_on_attention)
    engine.step()
    head, target = calls[0][1], engine.runner.target.rows.key_ranges
    draft_pass, target_pass = [("op", head), ("attention", head)], [("attention", target)] * 2
    assert calls == [*draft_pass, *draft_pass, ("op", target), *target_pass]
    assert head.read(2).tolist() == [0, 6]
    assert target.read(6).tolist() == [0, 6, 0, 7, 0, 8]


def test_warm_up_drafts_and_leaves_nothing_behind(engine, head_passes):
    engine = engine(3, backend="portable")
    assert [drafting for _, drafting in head_passes] == [1, 1, 1, 0]
    head_passes.clear()
    engine.scheduler.add(Request(0, [0], Sampling(1)))
    engine.step()
    assert head_passes == []
    assert engine.deltas[0][0].num_cached_tokens == 0
