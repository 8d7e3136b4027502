"""Fills in the settings that depend on the data, the hardware, or the run that is being continued."""

import math
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from twogrpo.config import TrainConfig
from twogrpo.config.base import MAY_CHANGE
from twogrpo.errors import UserError
from twogrpo.problems import BUILT_IN_NAMES, parse_address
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


def source_name(source: Any) -> str:
    return source if isinstance(source, str) else "(rows in memory)"


def default_output(config: TrainConfig) -> Path:
    data = Path(parse_address(config.data).name).stem if isinstance(config.data, str) else "data"
    return Path("runs", f"{Path(config.model).name}-{data}")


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
    return config.model_dump(exclude={"data", "eval_data", "reward", "method", "epochs", "overwrite"}) | {
        "model": _absolute(config.model),
        "data": _absolute_source(config.data),
        "data_dir": config.data_dir and _absolute(config.data_dir),
        "output": str(Path(config.output or default_output(config)).resolve()),
        "eval_data": [_absolute_source(source) for source in config.eval_data],
        "reward": [_reward_name(reward) for reward in config.reward],
    }


def check_same_run(saved: dict[str, Any], config: TrainConfig) -> None:
    free = FREE | {name for name, field in type(config).model_fields.items() if MAY_CHANGE in field.metadata}
    changes = [
        f"{flag(name)} was {saved[name]} and is now {value}"
        for name, value in as_recipe(config).items()
        if name in saved and name not in free and value != saved[name]
    ]
    if changes:
        raise UserError(f"{config.output} holds a run with other settings: {'; '.join(changes)}. {START_AFRESH}")


def _absolute(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).exists() else name


def _absolute_source(source: Any) -> str:
    name = parse_address(address := source_name(source)).name
    if name in BUILT_IN_NAMES or not Path(name).exists():
        return address
    return os.path.abspath(name) + address.removeprefix(name)  # a link's target may lack its extension and its images


def _reward_name(reward: Any) -> str:
    if isinstance(reward, str):
        file, colon, function = reward.rpartition(":")
        return _absolute(file) + colon + function if colon else reward
    return f"({getattr(reward, '__name__', type(reward).__name__)}, given in Python)"
