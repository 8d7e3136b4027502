"""When `--method fast` compares a rollout with zero, and not with the other one of its pair."""

from collections import defaultdict
from collections.abc import Sequence

from twogrpo.types import FULL_REWARD, Group


def choose_zero_baselines(groups: Sequence[Group]) -> None:
    """Mark the groups of each data set whose rewards are all right or wrong, and mostly wrong.

    A group's own rewards do not count towards that majority: a baseline that followed them would bias its gradient.
    """
    by_set: defaultdict[str, list[Group]] = defaultdict(list)
    for group in groups:
        if None not in group.rewards:  # a missing score never decides anything
            by_set[group.problem.data_set].append(group)
    for own in by_set.values():
        rewards = [reward or 0.0 for group in own for reward in group.rewards]
        if all(reward == 0 or FULL_REWARD <= reward <= 1 / FULL_REWARD for reward in rewards):
            right = sum(map(bool, rewards))
            for group in own:
                others_right = right - sum(map(bool, group.rewards))
                group.zero_baseline = 2 * others_right < len(rewards) - len(group.rollouts)
