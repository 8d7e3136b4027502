"""Results as offline pages, and for trackers."""

from pathlib import Path


def write_report(runs: list[Path], output: Path | None = None) -> Path:
    """One page for these folders of `train`, `dpo`, `eval` or `compare`."""
    from twogrpo.reports.sections import build_page  # matplotlib loads only where a page is drawn

    return build_page(runs).write(output or (runs[0] if len(runs) == 1 else Path()) / "report.html")
