"""The page of `report`, from top to bottom."""

import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

from twogrpo.methods import method_title, run_title
from twogrpo.reports import comparison, curves
from twogrpo.reports.curves import Runs
from twogrpo.reports.page import Page
from twogrpo.reports.reading import Line, Run, compared_runs, number, read_run
from twogrpo.reports.samples import add_samples
from twogrpo.runs.summary import score

MOST_SAMPLED_RUNS = 6


def build_page(folders: list[Path]) -> Page:
    inner = [[folder] if (folder / "config.yaml").exists() else compared_runs(folder) or [folder] for folder in folders]
    paths = [Path(path) for path in dict.fromkeys(os.path.abspath(path) for paths in inner for path in paths)]
    every = [read_run(path) for path in paths]
    root = os.path.commonpath([path.parent for path in paths])
    runs = {os.path.relpath(run.path, root): [run] for run in every}
    page = Page(os.path.basename(os.path.abspath(folders[0])) if len(folders) == 1 else f"{len(runs)} runs")

    if len(folders) == 1 and inner[0] != folders and (methods := comparison.by_method(every)):
        runs = {method_title(name): seeds for name, seeds in methods.items()}
        summary = comparison.summarize(paths)
        page.note(" ".join(comparison.notes(summary)))
        for title, header, rows in comparison.tables(summary):
            page.heading(title)
            page.table(header, rows)
        page.note("Curves are means over seeds, in their 95% confidence bands.")
    else:
        _add_overview(page, {name: run for name, (run,) in runs.items()})
    _add_curves(page, runs)
    for name, seeds in list(runs.items())[:MOST_SAMPLED_RUNS]:
        add_samples(page, seeds[0], f"{name}: " * (len(runs) > 1))
    _add_settings(page, {name: seeds[0].settings for name, seeds in runs.items() if seeds[0].settings})
    return page


def _add_table(page: Page, rows: Iterable[dict[str, Any]], folded: str = "") -> None:
    """Without the columns that are empty."""
    filled = [{name: cell for name, cell in row.items() if cell is not None} for row in rows]
    if header := list(dict.fromkeys(name for row in filled for name in row)):
        page.table(header, ([row.get(name, "") for name in header] for row in filled), folded)


def _add_overview(page: Page, runs: dict[str, Run]) -> None:
    def label(name: str) -> dict[str, str | None]:
        return {"Run": name if len(runs) > 1 else None}

    _add_table(page, (label(name) | _progress(run) for name, run in runs.items() if run.settings or run.metrics))
    ends = [
        (label(name) | {"Held-out data": data, "Step": line["step"]}, line)
        for name, run in runs.items()
        for data, lines in run.held_out.items()
        for line in lines[:: max(1, len(lines) - 1)]
    ]
    _add_table(page, (row | _scores(line) for row, line in ends))
    if any(line.get("stderr") is not None for _, line in ends):
        page.note("The score is the mean reward. ± and the bands are one standard error over the problems.")
    by_label = (
        row | {"Label": name, "Problems": own["problems"], "Accuracy": _shown("{:.1%}".format, own["accuracy"])}
        for row, line in ends
        for name, own in (line.get("labels") or {}).items()
    )
    _add_table(page, by_label, "Accuracy for each label")


def _shown(spell: Callable[[float], str], value: Any) -> str | None:
    return None if number(value) is None else spell(value)


def _progress(run: Run) -> dict[str, Any]:
    spent = {key: totals[run.steps] for key, totals in run.spent.items()}
    planned = run.settings.get("steps")
    return {
        "Model": run.settings.get("model"),
        "Data": run.settings.get("data"),
        "Method": run_title(run.settings) if run.settings else None,
        "Steps": f"{run.steps:,}" + (f" of {planned:,} (unfinished)" if run.steps < (planned or 0) else ""),
        **{key.capitalize(): f"{spent[key]:,}" for key in ("rollouts", "pairs") if spent[key]},
        "Time in steps": timedelta(seconds=round(spent["seconds"])),
    }


def _scores(line: Line) -> dict[str, Any]:
    percent, plain, commonest = "{:.1%}".format, "{:.4g}".format, line.get("commonest")
    return {
        "Problems": line.get("problems"),
        "Score": _shown(lambda _: score({"stderr": None} | line), line.get("mean")),
        **{f"Pass@{k}": _shown(percent, value) for k, value in (line.get("pass_at_k") or {}).items()},
        "Greedy": _shown(percent, line.get("greedy")),
        "Always the commonest label": commonest and f"{commonest['share']:.1%} ({commonest['label']})",
        "Ranked right": _shown(percent, line.get("accuracy")),
        "Loss": _shown(plain, line.get("loss")),
        "Margin": _shown(plain, line.get("margin")),
        "Tokens": _shown("{:,.1f}".format, line.get("mean_tokens")),
        "Cut off": _shown(percent, line.get("cut_off_share")),
    }


def _add_curves(page: Page, runs: Runs) -> None:
    names = dict.fromkeys(data for seeds in runs.values() for data in seeds[0].held_out)
    for place, data in enumerate(sorted(names, key=lambda name: name != "average")):
        page.charts(*curves.held_out_charts(runs, data, every_axis=place == 0), heading=f"Held out: {data}")
    page.charts(*curves.training_charts(runs), heading="Training")
    page.charts(*curves.named_charts(runs), heading="Rewards and sources")
    if (width := curves.steps_in_a_point(runs)) > 1:
        page.note(f"Each point of a training curve is the mean of {width} steps.")


def _add_settings(page: Page, settings: dict[str, dict[str, Any]]) -> None:
    names = dict.fromkeys(name for own in settings.values() for name in own)
    rows = [[name, *(str(own.get(name, "")) for own in settings.values())] for name in names]
    if rows:
        page.heading("Settings")
        if differing := [row for row in rows if len(set(row[1:])) > 1 and row[0] != "output"]:
            page.table(["", *settings], differing)
        page.table(["", *settings], rows, "All settings")
