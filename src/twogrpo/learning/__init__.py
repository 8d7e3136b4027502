"""Turns graded groups into weight updates."""

from twogrpo.learning.learner import Learner
from twogrpo.learning.losses import Objective
from twogrpo.objective import advantages, is_tied

__all__ = ["Learner", "Objective", "advantages", "is_tied"]
