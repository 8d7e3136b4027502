"""One offline HTML file, without scripts. Every text that goes in is escaped."""

import html
from collections.abc import Iterable, Sequence
from pathlib import Path
from uuid import uuid4

from twogrpo.errors import UserError
from twogrpo.reports.charts import Chart, Series, visible

__all__ = ["Chart", "Page", "Series", "check_replaceable"]

OPENING = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="twogrpo">\n'
POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
CSS = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 1240px; margin: 0 auto;
  padding: 8px 16px 48px; overflow-wrap: anywhere }
h1 { font-size: 1.6em } h2 { font-size: 1.2em; margin: 1.8em 0 .5em; border-bottom: 1px solid #ddd }
h3 { font-size: 1em; margin: 1.2em 0 .4em } p { max-width: 60em; color: #444 } summary { cursor: pointer }
.grid { display: grid; gap: 16px; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)) }
figure { margin: 0 } figcaption, .card b { font-weight: 600 } svg { width: 100%; height: auto; display: block }
.legend { font-size: 13px } .legend span { display: inline-block; margin-right: 1em }
.legend i { display: inline-block; width: 16px; margin-right: 5px; vertical-align: middle; border-top: 3px solid }
.legend .dashed { border-top: 2px dashed } .legend .points { width: 0; border: 4px solid; border-radius: 50% }
.scroll { overflow-x: auto; margin: 8px 0 } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 4px 20px 4px 0; border-bottom: 1px solid #e6e6e6; text-align: left; vertical-align: top;
  overflow-wrap: normal } th { vertical-align: bottom } td.short { white-space: nowrap }
td:not(.short) { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 14em }
.cards { display: grid; gap: 8px; margin: 8px 0;
  grid-template-columns: repeat(auto-fit, minmax(min(280px, 100%), 1fr)) }
.card { padding: 6px 10px; background: #f5f5f5; border-left: 4px solid #aaa; font-size: 13px; min-width: 0 }
.good { border-color: #009e73; background: #effaf5 } .bad { border-color: #d55e00; background: #fdf3ec }
pre { margin: 4px 0; white-space: pre-wrap; max-height: 22em; overflow-y: auto }
"""


def _text(text: object) -> str:
    return html.escape(visible(text))


def check_replaceable(path: Path) -> None:
    """Refuse a file that is not one of our pages."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the page a name, such as {path / 'report.html'}.")
    if path.exists() and not begins_with(path, OPENING):
        raise UserError(f"{path} was not written by twogrpo. Move it, or choose another --output.")


def begins_with(path: Path, text: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(text)) == text.encode()


class Page:
    def __init__(self, title: str) -> None:
        self._parts = [
            f'{OPENING}<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{_text(title)}</title>\n<style>{CSS}</style>\n<h1>{_text(title)}</h1>",
        ]

    def heading(self, text: str, level: int = 2) -> None:
        self._parts.append(f"<h{level}>{_text(text)}</h{level}>")

    def note(self, text: str) -> None:
        self._parts.append(f"<p>{_text(text)}</p>")

    def table(self, header: Sequence[object], rows: Iterable[Sequence[object]], folded: str = "") -> None:
        """With `folded`, only that text shows until it is clicked."""

        def cell(value: object) -> str:
            return f"<td{' class=short' * (len(str(value)) <= 32)}>{_text(value)}</td>"

        head = "".join(f"<th>{_text(name)}</th>" for name in header)
        body = "".join(f"<tr>{''.join(map(cell, row))}</tr>\n" for row in rows)
        table = f'<div class="scroll"><table><tr>{head}</tr>\n{body}</table></div>'
        self._parts.append(f"<details><summary>{_text(folded)}</summary>{table}</details>" if folded else table)

    def charts(self, *charts: Chart, heading: str = "") -> None:
        """Side by side, as many as fit. One without any value is left out, and so is a heading over none."""
        drawn = [chart for chart in charts if any(y is not None for series in chart.series for y in series.y)]
        if heading and drawn:
            self.heading(heading)
        self._parts.append(f'<div class="grid">{"".join(map(_figure, drawn))}</div>')

    def cards(self, *cards: tuple[str, str, str]) -> None:
        """Texts side by side, each as (label, text, tone). The tone is "good", "bad" or empty."""
        boxes = (
            f'<div class="card {_text(tone)}"><b>{_text(label)}</b><pre dir="auto">\n{_text(text)}</pre></div>'
            for label, text, tone in cards
        )
        self._parts.append(f'<div class="cards">{"".join(boxes)}</div>')

    def write(self, path: Path) -> Path:
        """Whole or not at all, and only over an earlier page."""
        try:
            check_replaceable(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{uuid4().hex}.html")
            try:
                partial.write_bytes("\n".join(self._parts).encode())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}.") from None
        return path


def _figure(chart: Chart) -> str:
    keys = dict.fromkeys(
        f'<span><i class="{series.style}" style="color: {chart.color(place)}"></i>{_text(series.name)}</span>'
        for place, series in enumerate(chart.series)
        if series.name
    )
    legend = f'<div class="legend">{"".join(keys)}</div>'
    return f"<figure><figcaption>{_text(chart.title)}</figcaption>{chart.svg()}{legend}</figure>\n"
