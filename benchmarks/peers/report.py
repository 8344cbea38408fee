"""The measurements as they are stored, and the tables and plot that are made from them."""

from collections.abc import Callable, Iterator
from pathlib import Path

from matplotlib.figure import Figure
from msgspec import Struct

from benchmarks.peers.peer_flags import IK_LLAMA_CPP, LLAMA_CPP
from benchmarks.peers.setting import Model, Weights
from benchmarks.peers.table import BOUNDS, COMPARISONS, Comparison, Outcome
from benchmarks.peers.turns import OURS, Series

_PEERS = IK_LLAMA_CPP, LLAMA_CPP
_COLOURS = {"bf16": "tab:gray", "wint8": "tab:blue", "wint4": "tab:orange"}


class Results(Struct):
    """Measurements go by their key()."""

    machine: str
    races: dict[str, list[Series]] = {}
    figures: dict[str, list[float]] = {}


def key(measure: Callable[..., object], model: Model, weights: Weights) -> str:
    return f"{measure.__name__} {model.name} {weights.name}"


def _outcomes(results: Results) -> Iterator[tuple[Comparison, Model, Weights, Outcome]]:
    for row in COMPARISONS:
        for model in row.models:
            for weights in row.weights:
                if series := results.races.get(key(row.race, model, weights)):
                    yield row, model, weights, row.judge(series)


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _table(headings: list[str], lines: list[str]) -> list[str]:
    return [_line(*headings), "|---" * len(headings) + "|", *lines, ""] if lines else []


def tables(results: Results) -> tuple[str, bool]:
    """In Markdown, and whether every measured target is met."""
    compared, bounded, verdicts = [], [], []

    def verdict(target: str, is_met: bool | None) -> str:
        verdicts.append(is_met is not False)
        return target + ", **missed**" * (is_met is False)

    for row, model, weights, outcome in _outcomes(results):
        speeds = [outcome.speeds.get(engine) for engine in (OURS, *_PEERS)]
        shown = [f"{speed:,.{int(speed < 100)}f}" if speed else "" for speed in speeds]
        besides = f"{outcome.share:.0%} of the limit" if outcome.share else ""
        if outcome.best_peer not in _PEERS:
            besides = f"{outcome.best_peer}: {outcome.speeds[outcome.best_peer]:,.0f}"
        if outcome.p99_waits:
            besides = "p99 {:.1f} s against {:.1f} s".format(*outcome.p99_waits)
        judged = f"{outcome.ratio:.2f}", besides, verdict(row.target, outcome.is_met)
        compared.append(_line(row.title, f"{model.name} {weights.name}", *shown, *judged))
    for bound in BOUNDS:
        for weights in bound.weights:
            for model in bound.models:
                if values := results.figures.get(key(bound.measure, model, weights)):
                    value, is_met = bound.judge(values)
                    judged_bound = (
                        bound.form.format(value),
                        verdict(bound.form.format(bound.most), is_met),
                    )
                    bounded.append(
                        _line(bound.title, f"{model.name} {weights.name}", *judged_bound)
                    )
    lines = _table(["Tokens/s", "Model", "Ours", *_PEERS, "Ratio", "Also", "Target"], compared)
    lines += _table(["", "Model", "Ours", "At most"], bounded)
    return "\n".join(lines), all(verdicts)


def plot(results: Results, path: Path) -> None:
    """Our speed over the best peer's, in a panel for each model."""
    panels: dict[str, dict[str, dict[str, float]]] = {}
    for row, model, weights, outcome in _outcomes(results):
        if outcome.best_peer in _PEERS:
            by_work = panels.setdefault(model.name, {})
            by_work.setdefault(row.title, {})[weights.name] = outcome.ratio
    if not panels:
        return
    heights = [len(by_work) + 0.5 for by_work in panels.values()]
    figure = Figure(figsize=(7, 1 + 0.45 * sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), 1, sharex=True, squeeze=False, height_ratios=heights)
    legend = {}
    for [axes], (name, by_work) in zip(column, panels.items(), strict=True):
        for index, ratios in enumerate(by_work.values()):
            for place, (kind, ratio) in enumerate(ratios.items()):
                at = index + 0.8 * ((place + 0.5) / len(ratios) - 0.5)
                legend[kind] = axes.barh(at, ratio, 0.8 / len(ratios), color=_COLOURS[kind])
                axes.bar_label(legend[kind], fmt=" %.2fx", fontsize="small")
        axes.set_yticks(range(len(by_work)), by_work)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set_title(name, fontsize="medium")
    axes.set_xlabel("our tokens/s over the best peer's")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend))
    figure.savefig(path)
