"""The settings of grading."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from twogrpo.config.base import Source, as_list
from twogrpo.config.data import RowSettings


class GradingSettings(RowSettings):
    reward_weights: Annotated[list[float], BeforeValidator(as_list)] | None = Field(
        None, description="a weight for each reward (default: 1 each)"
    )
    code_timeout: float = Field(10.0, gt=0, description="the seconds that the code reward gives each run of a program")


class GradeConfig(GradingSettings):
    """Print the reward of each row's completion, a JSON line each."""

    data: Source = Field(description="rows in any layout of problems, each with a completion")
    completion_column: str = Field("completion", description="the column to grade: text or messages")
