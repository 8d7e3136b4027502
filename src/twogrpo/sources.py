"""Reads the data that a config names, and chooses the reward where it names none."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from twogrpo.config import DataConfig, EvalConfig, GradeConfig, TrainConfig
from twogrpo.config.data import ProblemSettings
from twogrpo.errors import UserError
from twogrpo.naming import source_name
from twogrpo.problems import (
    BUILT_IN_NAMES,
    Reading,
    draw_distinct,
    fingerprint,
    load_problems,
    parse_address,
    report_overlap,
    reward_for,
)
from twogrpo.types import Problem

__all__ = ["fingerprint"]

Config = ProblemSettings

_ONE_KIND = "Leave --reward out, and give math and code data in separate commands."


def reading(config: Config | GradeConfig) -> dict[str, Any]:
    """The fields of a `Reading`."""
    settings = {field.name: getattr(config, field.name) for field in fields(Reading) if hasattr(config, field.name)}
    return settings | {"needs_answer": not config.reward or "math" in config.reward or "code" in config.reward}


def read(config: Config, source: Any, split: str) -> list[Problem]:
    settings = reading(config)
    is_built_in = isinstance(source, str) and parse_address(source).name in BUILT_IN_NAMES
    if is_built_in and split == "test" and not isinstance(config, DataConfig):  # the flags describe the user's files
        settings |= dict.fromkeys(("prompt_column", "answer_column", "image_column"))
    problems = load_problems(source, split=split, **settings)
    is_eval_data = isinstance(config, TrainConfig) and split == "test"
    return draw_distinct(problems, config.subset) if config.subset and not is_eval_data else problems


def read_held_out(config: Config, sources: Sequence[Any]) -> dict[str, list[Problem]]:
    named = {}
    for number, source in enumerate(sources, 1):
        name = source_name(source)
        named[f"{name} {number}" if name in named else name] = read(config, source, "test")
    return named


def training_data(config: TrainConfig) -> tuple[list[Problem], dict[str, list[Problem]]]:
    """The problems to train on, and the held-out ones by name."""
    config.eval_data = config.eval_data or ["arithmetic"] * (source_name(config.data) == "arithmetic")
    problems, held_out = read(config, config.data, "train"), read_held_out(config, config.eval_data)
    settle_reward(config, problems, *held_out.values())
    report_overlap(problems, held_out)
    return problems, held_out


def evaluation_data(config: EvalConfig) -> dict[str, list[Problem]]:
    held_out = read_held_out(config, config.data)
    settle_reward(config, *held_out.values())
    return held_out


def one_source(config: Config, source: Any, split: str) -> list[Problem]:
    problems = read(config, source, split)
    settle_reward(config, problems)
    return problems


def inputs(config: TrainConfig) -> list[Any]:
    return [config.data, *config.eval_data]


def settle_reward(config: Config, *data_sets: Sequence[Problem]) -> None:
    """Where no reward is given, the first data set chooses. The problems of one are all of a kind."""
    config.reward = config.reward or [reward_for(data_sets[0][0])]
    check_reward_suits(config.reward, [problems[0] for problems in data_sets])


def check_reward_suits(rewards: Sequence[Any], problems: Sequence[Problem]) -> None:
    for problem in problems:
        if "math" in rewards and reward_for(problem) == "code":
            raise UserError(f"{problem.source} holds code tests, which the math reward cannot use. {_ONE_KIND}")
        if "code" in rewards and reward_for(problem) == "math":
            raise UserError(f"{problem.source} holds no code tests, which the code reward needs. {_ONE_KIND}")
