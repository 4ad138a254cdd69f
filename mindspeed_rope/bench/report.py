"""The benchmark's table, JSON and plot."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from .case import OURS
from .timing import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _groups(results: list[Result]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[result.group].append(result)
    return groups


def _ratios(results: list[Result]) -> dict[str, list[float | None]]:
    """For each other contender, its time over ours in each case."""
    names = dict.fromkeys(name for result in results for name in result.seconds if name != OURS)
    return {
        name: [r.seconds[name] / r.seconds[OURS] if name in r.seconds else None for r in results]
        for name in names
    }


def _mean(ratios: list[float | None]) -> float:
    return statistics.geometric_mean(ratio for ratio in ratios if ratio)


def has_failed(result: Result) -> bool:
    return OURS in result.dropped


def notes(results: list[Result]) -> list[str]:
    """What failed, was left out or took page faults. Cases share a line where they can."""
    cases = defaultdict(list)
    for result in results:
        for name, reason in result.dropped.items():
            what = "Failed" if name == OURS else f"Left out: {name}"
            cases[f"{what} ({reason})"].append(result.name)
        for name, count in result.faults.items():
            cases[f"{count} page faults a call: {name}"].append(result.name)
    return [f"{note}, in {'; '.join(names)}" for note, names in cases.items()]


def table(results: list[Result], setting: dict[str, Any]) -> str:
    """Markdown, with a table for each group."""
    parts = [
        ", ".join(f"{key}: {value}" for key, value in setting.items()),
        "Each ratio is that contender's time over ours: above 1, ours is faster.",
    ]
    for group, members in _groups(results).items():
        ratios = _ratios(members)
        rows: list[list[Any]] = [
            [r.name, " ".join(r.backends), _milliseconds(r), *(v[i] for v in ratios.values())]
            for i, r in enumerate(members)
        ]
        rows.append(["geometric mean", "", None, *map(_mean, ratios.values())])
        headers = [group, "back end", "ours, ms", *ratios]
        formats = ["", "", ".4f", *(".2f" for _ in ratios)]
        parts += [tabulate(rows, headers, tablefmt="github", floatfmt=formats), *notes(members)]
    return "\n\n".join(parts) + "\n"


def _milliseconds(result: Result) -> float | None:
    return result.seconds[OURS] * 1e3 if result.seconds else None


def save(results: list[Result], setting: dict[str, Any], folder: Path) -> None:
    data = {"setting": setting, "results": [dataclasses.asdict(result) for result in results]}
    (folder / "bench.json").write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")
    (folder / "bench.md").write_text(table(results, setting), encoding="utf-8")


def save_plot(results: list[Result], setting: dict[str, Any], folder: Path) -> None:
    (path := folder / "bench.png").unlink(missing_ok=True)  # It would show an earlier run.
    if importlib.util.find_spec("matplotlib") is None:
        print("There is no plot, which needs matplotlib: pip install 'mindspeed-rope[plot]'")
    elif timed := [result for result in results if result.seconds]:
        _plot(timed, setting).savefig(path, dpi=110)


def _plot(results: list[Result], setting: dict[str, Any]) -> Figure:
    """A row for each group: a faint dot for each case, and a strong one for their mean."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    groups = _groups(results)
    figure = Figure(figsize=(9, 1.5 + 0.3 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(_ratios(results)):
        label: str | None = name
        marker = "Ds^"[index // 10 % 3]  # There are ten colours.
        for row, members in enumerate(groups.values()):
            by_name = _ratios(members)
            if name not in by_name:
                continue
            y = row + 0.6 * ((list(by_name).index(name) + 0.5) / len(by_name) - 0.5)
            cases, mean = [ratio for ratio in by_name[name] if ratio], _mean(by_name[name])
            axes.scatter(cases, [y] * len(cases), s=12, color=f"C{index}", alpha=0.3, linewidths=0)
            axes.scatter(mean, y, s=28, color=f"C{index}", marker=marker, label=label)
            label = None
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel("its time over ours (right of 1: mindspeed_rope is faster)")
    axes.set_title(f"{setting['device']}, {setting['threads']} threads", fontsize=10)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure
