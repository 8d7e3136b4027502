"""Line and bar charts. matplotlib's object API leaves a notebook's figures and backend alone."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from twogrpo.runs.summary import printable

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a52c7", "#555555", "#8c564b", "#a3a500")
STYLE = {
    "text.parse_math": False,  # a name may hold dollar signs
    "svg.fonttype": "none",
    "svg.hashsalt": "twogrpo",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
}
MOST_MARKERS = 25


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float] | Sequence[str]  # for bars: the categories
    y: Sequence[float | None]  # None leaves a gap
    error: Sequence[Any] | None = None  # of a band or a bar: half its width, or its reach (down, up)
    style: Literal["line", "dashed", "points"] = "line"
    color: int | None = None  # of COLORS; by default the series' place in its chart


@dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[Series]
    x_label: str = ""
    y_label: str = ""
    percent: bool = False  # y is a share
    bars: bool = False
    log_x: bool = False
    log_y: bool = False

    def color(self, place: int) -> str:
        chosen = self.series[place].color
        return COLORS[(place if chosen is None else chosen) % len(COLORS)]

    def svg(self) -> str:
        """For a page, which adds the title and the legend. Fixed margins halve the time to draw."""
        text = io.StringIO()
        self._render(text, alone=False, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        return "<svg" + text.getvalue().partition("<svg")[2]

    def save(self, path: Path) -> None:
        """With the title and the legend, as SVG or PNG by the suffix."""
        self._render(path, alone=True, dpi=200, metadata={"Date": None})

    def _render(self, target: Any, alone: bool, **options: Any) -> None:
        with style.context(["default", STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
            figure = Figure((6, 3.6), layout="constrained") if alone else Figure((4.6, 2.9))
            axes = figure.add_axes((0.145, 0.16, 0.825, 0.81)) if not alone else figure.add_subplot()
            drawn = [self._draw(axes, place) for place in range(len(self.series))]
            self._label(axes)
            if alone:
                axes.set_title(visible(self.title))
                if len(drawn) > 1:
                    axes.legend(drawn, [visible(series.name) for series in self.series], frameon=False)
            figure.savefig(target, **options)

    def _categories(self) -> list[Any]:
        return list(dict.fromkeys(x for series in self.series for x in series.x))

    def _draw(self, axes: Axes, place: int) -> Any:
        series, color = self.series[place], self.color(place)
        y = np.array(series.y, dtype=float)
        error = None if series.error is None else np.broadcast_to(np.array(series.error, dtype=float).T, (2, len(y)))
        if self.bars:
            width, categories = 0.8 / len(self.series), self._categories()
            centers = [categories.index(x) - 0.4 + width * (place + 0.5) for x in series.x]
            return axes.bar(centers, y, width, yerr=error, color=color, error_kw={"linewidth": 1})
        x = np.array(series.x, dtype=float)
        if series.style == "points":
            return axes.errorbar(x, y, error, fmt="o", color=color, markersize=4, linewidth=1)
        if error is not None and len(x) == 1:
            axes.errorbar(x, y, error, color=color, linewidth=1)
        elif error is not None:
            axes.fill_between(x, y - error[0], y + error[1], color=color, alpha=0.15, linewidth=0)
        if series.style == "dashed":
            return axes.plot(x, y, "--", color=color, linewidth=1.2)[0]
        return axes.plot(x, y, "o-" if len(x) <= MOST_MARKERS else "-", color=color, markersize=3, linewidth=1.4)[0]

    def _label(self, axes: Axes) -> None:
        places = self._categories()
        axes.set(xscale="log" if self.log_x else "linear", yscale="log" if self.log_y else "linear")
        if self.bars:
            every = 1 + len(places) // 12
            axes.set_xticks(range(0, len(places), every), [visible(name) for name in places[::every]])
        elif self.log_x and len(places) <= 10:
            axes.set_xticks(places, [_tick(x) for x in places])
        else:
            axes.xaxis.set_major_formatter(lambda x, _: _tick(x))
            if not self.log_x:
                whole = all(float(x).is_integer() for x in places)
                axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1))
        axes.xaxis.set_minor_locator(NullLocator())
        if self.percent and all(0 <= (y or 0) <= 1 for series in self.series for y in series.y):
            axes.set_ylim(*np.clip(axes.get_ylim(), -0.02, 1.02))  # the band of two seeds can be far wider
        if not self.log_y:
            axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:.6g}%" if self.percent else _tick(y))
        axes.yaxis.set_minor_formatter(lambda y, _: _tick(y) if np.divide(*axes.get_ylim()) > 0.15 else "")
        axes.grid(axis="y")
        axes.set_xlabel(visible(self.x_label))
        axes.set_ylabel(visible(self.y_label))


def _tick(value: float) -> str:
    size, suffix = next(((size, s) for size, s in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if abs(value) >= size), (1, ""))
    return f"{value / size:.6g}{suffix}"


def visible(text: object) -> str:
    """With control characters and lone surrogates spelled out."""
    return printable(str(text)).encode(errors="backslashreplace").decode()
