"""The comparisons: who takes part in each, and what they are given."""

import contextlib
import functools
import itertools
import json
import random
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.local_server import local_server
from benchmarks.peers import ours, over_http
from benchmarks.peers.llama import Build
from benchmarks.peers.peer_flags import FLAGS, IK_LLAMA_CPP
from benchmarks.peers.setting import QWEN_4B, SMALL, SMOL_3B, SMOL_135M, Setting
from benchmarks.peers.turns import OURS, Entrant, Run, Sample, Series, race
from fastdeploy_mtp import LLM
from fastdeploy_mtp.chat.prompt_file import read_entries
from fastdeploy_mtp.config import INT8
from fastdeploy_mtp.entrypoints.bench.workload import load_prompts
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.models.layers.names import layer_prefix
from fastdeploy_mtp.quantization.kv_scales import Naming

STREAMS, STEPS, SHORT, LONG = 16, 32, 512, 4096
SPECULATION_PROMPTS, HTTP_PROMPTS, HTTP_ROUNDS = 16, 32, 2
_SLOT_TOKENS = 2560  # room for Spec-Bench's longest prompt
_SHORT_PROMPT_CHARACTERS = 400
TRANSFORMERS = "transformers"


def _with(peer: Build, more: str) -> tuple[Build, str]:
    return peer, f"{FLAGS[peer.name].choices[0]} {more}".strip()


def _choices(setting: Setting, peers: Sequence[Build]) -> list[tuple[Build, str]]:
    most = 1 if setting.tools.is_quick else None
    return [(peer, flags) for peer in peers for flags in FLAGS[peer.name].choices[:most]]


def _bench(
    setting: Setting, peer: Build, flags: str, length: int, steps: int, streams: int = 1
) -> Entrant:
    return Entrant(
        peer.name, flags, lambda _: peer.bench(setting.gguf, flags, length, steps, streams)
    )


def _benches(setting: Setting, length: int, steps: int, streams: int = 1) -> list[Entrant]:
    choices = _choices(setting, setting.tools.peers)
    return [_bench(setting, *choice, length, steps, streams) for choice in choices]


def _limit(setting: Setting, length: int) -> Entrant:
    return setting.tools.limits.entrant(setting.source, setting.weights.bits, length)


def _decoding(llm: LLM, length: int, steps: int, streams: int = 1) -> Entrant:
    def measure(_: int) -> Run:
        prompts = [ours.random_prompt(length) for _ in range(streams)]
        return Run(decode=ours.decode(llm, prompts, steps))

    measure(0)
    return Entrant(OURS, "", measure)


def _both_phases(llm: LLM, length: int, steps: int, settings: str = "") -> Entrant:
    ours.run(llm, 16, 1)
    return Entrant(OURS, settings, lambda _: ours.run(llm, length, steps))


def _int8_cache(setting: Setting) -> dict[str, str]:
    """Speed does not depend on the scales, so a model without bundled ones gets any."""
    if setting.model in SMALL:
        return {"kv_cache_quant_type": INT8}
    layers = range(read_model_config(locate(setting.source)).num_hidden_layers)
    scales = {
        Naming().key(layer_prefix(layer), part, kind): value
        for layer, part in itertools.product(layers, "kv")
        for kind, value in (("scale", 0.5), ("zero_point", 0))
    }
    (path := setting.tools.scratch / "scales.json").write_text(json.dumps(scales))
    return {"kv_cache_quant_type": INT8, "kv_cache_scales": str(path)}


def one_stream(setting: Setting) -> list[Series]:
    with setting.llm() as llm:
        rounds, steps = setting.model.workload.one_stream
        entrants = [_limit(setting, 1), _decoding(llm, 1, steps), *_benches(setting, 1, steps)]
        for peer in setting.tools.peers:
            if flags := FLAGS[peer.name].huge_pages:
                entrants.append(_bench(setting, *_with(peer, flags), 1, steps))
        return race(entrants, setting.rounds(rounds))


def many_streams(setting: Setting) -> list[Series]:
    with setting.llm() as llm:
        length, (rounds, steps) = 2, setting.model.workload.many_streams
        own = _decoding(llm, length, steps, STREAMS)
        theirs = _benches(setting, length, steps, STREAMS)
        if setting.model == QWEN_4B:  # The fork aborts: its graph cannot hold 16 recurrent streams.
            theirs = [each for each in theirs if each.engine != IK_LLAMA_CPP]
        return race([own, *theirs], setting.rounds(rounds))


def short_prompt(setting: Setting) -> list[Series]:
    with setting.llm() as llm:
        rounds, steps = setting.model.workload.short_prompt
        own, theirs = _both_phases(llm, SHORT, steps), _benches(setting, SHORT, steps)
        return race([own, _limit(setting, SHORT), *theirs], setting.rounds(rounds))


