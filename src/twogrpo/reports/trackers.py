"""Copies of a run's numbers for TensorBoard and Weights & Biases. No problem or completion is sent."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from twogrpo.errors import UserError
from twogrpo.reports.reading import number
from twogrpo.runs.folder import WANDB_ID, read_lines

Log = Callable[[int, dict[str, float]], None]


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if not getattr(find_spec(name), "origin", None):  # a folder of logs by that name has none
            raise UserError(f"Logging to {name} needs its package: pip install {name}.")


def _numbers(line: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in line.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}/{key}")
        elif key != "step" and number(value) is not None:
            yield f"{prefix}/{key}", value


def _of_step(metrics: dict[str, Any]) -> tuple[int, dict[str, float]]:
    return metrics["step"], dict(_numbers(metrics, "train"))


def _of_evaluation(line: dict[str, Any]) -> tuple[int, dict[str, float]]:
    scores = {key: value for key, value in line.items() if key != "labels"}  # labels are the user's data
    return line["step"], dict(_numbers(scores, f"eval/{line['data'].strip('/')}"))


class Trackers:
    """Enter it once the folder is cleared or rewound. `first_step` is the next to be trained: 1 in a new run."""

    def __init__(self, names: Sequence[str], folder: Path, settings: dict[str, Any], first_step: int) -> None:
        self.names, self.folder, self.settings, self.first_step = names, folder, settings, first_step
        self.logs: list[Log] = []

    def __enter__(self) -> Self:
        check_installed(self.names)
        with ExitStack() as stack:
            for name in dict.fromkeys(self.names):
                self.logs.append({"tensorboard": self._tensorboard, "wandb": self._wandb}[name](stack))
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self.stack.__exit__(*error)

    def step(self, metrics: dict[str, Any]) -> None:
        for log in self.logs:
            log(*_of_step(metrics))

    def evaluation(self, line: dict[str, Any]) -> None:
        for log in self.logs:
            log(*_of_evaluation(line))

    def _catch_up(self, log: Log) -> None:
        earlier = [*map(_of_step, read_lines(self.folder / "metrics.jsonl"))]
        earlier += map(_of_evaluation, read_lines(self.folder / "eval.jsonl"))
        for step, numbers in sorted(earlier, key=lambda entry: entry[0]):
            if step < self.first_step:
                log(step, numbers)

    def _tensorboard(self, stack: ExitStack) -> Log:
        """The events are written anew from the run's files, so that none outlives its step."""
        from torch.utils.tensorboard import SummaryWriter

        for old in self.folder.glob("tensorboard/events.out.tfevents.*.twogrpo"):
            old.unlink()
        writer = stack.enter_context(
            SummaryWriter(self.folder / "tensorboard", flush_secs=10, filename_suffix=".twogrpo")
        )

        def log(step: int, numbers: dict[str, float]) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)

        self._catch_up(log)
        return log

    def _wandb(self, stack: ExitStack) -> Log:
        import wandb

        note = self.folder / WANDB_ID
        earlier = note.read_text() if self.first_step > 1 and note.exists() else None
        try:
            run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "twogrpo"),
                name=os.environ.get("WANDB_NAME", str(self.folder)),
                dir=self.folder,
                id=earlier,
                resume="allow" if earlier else None,
                reinit="create_new",  # beside any run of the user's own
                settings=wandb.Settings(console="off", quiet=True),  # warnings may quote the data
            )
        except wandb.Error as error:
            raise UserError(f"Weights & Biases: {error}\nRun `wandb login`, or set WANDB_MODE=offline.") from None
        stack.enter_context(run)
        note.write_text(run.id)
        run.config.update(self.settings, allow_val_change=True)
        run.define_metric("*", step_metric="step")  # its own counter would drop the steps that a resume repeats

        def log(step: int, numbers: dict[str, float]) -> None:
            run.log({"step": step, **numbers})

        if not earlier:
            self._catch_up(log)
        return log
