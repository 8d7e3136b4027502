"""Run every reward on a step's rollouts, and combine their scores."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from types import ModuleType, SimpleNamespace
from typing import Any, Self

from twogrpo.config.rewards import GradingSettings
from twogrpo.errors import UserError
from twogrpo.rewards.code_reward import CodeReward
from twogrpo.rewards.functions import EventLoop, Sample, UserReward, load_function
from twogrpo.rewards.math_reward import MathReward
from twogrpo.rewards.sandbox.limits import Outcome
from twogrpo.types import Group, Problem, Rollout

BUILT_IN: dict[str, type[MathReward | CodeReward]] = {"math": MathReward, "code": CodeReward}


class Grader:
    """Rewards by name ("math", "code", "file.py:function") or as callables. Close it, or use it in `with`."""

    def __init__(self, rewards: Sequence[str | Callable[..., Any]], weights: Sequence[float] | None = None) -> None:
        weights = [1.0] * len(rewards) if weights is None else weights
        if not rewards:
            raise UserError("No reward is given. Use --reward math, --reward code or --reward file.py:function.")
        if len(weights) != len(rewards):
            raise UserError(f"--reward-weights has {len(weights)} values for {len(rewards)} rewards. Give one each.")
        if not all(map(math.isfinite, weights)) or not any(weights):
            raise UserError(f"--reward-weights is {list(weights)}. Give finite numbers, not all of them 0.")
        self.names = _unique_names(rewards)
        kinds = [kind for kind in BUILT_IN if kind in rewards]
        if len(kinds) > 1:
            raise UserError("--reward has both math and code, but a row holds an answer or tests. Choose one.")
        self.needs_answer = bool(kinds)
        self._kind = kinds[0] if kinds else None
        self._weights = dict(zip(self.names, weights, strict=True))
        self._loop = EventLoop()
        self._built_in_names = [name for name, reward in zip(self.names, rewards, strict=True) if reward in kinds]
        modules: dict[Path, ModuleType] = {}
        self._functions = [
            UserReward(load_function(reward, modules) if isinstance(reward, str) else reward, name, self._loop)
            for name, reward in zip(self.names, rewards, strict=True)
            if reward not in kinds
        ]
        self._built_in = BUILT_IN[kinds[0]]() if kinds else None  # last, so that a mistake above leaves no process

    def check(self, problems: Sequence[Problem]) -> None:
        """Fail now, not after the first sampling step, if a function needs a column that the data lacks."""
        for function in self._functions:
            function.check(problems)

    def grade(self, groups: Iterable[Group], *, step: int = 0, max_steps: int = 0) -> dict[str, float]:
        """Fill in every rollout's `scores` and `reward`, and return metrics. `groups` may still be being sampled."""
        arrived: list[Group] = []
        verdicts: list[Future[Any]] = []
        for group in groups:
            arrived.append(group)
            if self._built_in:
                verdicts += [self._built_in.submit(group.problem, rollout) for rollout in group.rollouts]
        samples = [(group.problem, rollout) for group in arrived for rollout in group.rollouts]
        if not samples:
            return {}

        scores, metrics = self._run_functions(samples, SimpleNamespace(global_step=step, max_steps=max_steps))
        if self._built_in:
            results = [verdict.result() for verdict in verdicts]
            metrics[f"{self._kind}_timeouts"] = sum(result is None or result is Outcome.TIMED_OUT for result in results)
            scores |= {name: list(map(_score, results)) for name in self._built_in_names}
        for index, (_, rollout) in enumerate(samples):
            rollout.scores = {name: scores[name][index] for name in self.names}
        for group in arrived:
            _combine(group.rollouts, self._weights)

        for name in self.names:
            given = [score for score in scores[name] if score is not None]
            if given and len(self.names) > 1:
                metrics[f"reward/{name}"] = fmean(given)
            if name not in self._built_in_names or self._kind == "code":
                metrics[f"missing/{name}"] = len(samples) - len(given)
        return metrics

    def _run_functions(
        self, samples: Sequence[Sample], state: SimpleNamespace
    ) -> tuple[dict[str, list[float | None]], dict[str, float]]:
        logged: defaultdict[str, list[float]] = defaultdict(list)

        def log_metric(name: str, value: float) -> None:
            logged[name].append(float(value))

        def log_extra(column: str, values: Iterable[Any]) -> None:
            for (_, rollout), value in zip(samples, values, strict=True):
                rollout.extras[column] = value

        hooks = {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}
        scores = {function.name: function.score(samples, hooks) for function in self._functions}
        return scores, {name: fmean(values) for name, values in logged.items()}

    def close(self) -> None:
        if self._built_in:
            self._built_in.close()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def make_grader(config: GradingSettings, *data_sets: Sequence[Problem]) -> Grader:
    """The grader that a config describes, checked against the data."""
    with ExitStack() as stack:
        grader = stack.enter_context(Grader(config.reward, config.reward_weights))
        for problems in data_sets:
            grader.check(problems)
        stack.pop_all()
    return grader


def _score(verdict: bool | Outcome | None) -> float | None:
    return None if verdict is Outcome.UNTESTED else float(verdict is True or verdict is Outcome.PASSED)


def _combine(rollouts: Sequence[Rollout], weights: Mapping[str, float]) -> None:
    """Set each reward to the weighted sum, such that a missing score favours nobody.

    A function that judged only one of several rollouts compares nothing, and drops out. In the others, a gap takes
    the mean of the function's scores in the group, which adds nothing to that rollout's advantage.
    """
    given = {
        name: [score for rollout in rollouts if (score := rollout.scores[name]) is not None]
        for name, weight in weights.items()
        if weight
    }
    judged = sum(any(rollout.scores[name] is not None for name in given) for rollout in rollouts)
    means = {name: fmean(scores) for name, scores in given.items() if len(scores) >= (2 if judged > 1 else 1)}
    for rollout in rollouts:
        own = {name: score for name in means if (score := rollout.scores[name]) is not None}
        rollout.reward = sum(weights[name] * score for name, score in (means | own).items()) if own else None


def _unique_names(rewards: Sequence[str | Callable[..., Any]]) -> list[str]:
    names: list[str] = []
    for reward in rewards:
        if isinstance(reward, str):
            stem = reward.rpartition(":")[2]
        else:
            function = getattr(reward, "func", reward)  # functools.partial has no name of its own
            stem = getattr(function, "__name__", type(function).__name__)
        name, count = stem, 1
        while name in names:
            count += 1
            name = f"{stem}_{count}"
        names.append(name)
    return names
