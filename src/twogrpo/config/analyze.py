"""The settings of `analyze`."""

from pathlib import Path

from pydantic import Field

from twogrpo.config.base import DATA_HELP, Source, WithModel
from twogrpo.config.sampling import SamplingSettings


class _AnalyzeOnly(WithModel):
    data: Source = Field(description=DATA_HELP)
    output: Path = Field(description="a folder for analysis.json and report.html")


class AnalyzeConfig(SamplingSettings, _AnalyzeOnly):
    """Find out whether two rollouts are enough for a model on a data set."""
