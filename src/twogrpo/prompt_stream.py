"""Which prompts come next."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from twogrpo.errors import UnusableRow, UserError
from twogrpo.types import Problem

log = logging.getLogger("twogrpo")

SHUFFLE, TRAINING, EVALUATION = range(3)  # keeps their random numbers apart
ROWS_TO_NAME = 5


@dataclass(frozen=True, slots=True)
class Draw:
    problem: Problem
    tokens: list[int]
    key: tuple[int, int, int]  # seed, purpose, and the number of this draw


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng((seed, SHUFFLE, epoch)).permutation(count)


class PromptStream:
    """The problems without end, shuffled anew for each epoch. `position` is its whole state."""

    def __init__(self, problems: Sequence[Problem], encode: Callable[[Problem], list[int]], seed: int) -> None:
        self.problems, self.encode, self.seed = problems, encode, seed
        self.position = 0
        self.left_out: set[int] = set()

    def take(self, count: int) -> list[Draw]:
        draws: list[Draw] = []
        while len(draws) < count:
            epoch, offset = divmod(self.position, len(self.problems))
            index = int(_epoch_order(self.seed, epoch, len(self.problems))[offset])
            problem = self.problems[index]
            try:
                draws.append(Draw(problem, self.encode(problem), (self.seed, TRAINING, self.position)))
            except UnusableRow as error:
                self._leave_out(index, error)
            self.position += 1
        return draws

    def _leave_out(self, index: int, error: UnusableRow) -> None:
        if index not in self.left_out and len(self.left_out) < ROWS_TO_NAME:
            log.warning("%s. It is left out; `left_out` in metrics.jsonl counts such rows.", error)
        self.left_out.add(index)
        if len(self.left_out) == len(self.problems):
            raise UserError(f"No row can be used. For one, {error}.") from error
