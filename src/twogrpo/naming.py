"""What data sources and rewards are called: in messages, in a run folder's name and in its config.yaml."""

import os
from pathlib import Path
from typing import Any

from twogrpo.config import TrainConfig
from twogrpo.problems import BUILT_IN_NAMES, parse_address


def source_name(source: Any) -> str:
    return source if isinstance(source, str) else "(rows in memory)"


def default_output(config: TrainConfig) -> Path:
    data = Path(parse_address(config.data).name).stem if isinstance(config.data, str) else "data"
    return Path("runs", f"{Path(config.model).name}-{data}")


def recipe_names(config: TrainConfig) -> dict[str, Any]:
    """The settings that name files, data or functions, as text that holds from any directory."""
    return {
        "model": _absolute(config.model),
        "data": _absolute_source(config.data),
        "data_dir": config.data_dir and _absolute(config.data_dir),
        "output": str(Path(config.output or default_output(config)).resolve()),
        "eval_data": [_absolute_source(source) for source in config.eval_data],
        "reward": [_reward_name(reward) for reward in config.reward],
    }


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
