"""Means over seeds, with 95% confidence intervals from Student's t."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, stdev
from typing import Any

import numpy as np


@cache
def t_95(degrees: int) -> float:
    """With t = sqrt(degrees) tan(a), the density of a is proportional to cos(a)^(degrees - 1)."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def margin(values: Sequence[float]) -> float | None:
    """Half the width of the interval. One value gives none."""
    return t_95(len(values) - 1) * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def estimate(by_seed: dict[int, float]) -> dict[str, Any]:
    values = list(by_seed.values())
    return {"mean": fmean(values), "margin": margin(values), "by_seed": {str(s): v for s, v in by_seed.items()}}


def share(part: dict[int, float], whole: dict[int, float]) -> dict[str, Any]:
    """A ratio of means over the seeds that both have. The delta method gives the margin."""
    seeds = [seed for seed in part if seed in whole]
    if not seeds or (size := fmean(whole[seed] for seed in seeds)) <= 0:
        return {"mean": None, "margin": None, "seeds": seeds}
    ratio = fmean(part[seed] for seed in seeds) / size
    return {"mean": ratio, "margin": margin([(part[s] - ratio * whole[s]) / size for s in seeds]), "seeds": seeds}
