"""Completions -> rewards: the built-in math and code rewards, and users' functions."""

from twogrpo.rewards.extraction import boxed_answer
from twogrpo.rewards.grader import Grader, make_grader
from twogrpo.rewards.math_notation import restore_backslashes

__all__ = ["Grader", "boxed_answer", "make_grader", "restore_backslashes"]
