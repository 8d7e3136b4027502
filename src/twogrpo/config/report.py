"""The settings of `report`."""

from pathlib import Path

from pydantic import Field

from twogrpo.config.base import Settings


class ReportConfig(Settings):
    """Write one offline page for one run or several."""

    runs: list[Path] = Field(min_length=1, description="run folders")
    output: Path | None = Field(None, description="the page (default: report.html, in the run's folder if it is one)")
