"""Fills in the settings that depend on the data, the hardware, or the run that is being continued."""

import math
from dataclasses import fields
from typing import Any

from twogrpo.config import TrainConfig
from twogrpo.config.base import MAY_CHANGE
from twogrpo.errors import UserError
from twogrpo.naming import recipe_names
from twogrpo.recipe import flag
from twogrpo.types import Budget

ROLLOUTS_PER_UPDATE = 512
START_AFRESH = "Choose another --output, or start afresh with --overwrite."
BUDGET = {field.name for field in fields(Budget)}
# A resume keeps these as they were first worked out, even on other hardware.
WORKED_OUT = {"prompts_per_step", "prompts_per_update", "max_new_tokens", "lr", "dtype", *BUDGET}
# These may change in a resume. The data may move, since its content is compared instead.
FREE = {
    "steps",
    "data",
    "data_dir",
    "output",
    "device",
    "eval_data",
    "eval_every",
    "eval_samples",
    "save_every",
} | BUDGET


def resolve(config: TrainConfig, problems: int, on_cuda: bool, saved: dict[str, Any] | None = None) -> TrainConfig:
    if saved:
        inherited = {name: saved[name] for name in WORKED_OUT if getattr(config, name) in (None, "auto")}
        config = config.model_copy(update=inherited)
    per_step = config.prompts_per_step or max(min(512 if on_cuda else 64, problems), config.prompts_per_update or 1)
    per_update = min(config.prompts_per_update or max(1, ROLLOUTS_PER_UPDATE // config.group_size), per_step)
    lr = 1e-6 * max(1, per_update / 32) * (10 if config.lora_rank else 1)
    epoch = math.ceil(problems / per_step)
    default_steps = max(epoch, min(30, 10 * epoch))  # one epoch of a small file would end within the warm-up
    worked_out = {
        "prompts_per_step": per_step,
        "prompts_per_update": per_update,
        "lr": float(f"{lr:.6g}") if config.lr is None else config.lr,
        "max_new_tokens": config.max_new_tokens or (4096 if on_cuda else 512),
        "steps": config.steps or (math.ceil(config.epochs * epoch) if config.epochs else default_steps),
        "epochs": None,
    }
    return config.model_copy(update=worked_out)


def as_recipe(config: TrainConfig) -> dict[str, Any]:
    """Plain values for config.yaml, with paths that hold from any directory."""
    plain = config.model_dump(exclude={"data", "eval_data", "reward", "method", "epochs", "overwrite"})
    return plain | recipe_names(config)


def check_same_run(saved: dict[str, Any], config: TrainConfig) -> None:
    free = FREE | {name for name, field in type(config).model_fields.items() if MAY_CHANGE in field.metadata}
    changes = [
        f"{flag(name)} was {saved[name]} and is now {value}"
        for name, value in as_recipe(config).items()
        if name in saved and name not in free and value != saved[name]
    ]
    if changes:
        raise UserError(f"{config.output} holds a run with other settings: {'; '.join(changes)}. {START_AFRESH}")
