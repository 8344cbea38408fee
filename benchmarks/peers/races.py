"""The comparisons: who takes part in each, and what they are given."""

import contextlib
import functools
import random
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.local_server import local_server
from benchmarks.peers import ours, over_http
from benchmarks.peers.llama import Build
from benchmarks.peers.peer_flags import FLAGS
from benchmarks.peers.setting import LARGE, Setting
from benchmarks.peers.turns import OURS, Entrant, Run, Sample, Series, race
from fastdeploy_mtp import LLM
from fastdeploy_mtp.config import INT8
from fastdeploy_mtp.entrypoints.bench.workload import load_prompts
from fastdeploy_mtp.loader.hub import locate

STREAMS, STEPS, SHORT, LONG = 16, 64, 512, 4096
SPECULATION_PROMPTS, HTTP_PROMPTS, HTTP_ROUNDS = 16, 32, 2
_SLOT_TOKENS = 2560  # room for Spec-Bench's longest prompt
TRANSFORMERS = "transformers"


def _with(peer: Build, more: str) -> tuple[Build, str]:
    return peer, f"{FLAGS[peer.name].choices[0]} {more}".strip()


def _choices(peers: Sequence[Build]) -> list[tuple[Build, str]]:
    return [(peer, flags) for peer in peers for flags in FLAGS[peer.name].choices]


def _bench(
    setting: Setting, peer: Build, flags: str, length: int, steps: int, streams: int = 1
) -> Entrant:
    return Entrant(
        peer.name, flags, lambda _: peer.bench(setting.gguf, flags, length, steps, streams)
    )


def _benches(setting: Setting, length: int, steps: int, streams: int = 1) -> list[Entrant]:
    choices = _choices(setting.tools.peers)
    return [_bench(setting, *choice, length, steps, streams) for choice in choices]


def _limit(setting: Setting, length: int) -> Entrant:
    return setting.tools.limits.entrant(setting.model, setting.weights.bits, length)


def _decoding(llm: LLM, length: int, steps: int, streams: int = 1) -> Entrant:
    def measure(_: int) -> Run:
        prompts = [ours.random_prompt(length) for _ in range(streams)]
        return Run(decode=ours.decode(llm, prompts, steps))

    measure(0)
    return Entrant(OURS, "", measure)


def _both_phases(llm: LLM, length: int, steps: int, settings: str = "") -> Entrant:
    ours.run(llm, 128, 1)
    return Entrant(OURS, settings, lambda _: ours.run(llm, length, steps))


def one_stream(setting: Setting) -> list[Series]:
    with setting.llm() as llm:
        entrants = [_limit(setting, 1), _decoding(llm, 1, STEPS), *_benches(setting, 1, STEPS)]
        for peer in setting.tools.peers:
            if flags := FLAGS[peer.name].huge_pages:
                entrants.append(_bench(setting, *_with(peer, flags), 1, STEPS))
        return race(entrants, 8)


def many_streams(setting: Setting) -> list[Series]:
    with setting.llm() as llm:
        length, steps = 8, STEPS // 2
        own = _decoding(llm, length, steps, STREAMS)
        return race([own, *_benches(setting, length, steps, STREAMS)], 3)


def short_prompt(setting: Setting) -> list[Series]:
    with setting.llm() as llm:
        own = _both_phases(llm, SHORT, 1)
        return race([own, _limit(setting, SHORT), *_benches(setting, SHORT, 1)], 6)


def long_prompt(setting: Setting) -> list[Series]:
    with setting.llm() as wide, setting.llm(kv_cache_quant_type=INT8) as small:
        entrants = [*_benches(setting, LONG, STEPS), _both_phases(wide, LONG, STEPS)]
        entrants += [_limit(setting, LONG), _both_phases(small, LONG, STEPS, INT8)]
        for peer in setting.tools.peers:
            if flags := FLAGS[peer.name].small_cache:
                entrants.append(_bench(setting, *_with(peer, flags), LONG, STEPS))
        return race(entrants, 2)


def avx2(setting: Setting) -> list[Series]:
    peer = setting.tools.avx2_peer
    assert peer
    with setting.llm(cpu_isa="avx2") as llm:
        own = _both_phases(llm, SHORT, STEPS // 2)
        theirs = [_bench(setting, *choice, SHORT, STEPS // 2) for choice in _choices([peer])]
        return race([own, *theirs], 3)


def transformers(setting: Setting) -> list[Series]:
    python, script = (
        setting.tools.transformers_python,
        Path(__file__).with_name("transformers_side.py"),
    )
    command = list(map(str, [python, script, locate(setting.model), setting.tools.threads]))
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as side,
        setting.llm() as llm,
    ):

        def measure(_: int) -> Run:
            assert side.stdin and side.stdout
            print(SHORT, STEPS // 2, file=side.stdin, flush=True)
            prefill, decode = map(float, side.stdout.readline().split())
            return Run(Sample(SHORT, prefill), Sample(STEPS // 2, decode))

        measure(0)
        return race([_both_phases(llm, SHORT, STEPS // 2), Entrant(TRANSFORMERS, "", measure)], 3)


def _serve(
    setting: Setting,
    servers: list[tuple[Build, str]],
    slots: int,
    measure: Callable[[str, str, int], Run],
    rounds: int,
) -> list[Series]:
    with contextlib.ExitStack() as stack:
        urls = {(OURS, ""): stack.enter_context(local_server(setting.model, *setting.flags))[0]}
        for peer, own in servers:
            # Without -cram 0, each finished prompt's cache is copied aside.
            flags = f"{own} -np {slots} -c {slots * _SLOT_TOKENS} -cram 0"
            urls[peer.name, flags] = stack.enter_context(peer.serve(setting.gguf, flags))
        for url in urls.values():
            over_http.warm_up(url)
        entrants = [
            Entrant(engine, flags, functools.partial(measure, engine, url))
            for (engine, flags), url in urls.items()
        ]
        return race(entrants, rounds)


def speculation(setting: Setting) -> list[Series]:
    prompts, servers = load_prompts(setting.tools.prompts, SPECULATION_PROMPTS), []
    for peer in setting.tools.peers:
        flags = FLAGS[peer.name]
        servers += [_with(peer, ""), _with(peer, flags.ngram)]
        if flags.draft_model and setting.size == LARGE:
            servers.append(_with(peer, f"{flags.draft_model} -td {peer.threads}"))

    def measure(engine: str, url: str, number: int) -> Run:
        return Run(decode=over_http.decode(url, prompts[number]))

    return _serve(setting, servers, 1, measure, len(prompts))


def clients(setting: Setting) -> list[Series]:
    prompts = load_prompts(setting.tools.prompts, HTTP_PROMPTS * HTTP_ROUNDS)
    random.Random(0).shuffle(prompts)

    def measure(engine: str, url: str, number: int) -> Run:
        own = prompts[number::HTTP_ROUNDS]
        return Run(decode=over_http.throughput(url, own, STREAMS, is_peer=engine != OURS))

    return _serve(setting, _choices(setting.tools.peers), STREAMS, measure, HTTP_ROUNDS)
