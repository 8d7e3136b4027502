"""The settings of `analyze`."""

from pathlib import Path

from pydantic import Field

from twogrpo.config.base import DATA_HELP, Source, WithModel
from twogrpo.config.sampling import SamplingSettings


class _AnalyzeOnly(WithModel):
    data: Source = Field(description=DATA_HELP)
    output: Path = Field(description="a folder for analysis.json and report.html")
    prompts: int | None = Field(None, ge=2, description="problems to sample (default: 512 on CUDA, else 64)")
    max_group_size: int = Field(16, ge=2, le=256, description="each prompt gets twice this many rollouts")
    gradient_prompts: int = Field(256, ge=0, description="take gradients for at most this many of the prompts")
    max_new_tokens: int | None = Field(None, ge=1, description="a completion's limit (default: 4096 on CUDA, else 512)")
    temperature: float = Field(1.0, gt=0, description="as in training")


class AnalyzeConfig(SamplingSettings, _AnalyzeOnly):
    """Find out whether two rollouts are enough for a model on a data set."""
