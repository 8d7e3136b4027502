"""The settings that say how rows become problems."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from twogrpo.config.base import DATA_HELP, ModelOptions, Name, Settings, Source, Sources, as_list
from twogrpo.types import MAX_PIXELS


def _with_prompt_field(template: str) -> str:
    if "{prompt}" not in template:
        raise ValueError("It needs {prompt} where the question goes")
    return template


def _with_backslashes(text: str) -> str:
    if "\b" in text or "\f" in text:
        raise ValueError(r"Double quotes turned \boxed or \frac into a control character; use single quotes")
    return text


PromptText = Annotated[str, AfterValidator(_with_backslashes)]


class RowSettings(Settings):
    reward: Annotated[list[Any], BeforeValidator(as_list)] = Field(
        [], description="`math`, `code` or `file.py:function`; several are summed (default: code for tests, else math)"
    )
    prompt_column: str | None = Field(None, description="the column with the prompt, if unusual; `a+b` joins two")
    answer_column: str | None = Field(None, description="the column with the answer, if its name is unusual")


class ProblemSettings(ModelOptions, RowSettings):
    image_column: str | None = Field(None, description="the column with the images, if its name is unusual, or `none`")
    data_dir: Name | None = Field(None, description="a folder with local copies of the built-in data sets")
    subset: int | None = Field(None, ge=1, description="use a fixed draw of this many distinct problems of --data")
    system_prompt: PromptText | None = Field(None, description="a system message, in place of a row's own")
    prompt_template: Annotated[PromptText, AfterValidator(_with_prompt_field)] | None = Field(
        None, description="text with {prompt} where the question goes; it replaces the request for a boxed answer"
    )
    max_pixels: int = Field(MAX_PIXELS, ge=1024, description="larger images are scaled down to this many pixels")


class TrainingData(Settings):
    data: Source = Field(description=DATA_HELP)
    eval_data: Sources = Field([], description="held-out data, scored before the first step and after the last")


class DataConfig(ProblemSettings):
    """Print the problems as they were read, a JSON line each."""

    data: Source = Field(description=DATA_HELP)
    model: Name | None = Field(None, description="also print the exact text that this model sees")
    split: Literal["train", "test"] = Field("train", description="the split to show, as train and eval choose it")
