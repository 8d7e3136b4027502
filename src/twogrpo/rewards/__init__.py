"""Completions -> rewards: the built-in ones, and users' functions."""

from twogrpo.rewards.extraction import boxed_answer
from twogrpo.rewards.grader import Grader, make_grader
from twogrpo.rewards.literal import literal_answer, normalize_label
from twogrpo.rewards.math_notation import restore_backslashes
from twogrpo.rewards.math_reward import is_plainly_not_math

__all__ = [
    "Grader",
    "boxed_answer",
    "is_plainly_not_math",
    "literal_answer",
    "make_grader",
    "normalize_label",
    "restore_backslashes",
]
