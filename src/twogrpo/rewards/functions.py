"""Users' reward functions, written for TRL (a batch a call) or verl (a row a call)."""

import asyncio
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from twogrpo.errors import UserError
from twogrpo.types import Problem, Rollout

Sample = tuple[Problem, Rollout]

TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
VERL_ARGUMENTS = {"data_source", "solution_str", "ground_truth", "extra_info"}


def load_function(spec: str, modules: dict[Path, ModuleType]) -> Callable[..., Any]:
    """Resolve `file.py:function`. A file that is named twice runs once, through `modules`."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(
            f"Unknown reward {spec!r}. Use math, code, exact or json, or name a function of yours as file.py:function."
        )
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"Reward {spec!r}: {path} does not exist. Check the path.")
    if path not in modules:
        module_spec = importlib.util.spec_from_file_location(f"twogrpo_reward_{len(modules)}_{path.stem}", path)
        assert module_spec and module_spec.loader
        modules[path] = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import its neighbours
        with _blame(f"Reward file {file}"):
            module_spec.loader.exec_module(modules[path])
    functions: dict[str, Callable[..., Any]] = {k: v for k, v in vars(modules[path]).items() if callable(v)}
    if name not in functions:
        raise UserError(f"Reward {spec!r}: {file} has no function {name!r}. Choose from {list(functions)}.")
    return functions[name]


class EventLoop:
    """One loop for the whole run, because async clients stay bound to the loop that first used them."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def gather(self, awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
        async def together() -> list[Any]:
            return await asyncio.gather(*awaitables)

        return list(self._outside_any_loop(lambda: self._runner.run(together())))

    def close(self) -> None:
        self._outside_any_loop(self._runner.close)

    @staticmethod
    def _outside_any_loop(action: Callable[[], Any]) -> Any:
        if asyncio._get_running_loop() is None:
            return action()
        with ThreadPoolExecutor(1) as thread:  # a notebook already runs a loop on this thread
            return thread.submit(action).result()


class UserReward:
    def __init__(self, function: Callable[..., Any], name: str, loop: EventLoop) -> None:
        self.name, self._function, self._loop = name, function, loop
        if not callable(function) or inspect.isclass(function):
            raise UserError(f"Reward {function!r} is not a function. Give a function or a callable object.")
        signature = inspect.signature(function)
        parameters = signature.parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._named = {p.name for p in named}
        self._required = {p.name for p in named if p.default is p.empty}
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._per_row = "solution_str" in self._named
        if self._per_row:
            fits = self._required <= VERL_ARGUMENTS
        else:
            takes_batch = self._takes_any and "completion" not in self._required
            fits = takes_batch or bool(self._named & {"completions", "completion_ids"})
        if not fits or any(p.kind is p.POSITIONAL_ONLY for p in named):
            raise UserError(
                f"Reward {name}{signature} cannot be called by keyword in either form. Write it as "
                "(prompts, completions, **columns) or as (data_source, solution_str, ground_truth, extra_info=None)."
            )

    def check(self, problems: Sequence[Problem]) -> None:
        missing = set() if self._per_row else self._required - TRL_ARGUMENTS
        if problems and (absent := sorted(key for key in missing if all(key not in p.columns for p in problems))):
            raise UserError(
                f"Reward {self.name} needs the column {absent[0]!r}, but {problems[0].source} has "
                f"{list(problems[0].columns)}. Rename the argument or the column."
            )

    def score(self, samples: Sequence[Sample], hooks: Mapping[str, Any]) -> list[float | None]:
        """One score a sample. `hooks` holds TRL's `trainer_state`, `log_metric` and `log_extra`."""
        if self._per_row:
            results = self._call(
                [(self._at(problem), _verl_arguments(problem, rollout)) for problem, rollout in samples]
            )
        else:
            self.check([problem for problem, _ in samples])
            results = _plain(self._call([(f"Reward {self.name}", {**_trl_arguments(samples), **hooks})])[0])
            if not isinstance(results, list | tuple) or len(results) != len(samples):
                got = f"{len(results)} scores" if isinstance(results, list | tuple) else f"{results!r:.80}"
                raise UserError(
                    f"Reward {self.name} returned {got} for {len(samples)} completions. Return a list with one each."
                )
        return [
            self._checked(r, problem, hooks["log_metric"]) for r, (problem, _) in zip(results, samples, strict=True)
        ]

    def _at(self, problem: Problem) -> str:
        return f"Reward {self.name}, on row {problem.row} of {problem.source},"

    def _call(self, calls: list[tuple[str, dict[str, Any]]]) -> list[Any]:
        async def finish(label: str, result: Any) -> Any:
            with _blame(label):
                return await result if inspect.isawaitable(result) else result

        results = []
        for label, arguments in calls:
            with _blame(label):
                results.append(
                    self._function(**{k: v for k, v in arguments.items() if self._takes_any or k in self._named})
                )
        if any(map(inspect.isawaitable, results)):
            return self._loop.gather([finish(label, result) for (label, _), result in zip(calls, results, strict=True)])
        return results

    def _checked(self, result: Any, problem: Problem, log_metric: Callable[[str, float], None]) -> float | None:
        if isinstance(result, Mapping) and "score" in result:
            for key, value in result.items():
                if key != "score" and isinstance(_plain(value), Real):
                    log_metric(f"{self.name}/{key}", value)
            result = result["score"]
        result = _plain(result)
        if result is not None and not (isinstance(result, Real) and math.isfinite(result)):
            raise UserError(
                f"{self._at(problem)} returned {result!r:.80}. Return a finite number, or None where it cannot judge."
            )
        return None if result is None else float(result)


def _trl_arguments(samples: Sequence[Sample]) -> dict[str, Any]:
    columns = dict.fromkeys(key for problem, _ in samples for key in problem.columns)
    return {str(key): [problem.columns.get(key) for problem, _ in samples] for key in columns} | {
        "prompts": [problem.prompt for problem, _ in samples],
        "completions": [
            rollout.text if isinstance(problem.prompt, str) else [{"role": "assistant", "content": rollout.text}]
            for problem, rollout in samples
        ],
        "completion_ids": [list(rollout.tokens) for _, rollout in samples],
    }


def _verl_arguments(problem: Problem, rollout: Rollout) -> dict[str, Any]:
    reward_model = problem.columns.get("reward_model")
    truths = reward_model if isinstance(reward_model, Mapping) else problem.columns
    return {
        "data_source": problem.columns.get("data_source", problem.source),
        "solution_str": rollout.text,
        "ground_truth": truths.get("ground_truth", problem.answer),
        "extra_info": dict(problem.columns.get("extra_info") or {}),
    }


def _plain(value: Any) -> Any:
    """NumPy's and torch's arrays and scalars as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


@contextmanager
def _blame(label: str) -> Iterator[None]:
    """Turn an exception in a user's code into a message that says where to look."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]  # the first two are ours
        places = [
            f"{frame.filename}, line {frame.lineno}" for frame in frames if not frame.filename.startswith("<frozen")
        ]
        where = f" (at {' -> '.join(dict.fromkeys([places[0], places[-1]]))})" if places else ""
        raise UserError(f"{label} raised {type(error).__name__}: {error}{where}.") from error
