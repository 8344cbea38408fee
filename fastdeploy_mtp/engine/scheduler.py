"""Decides which tokens each step computes."""

import math
from collections.abc import Sequence

from fastdeploy_mtp.config import CPU_DEFAULTS, DeviceOptions, EngineConfig
from fastdeploy_mtp.engine.admitter import Admitter
from fastdeploy_mtp.engine.chunks import Chunks
from fastdeploy_mtp.engine.encoder_cache_manager import EncoderCacheManager
from fastdeploy_mtp.engine.kv_cache_manager import KVCacheManager
from fastdeploy_mtp.engine.pacing import StepPacer
from fastdeploy_mtp.engine.request import RequestState
from fastdeploy_mtp.engine.request_queue import FairQueue, RequestQueue
from fastdeploy_mtp.ipc.messages import (
    Admission,
    Clipping,
    Delta,
    Failure,
    FinishReason,
    Pools,
    Request,
    Run,
    RunResult,
    Stats,
    StepPlan,
    StepResult,
    Traffic,
)


class Scheduler:
    """Requests must fit the pool with their max_tokens; the front end sees to that.

    A pipeline has several plans under way, and a request is in one at most. Async scheduling has
    two, and a request may be in both. It keeps its blocks until all its runs are committed.
    """

    def __init__(
        self,
        config: EngineConfig,
        pools: Pools,
        max_drafts: int,
        defaults: DeviceOptions = CPU_DEFAULTS,
        pacer: StepPacer | None = None,
    ) -> None:
        self._options, self._pacer = config.device_options(defaults), pacer
        self._num_seats = min(self._options.max_num_seqs, self._options.max_num_batched_tokens)
        self.kv_cache = KVCacheManager(config, pools, self._options.max_num_batched_tokens)
        self._encoder_cache = EncoderCacheManager()
        self.clipping = Clipping()
        self._traffic = Traffic()
        self._config = config
        self._max_drafts = max_drafts
        self._waiting, self._running = FairQueue(), RequestQueue()
        self._paused: dict[int, RequestState] = {}
        self._released: list[int] = []
        self._preempted: list[int] = []
        self._preemptions = 0
        self._reset_worker = False
        self._tokens_promised = 0  # to a bidirectional block that did not fit the last step

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting or self._released or self._reset_worker)

    @property
    def has_paused(self) -> bool:
        return bool(self._paused)

    @property
    def stepping(self) -> list[int]:
        """The requests that the worker is busy with, and so the suspects if it crashes."""
        under_way = (each.request.request_id for each in self._running if each.under_way)
        return sorted({*under_way, *self._encoder_cache.encoding_for(self._running)})

    def stats(self) -> Stats:
        used_blocks = self.kv_cache.num_used_blocks
        running, waiting = len(self._running), len(self._waiting)
        totals = self._preemptions, self.clipping, self._traffic, self._encoder_cache.num_started
        return Stats(running, waiting, used_blocks, *totals)

    def reset_caches(self) -> None:
        self.kv_cache.reset_prefix_cache()
        self._reset_worker = True

    def add(self, request: Request, outputs: Sequence[int] = ()) -> None:
        self._waiting.add(RequestState(request, outputs, self._config.block_size))

    def abort(self, request_id: int) -> None:
        if request_id in self._waiting:
            self._waiting.pop(request_id)
        elif request_id in self._running:
            self._end(self._running[request_id])
        self._paused.pop(request_id, None)

    def pause(self, request_id: int, is_paused: bool) -> None:
        """A paused request is preempted, and is not admitted until it is resumed."""
        if request_id in self._running:
            self._running[request_id].is_paused = is_paused
            self._running[request_id].must_leave = is_paused
        elif state := self._paused.pop(request_id, None):
            state.is_paused = is_paused
            self._queue(state)
        elif request_id in self._waiting and is_paused:
            (state := self._waiting.pop(request_id)).is_paused = True
            self._queue(state)

    def schedule(self) -> StepPlan:
        """The token budget goes to decoding requests, then to prompts, then to drafts."""
        budget = self._options.max_num_batched_tokens
        promised, self._tokens_promised = self._tokens_promised, 0
        for state in [each for each in self._running if each.must_leave and not each.under_way]:
            self._preempt(state)
        decoding, had_room = self._make_room_to_decode()
        # Without room, the runs under way must come back before anything can be preempted.
        ahead = [each for each in self._running if had_room and self._can_plan_ahead(each)]
        decoding += [each for each in ahead if each.is_decoding and self._has_room_ahead(each)]
        decoding = decoding[: min(budget - promised, self._micro_batch_size())]
        runs = [self._run(state, 1) for state in decoding]
        budget -= len(runs)

        # A long prompt must not switch speculation off, nor speculation starve the prompt.
        drafting = [
            pair
            for pair in zip(decoding, runs, strict=True)
            if pair[0].request.sampling.speculative
        ]
        kept_for_drafts = min(len(drafting) * self._max_drafts, budget // 2, budget - promised)
        prefilling = [
            each
            for each in self._running
            if not each.is_decoding and (not each.under_way or each in ahead)
        ]
        chunks, admitted = self._prefill(prefilling, budget - kept_for_drafts, had_room)
        budget -= sum(chunk.num_tokens for chunk in chunks)

        for index, (state, run) in enumerate(drafting):
            fair_share = -(-budget // (len(drafting) - index))
            run.max_drafts = self._grant_drafts(state, fair_share)
            budget -= run.max_drafts
        released, self._released = self._released, []
        preempted, self._preempted = self._preempted, []
        reset, self._reset_worker = self._reset_worker, False
        for run in runs + chunks:
            self._running[run.request_id].under_way.append(run)
        plan = StepPlan(released, admitted, runs + chunks, reset, preempted)
        self._encoder_cache.schedule(self._running, plan)
        return plan

    def commit(self, plan: StepPlan, result: StepResult) -> list[Delta]:
        self.clipping, self._traffic = result.clipping, result.traffic
        self._encoder_cache.commit(result.encoded_images)
        pairs = zip(plan.runs, result.results, strict=True)
        return [delta for run, outcome in pairs if (delta := self._commit_run(run, outcome))]

    def _run(self, state: RequestState, num_tokens: int) -> Run:
        tables = state.blocks.ids, state.window_blocks.ids
        source = state.recurrent_state if state.under_way else state.source_state
        rest = *tables, source, state.recurrent_state, state.awaits_token
        return Run(state.request.request_id, state.num_planned, num_tokens, 0, *rest)

    def _can_plan_ahead(self, state: RequestState) -> bool:
        """Not past a snapshot, where the request moves to another recurrent state."""
        if not (self._options.async_scheduling and state.under_way):
            return False
        if state.has_ended or state.must_leave:
            return False
        follows_postponed = state.under_way[0].start > state.num_computed
        return not follows_postponed and state.num_planned not in state.snapshot_lengths

    def _has_room_ahead(self, state: RequestState) -> bool:
        if state.tokens_left <= 0:
            return False
        return self.kv_cache.allocate_slots(state, needed := state.longest_after(0)) == needed

    def _micro_batch_size(self) -> int:
        """Stages overlap only if the decoding requests are spread over as many plans."""
        decoding = sum(state.is_decoding for state in self._running)
        return -(-decoding // self._config.pipeline_parallel_size)

    def _make_room_to_decode(self) -> tuple[list[RequestState], bool]:
        """Also for a prompt's next token, if its window moves on. Says whether room was free."""
        decoding: list[RequestState] = []
        had_room = True
        for state in [each for each in self._running if not each.under_way]:
            request_id, length = (
                state.request.request_id,
                state.cut_at_or_after(state.num_computed + 1),
            )
            while (
                request_id in self._running and self.kv_cache.allocate_slots(state, length) < length
            ):
                had_room = False
                if self._must_wait_to_preempt():
                    return decoding, False
                self._preempt(self._running.last)
            if request_id in self._running and state.is_decoding:
                decoding.append(state)
        return decoding, had_room

    def _must_wait_to_preempt(self) -> bool:
        """For the last request to come back, or for the blocks that drafts have borrowed."""
        return bool(self._running.last.under_way) or any(
            each.under_way and self.kv_cache.has_draft_blocks(each) for each in self._running
        )

    def _prefill(
        self, prefilling: list[RequestState], tokens: int, may_admit: bool
    ) -> tuple[list[Run], list[Admission]]:
        """Each group has one prompt in the sharing. Its others get only what is left over."""
        admitter = Admitter(self._waiting, self._running, self.kv_cache, self._encoder_cache)
        seats, busy_groups = self._num_seats * may_admit, {each.group_id for each in prefilling}
        while state := admitter.admit(seats, busy_groups):
            busy_groups.add(state.group_id)
        is_shared = len({each.group_id for each in self._running}) > 1
        work = self._pacer.work_allowed(is_shared) if self._pacer else math.inf
        chunks = Chunks(self.kv_cache, self._encoder_cache, tokens, work)
        chunks.share_among(prefilling + admitter.admitted)
        while chunks.has_room and (state := admitter.admit(seats)):
            chunks.grow(state)
        self._tokens_promised = chunks.tokens_promised
        runs = [self._run(state, size) for state, size in chunks.sizes.items()]
        return runs, [each.admission() for each in admitter.admitted]

    def _grant_drafts(self, state: RequestState, budget: int) -> int:
        """Drafts get only what is free: nothing is preempted for them."""
        wanted = min(self._max_drafts, budget, state.tokens_left - 1)
        room = self.kv_cache.allocate_slots(state, needed := state.longest_after(wanted))
        return wanted if room == needed else room - state.longest_after(0)

    def _commit_run(self, run: Run, result: RunResult) -> Delta | None:
        state = self._running[run.request_id]
        state.under_way.pop(0)
        if state.has_ended:
            self._end(state)
            return None
        if result.postponed:
            return None
        if result.error:
            self._end(state)
            failure = Failure(result.error, "input")
            return Delta(run.request_id, [], None, 0, [], 0, "error", error=failure)
        state.prompt_logprobs += result.prompt_logprobs or ()
        prompt_logprobs = state.prompt_logprobs if state.is_scoring_prompt else None
        only_scored = result.token_ids and not state.request.sampling.max_tokens
        finish_reason: FinishReason | None = "length" if only_scored else None
        kept = 0
        while kept < len(result.token_ids) and finish_reason is None:
            finish_reason = state.append(result.token_ids[kept])
            kept += 1
        start = state.num_computed
        state.num_computed += run.num_tokens + max(0, kept - 1)

        self.kv_cache.advance(state, start)
        if finish_reason:
            self._end(state)
        elif not state.under_way:
            self.kv_cache.free_draft_blocks(state)
        if not (kept or finish_reason):
            return None
        return Delta(
            run.request_id,
            result.token_ids[:kept],
            result.logprobs and result.logprobs[:kept],
            result.num_drafted,
            result.accepted[:kept],
            state.num_cached_tokens,
            finish_reason,
            state.seconds_queued,
            prompt_logprobs,
        )

    def _end(self, state: RequestState) -> None:
        state.has_ended = True
        if not state.under_way:
            self._release(state.request.request_id)

    def _release(self, request_id: int) -> RequestState:
        state = self._running.pop(request_id)
        self.kv_cache.free(state)
        self._released.append(request_id)
        return state

    def _preempt(self, state: RequestState) -> None:
        self._queue(self._release(state.request.request_id))
        self._preempted.append(state.request.request_id)
        self._preemptions += 1

    def _queue(self, state: RequestState) -> None:
        state.must_leave = False
        if state.is_paused:
            self._paused[state.request.request_id] = state
        else:
            self._waiting.add(state)
