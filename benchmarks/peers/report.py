"""The measurements as they are stored, and the tables and plot that are made from them."""

from collections.abc import Callable, Iterator
from pathlib import Path

from matplotlib.figure import Figure
from msgspec import Struct

from benchmarks.peers.peer_flags import IK_LLAMA_CPP, LLAMA_CPP
from benchmarks.peers.setting import Weights
from benchmarks.peers.table import BOUNDS, COMPARISONS, Comparison, Outcome
from benchmarks.peers.turns import OURS, Series

_ENGINES = {OURS: "tab:blue", IK_LLAMA_CPP: "tab:gray", LLAMA_CPP: "lightgray"}


class Results(Struct):
    """Measurements go by their key()."""

    machine: str
    races: dict[str, list[Series]] = {}
    figures: dict[str, list[float]] = {}


def key(measure: Callable[..., object], size: str, weights: Weights) -> str:
    return f"{measure.__name__} {size} {weights.name}"


def _outcomes(results: Results) -> Iterator[tuple[Comparison, str, Weights, Outcome]]:
    for row in COMPARISONS:
        for weights in row.weights:
            for size in row.sizes:
                if series := results.races.get(key(row.race, size, weights)):
                    yield row, size, weights, row.judge(series)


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

    for row, size, weights, outcome in _outcomes(results):
        speeds = [outcome.speeds.get(engine) for engine in _ENGINES]
        shown = [f"{speed:,.0f}" if speed else "" for speed in speeds]
        besides = f"{outcome.share:.0%} of the limit" if outcome.share else ""
        if outcome.best_peer not in _ENGINES:
            besides = f"{outcome.best_peer}: {outcome.speeds[outcome.best_peer]:,.0f}"
        if outcome.p99_waits:
            besides = "p99 {:.1f} s against {:.1f} s".format(*outcome.p99_waits)
        judged = f"{outcome.ratio:.2f}", besides, verdict(row.target, outcome.is_met)
        compared.append(_line(row.title, f"{size} {weights.name}", *shown, *judged))
    for bound in BOUNDS:
        for weights in bound.weights:
            for size in bound.sizes:
                if values := results.figures.get(key(bound.measure, size, weights)):
                    value, is_met = bound.judge(values)
                    judged_bound = (
                        bound.form.format(value),
                        verdict(bound.form.format(bound.most), is_met),
                    )
                    bounded.append(_line(bound.title, f"{size} {weights.name}", *judged_bound))
    engines = ["Ours", *list(_ENGINES)[1:]]
    lines = _table(["Tokens/s", "Model", *engines, "Ratio", "Also", "Target"], compared)
    lines += _table(["", "Model", "Ours", "At most"], bounded)
    return "\n".join(lines), all(verdicts)


def plot(results: Results, size: str, path: Path) -> None:
    """Each engine's speed over the best peer's, wherever both peers ran."""
    panels: dict[str, list[tuple[str, Outcome]]] = {}
    for row, own_size, weights, outcome in _outcomes(results):
        if own_size == size and weights.bits > 4 and outcome.speeds.keys() == _ENGINES.keys():
            title = f"SmolLM2-{size}, {weights.name} against {weights.gguf_type}"
            panels.setdefault(title, []).append((row.title, outcome))
    if not panels:
        return
    figure = Figure(figsize=(1.5 + 3.75 * len(panels), 4.2), layout="constrained")
    [panel_axes] = figure.subplots(1, len(panels), sharex=True, squeeze=False)
    for axes, (title, rows) in zip(panel_axes, panels.items(), strict=True):
        for place, (engine, colour) in enumerate(_ENGINES.items()):
            ratios = [each.speeds[engine] / each.speeds[each.best_peer] for _, each in rows]
            heights = [index + 0.27 * (place - 1) for index in range(len(rows))]
            bars = axes.barh(heights, ratios, 0.27, color=colour, label=engine)
            if engine == OURS:
                axes.bar_label(bars, fmt=" %.2fx")
        axes.set_yticks(range(len(rows)), [name for name, _ in rows])
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.18)
        axes.set_title(title, fontsize="medium")
        axes.set_xlabel("tokens/s over the best peer's")
    figure.legend(*panel_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path)
