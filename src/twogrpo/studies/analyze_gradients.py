"""Covariance and variance of gradients, as traces, from a few gradients a prompt.

A group's gradient is X = 1/G sum_i A_i g_i. Its advantages sum to 0, so both X and |X|^2 are sums over pairs of
rollouts, of terms in g_i - g_j. A few pairs, each divided by its chance of being picked, estimate those sums without
bias, for any rewards and every G at once.
"""

import random
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import combinations
from math import comb, prod
from statistics import fmean
from typing import Any

import numpy as np

from twogrpo.defaults import ROLLOUTS_PER_UPDATE
from twogrpo.learning import advantages, is_tied
from twogrpo.studies.analyze_rewards import Rewards, group_sizes
from twogrpo.studies.bootstrap import Bootstrap, estimate, ratio

Gradients = Mapping[int, np.ndarray]  # of one prompt, by rollout

PICKED = 2  # of the better rollouts, and of the worse
PAIRS = 4  # of the second half, for the observed variance; most tie and need no gradient
FEWEST = 4  # prompts with a contrast, or batches, that make a variance
SUBSETS = 2000  # beyond this many, a sample of them stands for all


def _sides(rewards: Rewards) -> tuple[list[int], list[int]]:
    """The first half's rollouts above its mean reward, and the others. With 0/1 rewards: right and wrong."""
    first = rewards[: len(rewards) // 2]
    judged = [] if is_tied(first) else [(i, a) for i, a in enumerate(advantages(first)) if first[i] is not None]
    return [i for i, a in judged if a > 0], [i for i, a in judged if a <= 0]


def _held_out_pairs(rewards: Rewards) -> list[dict[int, float]]:
    """Each as its rollouts' advantages, where they have any."""
    starts = range(len(rewards) // 2, len(rewards) - 1, 2)[:PAIRS]
    return [{i: a for i, a in enumerate(advantages(rewards[start : start + 2]), start) if a} for start in starts]


def rollouts_needed(rewards: Rewards) -> list[int]:
    better, worse = _sides(rewards)
    return better[:PICKED] + worse[:PICKED] + [i for pair in _held_out_pairs(rewards) for i in pair]


def enough_contrasts(rewards: Sequence[Rewards]) -> bool:
    return sum(bool(_sides(own)[0]) for own in rewards) >= FEWEST


@lru_cache(maxsize=4096)
def _mean_product(members: tuple[float, ...], others: tuple[float | None, ...], size: int) -> float:
    """Of the members' advantages, over the groups that they can form with the others."""
    missing, rng = size - len(members), random.Random(0)
    few = comb(len(others), missing) <= SUBSETS
    fills = combinations(others, missing) if few else (rng.sample(others, missing) for _ in range(SUBSETS))
    return fmean(prod(advantages([*members, *fill])[: len(members)]) for fill in fills)


def group_moments(rewards: Rewards, gradients: Gradients, size: int) -> tuple[np.ndarray | float, float]:
    """Unbiased estimates of E X and E |X|^2 for one prompt."""
    (better, worse), half = _sides(rewards), len(rewards) // 2

    def mean_product(*members: int) -> float:
        others = sorted((rewards[i] for i in range(half) if i not in members), key=str)  # sorted for the cache
        return _mean_product(tuple(rewards[i] for i in members), tuple(others), size)

    mean: np.ndarray | float = 0.0
    square = 0.0
    for i, j in combinations(better[:PICKED] + worse[:PICKED], 2):
        counts = [(len(side), (i in side) + (j in side)) for side in (better, worse)]
        stands_for = prod(comb(count, taken) / comb(min(count, PICKED), taken) for count, taken in counts)
        difference = gradients[i] - gradients[j]
        mean = mean + stands_for * (mean_product(i) - mean_product(j)) / (half * len(better + worse)) * difference
        together = comb(size, 2) / comb(half, 2)
        square -= stands_for * together * mean_product(i, j) / size**2 * float(difference @ difference)
    return mean, square


def gradient_statistics(rewards: Sequence[Rewards], gradients: Sequence[Gradients]) -> dict[str, Any]:
    """`gradients` holds `rollouts_needed` of each prompt, and there are `enough_contrasts`."""
    half, over_prompts = len(rewards[0]) // 2, Bootstrap(len(rewards))
    zero = np.zeros(len(next(g for own in gradients for g in own.values())))
    variance, noise, by_size = {}, {}, []
    for size in group_sizes(half):
        means, squares = zip(*(group_moments(r, g, size) for r, g in zip(rewards, gradients, strict=True)), strict=True)
        stacked = np.array([zero + mean for mean in means])
        signal = over_prompts.product_of_means(stacked, stacked)
        variance[size] = (over_prompts.mean(np.array(squares)) - signal) * size / ROLLOUTS_PER_UPDATE
        noise[size] = ratio(variance[size], signal)  # advantages grow with G, so variances alone do not compare
        figures = {"variance": variance[size], "signal": signal, "noise": noise[size]}
        figures["noise_against_pairs"] = ratio(noise[size], noise[2])
        by_size.append({"group_size": size, **{name: estimate(values) for name, values in figures.items()}})

    held_out = list(zip(map(_held_out_pairs, rewards), gradients, strict=True))
    pairs = np.array([[sum((a * g[i] / 2 for i, a in pair.items()), zero) for pair in own] for own, g in held_out])
    by_batch = []
    for prompts in (2**power for power in range((len(pairs) // FEWEST).bit_length())):
        batches = pairs[: len(pairs) // prompts * prompts].reshape(-1, prompts, *pairs.shape[1:]).mean(1)
        over = Bootstrap(len(batches))
        visits = batches.swapaxes(0, 1)  # a batch has one pair of each of its prompts
        observed = np.mean([over.mean(np.square(v).sum(1)) - over.product_of_means(v, v) for v in visits], 0)
        predicted = variance[2] * ROLLOUTS_PER_UPDATE / (2 * prompts)
        by_batch.append({"rollouts": 2 * prompts, "predicted": estimate(predicted), "observed": estimate(observed)})
    return {
        "prompts": len(rewards),
        "completions": sum(map(len, gradients)),
        "useful_pairs": sum(bool(pair) for own, _ in held_out for pair in own),
        "control_variate": _control_variate(rewards, gradients),
        "rollouts_per_update": ROLLOUTS_PER_UPDATE,
        "group_sizes": by_size,
        "batch_sizes": by_batch,
    }


def _control_variate(rewards: Sequence[Rewards], gradients: Sequence[Gradients]) -> dict[str, Any]:
    """Over the prompts that have both kinds of rollout, which count equally."""
    mixed = [(sides, own) for sides, own in zip(map(_sides, rewards), gradients, strict=True) if sides[0]]
    over_prompts, means, variances = Bootstrap(len(mixed)), [], []
    for side in (0, 1):
        picked = [np.array([own[i] for i in sides[side][:PICKED]], dtype=float) for sides, own in mixed]
        means.append(np.array([own.mean(0) for own in picked]))
        squares = over_prompts.mean([np.square(own).sum(1).mean() for own in picked])
        variances.append(squares - over_prompts.product_of_means(means[-1], means[-1]))
    (better, worse), centre = means, over_prompts.product_of_means(*means)
    same = over_prompts.mean((better * worse).sum(1)) - centre
    figures = {
        "covariance": same,
        "shuffled_covariance": over_prompts.mean((better * np.roll(worse, 1, axis=0)).sum(1)) - centre,
        "variance_right": variances[0],
        "variance_wrong": variances[1],
        "best_c": ratio(same, variances[1]),
        "removed_at_best_c": ratio(same**2, variances[0] * variances[1]),
        "removed_at_c_1": ratio(2 * same - variances[1], variances[0]),
    }
    return {"prompts": len(mixed), **{name: estimate(values) for name, values in figures.items()}}