def long_prompt(setting: Setting) -> list[Series]:
    peers, (rounds, steps) = setting.tools.peers, setting.model.workload.long_prompt
    # A large model's run takes minutes, so it gets only flash attention, which is made for this.
    choices = [_with(peer, "") for peer in peers]
    if setting.model in SMALL:
        choices = _choices(setting, peers)
        choices += [_with(peer, flags) for peer in peers if (flags := FLAGS[peer.name].small_cache)]
    with setting.llm() as wide, setting.llm(**_int8_cache(setting)) as small:
        entrants = [_bench(setting, *choice, LONG, steps) for choice in choices]
        entrants.insert(len(entrants) // 2, _both_phases(wide, LONG, steps))
        entrants += [_both_phases(small, LONG, steps, INT8), _limit(setting, LONG)]
        return race(entrants, setting.rounds(rounds))


def avx2(setting: Setting) -> list[Series]:
    peer = setting.tools.avx2_peer
    assert peer
    with setting.llm(cpu_isa="avx2") as llm:
        own = _both_phases(llm, SHORT, STEPS)
        theirs = [_bench(setting, *choice, SHORT, STEPS) for choice in _choices(setting, [peer])]
        return race([own, *theirs], 3)


def transformers(setting: Setting) -> list[Series]:
    python, script = (
        setting.tools.transformers_python,
        Path(__file__).with_name("transformers_side.py"),
    )
    command = list(map(str, [python, script, locate(setting.source), setting.tools.threads]))
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as side,
        setting.llm() as llm,
    ):

        def measure(_: int) -> Run:
            assert side.stdin and side.stdout
            print(SHORT, STEPS, file=side.stdin, flush=True)
            prefill, decode = map(float, side.stdout.readline().split())
            return Run(Sample(SHORT, prefill), Sample(STEPS, decode))

        measure(0)
        return race([_both_phases(llm, SHORT, STEPS), Entrant(TRANSFORMERS, "", measure)], 3)


def _serve(
    setting: Setting,
    own_flags: list[str],
    servers: list[tuple[Build, str]],
    slots: int,
    measure: Callable[[str, str, int], Run],
    rounds: int,
) -> list[Series]:
    with contextlib.ExitStack() as stack:
        ours_served = local_server(setting.source, *setting.flags, *own_flags)
        urls = {(OURS, ""): stack.enter_context(ours_served)[0]}
        for peer, own in servers:
            # Without -cram 0, each finished prompt's cache is copied aside.
            flags = f"{own} -np {slots} -c {slots * _SLOT_TOKENS} -cram 0 --jinja"
            urls[peer.name, flags] = stack.enter_context(peer.serve(setting.gguf, flags))
        for url in urls.values():
            over_http.warm_up(url)
        entrants = [
            Entrant(engine, flags, functools.partial(measure, engine, url))
            for (engine, flags), url in urls.items()
        ]
        return race(entrants, rounds)


def speculation(setting: Setting) -> list[Series]:
    model, servers, own = setting.model, [], []
    if model.drafter:
        own = ["--speculative-config", json.dumps({"model": f"HuggingFaceTB/{model.drafter}"})]
    for peer in setting.tools.peers:
        flags = FLAGS[peer.name]
        servers += [_with(peer, ""), _with(peer, flags.ngram)]
        if model != SMOL_135M and (model != SMOL_3B or flags.translates_drafts):
            servers.append(_with(peer, f"{flags.draft_model} -td {peer.threads}"))
    prompts, max_tokens = load_prompts(setting.tools.prompts, SPECULATION_PROMPTS), 128
    if model.workload.has_short_chats:
        entries = read_entries(setting.tools.prompts)
        short = [each for each in entries if len(str(each.messages)) <= _SHORT_PROMPT_CHARACTERS]
        prompts, max_tokens = list({each.category: each for each in reversed(short)}.values()), 64

    def measure(engine: str, url: str, number: int) -> Run:
        return Run(decode=over_http.decode(url, prompts[number], max_tokens))

    return _serve(setting, own, servers, 1, measure, setting.rounds(len(prompts)))


def clients(setting: Setting) -> list[Series]:
    prompts = load_prompts(setting.tools.prompts, HTTP_PROMPTS * HTTP_ROUNDS)
    random.Random(0).shuffle(prompts)

    def measure(engine: str, url: str, number: int) -> Run:
        own = prompts[number::HTTP_ROUNDS]
        return Run(decode=over_http.throughput(url, own, STREAMS, is_peer=engine != OURS))

    return _serve(
        setting, [], _choices(setting, setting.tools.peers), STREAMS, measure, HTTP_ROUNDS
    )
