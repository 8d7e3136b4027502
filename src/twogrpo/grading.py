"""Rewards for completions that a file already holds."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from twogrpo import sources
from twogrpo.config import GradeConfig
from twogrpo.errors import UserError
from twogrpo.problems import (
    NO_IMAGES,
    Reading,
    advice_on_answers,
    cell,
    is_content,
    is_missing,
    read_problems,
    reward_for,
    row_numbers,
    text_of,
)
from twogrpo.rewards import Grader
from twogrpo.types import Group, Problem, Rollout

log = logging.getLogger("twogrpo")


def grade_rows(config: GradeConfig) -> list[dict[str, Any]]:
    reading = Reading(**sources.reading(config), image_column=NO_IMAGES)
    problems, unit = read_problems(config.data, "test", reading)
    groups = [Group(problem, [], _rollouts(problem, config.completion_column, unit)) for problem in problems]
    first = problems[0]
    if not any(group.rollouts for group in groups):
        raise UserError(
            f"{first.source}: nothing to grade under {config.completion_column!r}. The first row has "
            f"{list(first.columns)}. Name the right column with --completion-column."
        )
    # Where no reward is given, each row gets the built-in one that suits it.
    suited: defaultdict[str | None, list[Group]] = defaultdict(list)
    for group in groups:
        suited[reward_for(group.problem) if reading.needs_answer else "any"].append(group)
    usable = [kind for kind in suited if kind and (kind in ("any", *config.reward) or not config.reward)]
    if not usable:
        sources.check_reward_suits(config.reward, problems)
        raise UserError(f"{first.source}: no row has a usable answer. {advice_on_answers(first, reading)}")
    for name in usable:
        with Grader(config.reward or [name], config.reward_weights, settings=config) as grader:
            if not config.reward or name == "any":
                grader.check([group.problem for group in suited[name]])
            grader.grade(group for group in suited[name] if group.rollouts)

    unjudged: defaultdict[str, list[Problem]] = defaultdict(list)
    for kind, part in suited.items():
        cause = "no score from the reward" if kind in usable else "no usable answer or tests"
        for group in part:
            if not group.rollouts or group.rollouts[0].reward is None:
                unjudged["no completion" if kind in usable and not group.rollouts else cause].append(group.problem)
    for cause, rows in unjudged.items():
        where = row_numbers(rows, unit)
        log.warning("%s: %s in %d rows (%s). Their reward is null.", rows[0].source, cause, len(rows), where)
    return [_line(group) for group in groups]


def _rollouts(problem: Problem, column: str, unit: str) -> list[Rollout]:
    """The row's completion, if it has one. An empty one counts, and is wrong."""
    value = cell(problem.columns, column, unless=is_missing)
    if value is None:
        return []
    cut_off = problem.columns.get("finish_reason") == "length"
    return [Rollout([], [], "length" if cut_off else "stop", _text(value, f"{problem.source}, {unit} {problem.row}"))]


def _text(value: Any, where: str) -> str:
    if isinstance(value, str | int | float):
        return str(value)
    messages = value if isinstance(value, list) else [value]
    if all(isinstance(message, Mapping) and "content" in message for message in messages):
        replies = [message["content"] for message in messages if message.get("role", "assistant") == "assistant"]
        reply = replies[-1] or "" if replies else ""
        if is_content(reply):
            return text_of(reply)
    raise UserError(f"{where}: the completion is {value!r:.80}. Make it text or messages, one completion to a row.")


def _line(group: Group) -> dict[str, Any]:
    rollout = group.rollouts[0] if group.rollouts else Rollout([], [], "stop")
    scores = {"scores": rollout.scores} if len(rollout.scores) > 1 else {}
    return {"row": group.problem.row, "reward": rollout.reward, **scores}
