"""What all settings share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_sources(value: Any) -> Any:
    """A list of dicts is one source, not several."""
    return [value] if isinstance(value, list) and value and isinstance(value[0], dict) else as_list(value)


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


Name = Annotated[str, BeforeValidator(_path_as_text)]
Source = Annotated[Any, BeforeValidator(_path_as_text)]  # in Python also a list of dicts or a datasets.Dataset
Sources = Annotated[list[Source], BeforeValidator(_as_sources)]
MAY_CHANGE = "may change in a resume"  # in a setting's Annotated type, where it does not affect the weights
Precision = Literal["bfloat16", "float16", "float32"]

MODEL_HELP = "a Hugging Face id, or the folder of a model or an adapter"
DATA_HELP = "a file, a folder, a hub id or a built-in name, as NAME[:CONFIG][:SPLIT][[FROM:TO]]"


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True, protected_namespaces=())


class WithModel(Settings):
    """Last among a config's bases, which puts the flag first in the help."""

    model: Name = Field(description=MODEL_HELP)
