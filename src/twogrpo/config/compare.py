"""The settings of `compare`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, create_model

from twogrpo.config.base import Settings, as_list
from twogrpo.config.training import TrainConfig
from twogrpo.methods import PLAIN, is_method

PER_RUN = ("method", *PLAIN, "seed", "overwrite")


def _as_methods(value: Any) -> list[str]:
    methods = [str(method).lower() for method in as_list(value)]
    if not all(map(is_method, methods)):
        raise ValueError("Give fast or group sizes from 2, with +rs to resample, and spaces between them: 2 2+rs 16")
    return list(dict.fromkeys(methods))


class Comparison(Settings):
    output: Path = Field(description="a folder for the runs, summary.json and report.html")
    methods: Annotated[list[str], BeforeValidator(_as_methods)] | None = Field(
        None, min_length=1, description="fast, or group sizes, with +rs to resample (default: 2 2+rs 16)"
    )
    seeds: int = Field(3, ge=1, le=1000, description="runs of each method, with seeds from 0")
    protocol: Literal["paper", "ablation"] = Field(
        "paper", description="equal rollouts per update, with the rate scaled; or all but the group size equal"
    )
    keep_weights: bool = Field(True, description="keep each finished run's checkpoints/ and model/")


_OF_TRAIN: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in TrainConfig.model_fields.items()
    if name not in (*PER_RUN, "output")
}
CompareConfig = create_model(
    "CompareConfig",
    __base__=Comparison,
    __doc__="Train several methods over several seeds, and tabulate them. The same command again continues.",
    **_OF_TRAIN,
)
