"""`bench speculation` and `bench throughput`, which measure the LLM class."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from fastdeploy_mtp.chat.prompt_file import Entry
from fastdeploy_mtp.client.outputs import RequestMetrics
from fastdeploy_mtp.entrypoints.bench.totals import totals
from fastdeploy_mtp.entrypoints.llm import LLM
from fastdeploy_mtp.sampling_params import SamplingParams

ALL = "all"


def warm_up(llm: LLM) -> None:
    llm.generate("One, two,", SamplingParams(max_tokens=16, ignore_eos=True), use_tqdm=False)


def measure_throughput(
    llm: LLM, prompts: Sequence[Entry], params: SamplingParams
) -> dict[str, float]:
    llm.reset_caches()
    started = time.perf_counter()
    results = llm.chat([each.messages for each in prompts], params, use_tqdm=False)
    duration = time.perf_counter() - started
    inputs = sum(len(result.prompt_token_ids) for result in results)
    outputs = sum(result.metrics.num_output_tokens for result in results)
    return totals(duration, len(results), inputs, outputs)


@dataclass(frozen=True)
class Gain:
    """Each answer is timed from its first token to its last."""

    answers: int
    plain_tokens_per_second: float
    tokens_per_second: float
    speedup: float
    tokens_per_step: float
    drafts_per_step: float
    outputs_equal: bool


def measure_speculation(
    plain: LLM, speculating: LLM, prompts: Sequence[Entry], params: SamplingParams
) -> dict[str, Gain]:
    """By category, and for ALL. The engines take turns on each prompt, with cold caches."""
    warm_up(speculating)
    warm_up(plain)
    answers = defaultdict(list)
    for index, prompt in enumerate(tqdm(prompts, unit="prompt", disable=None, leave=False)):
        seeded, results = replace(params, seed=(params.seed or 0) + index), {}
        for llm in (plain, speculating)[:: 1 if index % 2 else -1]:
            llm.reset_caches()
            [results[llm]] = llm.chat(prompt.messages, seeded, use_tqdm=False)
        base, own = results[plain], results[speculating]
        for category in {prompt.category or ALL, ALL}:
            answers[category].append((base.metrics, own.metrics, base.outputs == own.outputs))
    return {name: _gain(answers[name]) for name in sorted(answers, key=lambda name: name == ALL)}


def _gain(answers: Sequence[tuple[RequestMetrics, RequestMetrics, bool]]) -> Gain:
    def speed(side: Sequence[RequestMetrics]) -> float:
        seconds = sum((each.last_token_time or 0) - (each.first_token_time or 0) for each in side)
        return sum(each.num_output_tokens - 1 for each in side) / (seconds or 1)

    plain, own, are_equal = zip(*answers, strict=True)
    steps = sum(each.num_steps - 1 for each in own) or 1
    return Gain(
        len(answers),
        speed(plain),
        speed(own),
        speed(own) / speed(plain) if speed(plain) else 1.0,
        sum(each.num_output_tokens - 1 for each in own) / steps,
        sum(each.num_draft_tokens for each in own) / steps,
        all(are_equal),
    )


def speculation_table(gains: dict[str, Gain]) -> str:
    width = max(map(len, [*gains, "category"]))
    lines = [
        f"{'category':{width}}  answers  plain tok/s  tok/s  speed-up  tokens/step  drafts/step"
    ]
    lines += [
        f"{name:{width}}  {each.answers:7}  {each.plain_tokens_per_second:11.1f}  "
        f"{each.tokens_per_second:5.1f}  {each.speedup:7.2f}x  {each.tokens_per_step:11.2f}  "
        f"{each.drafts_per_step:11.1f}"
        for name, each in gains.items()
    ]
    return "\n".join(lines)


def plot_speculation(gains: dict[str, Gain], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(6, 1.2 + 0.35 * len(gains)), layout="constrained")
        axes = figure.subplots()
        axes.bar_label(axes.barh(list(gains), [g.speedup for g in gains.values()]), fmt=" %.2fx")
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set(title=title, xlabel="tokens/s over plain decoding's")
        figure.savefig(path)
