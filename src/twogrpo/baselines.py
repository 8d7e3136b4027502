"""When `--method fast` compares a rollout with zero, and not with the other one of its pair."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from twogrpo.types import Group


def _kinds(group: Group) -> Counter[str]:
    return Counter("wrong" if r == 0 else "right" if r and math.isclose(r, 1) else "other" for r in group.rewards)


def choose_zero_baselines(groups: Sequence[Group]) -> None:
    """Mark each group whose data set's other rollouts are all right or wrong, and mostly wrong.

    Its own rewards have no say, or they would bias its gradient; but a pair with a missing score never teaches.
    """
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for group in groups:
        totals[group.problem.data_set] += _kinds(group)
    for group in groups:
        others = totals[group.problem.data_set] - _kinds(group)
        group.zero_baseline = others["wrong"] > others["right"] and not others["other"] and None not in group.rewards
