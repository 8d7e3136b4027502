"""Means over prompts, for the sample and for its resamples at once. Any function of them then has an interval."""

import math

import numpy as np

RESAMPLES = 2000

Estimate = dict[str, float | None]  # value, low, high; None where it is undefined or infinite


class Bootstrap:
    """Results are arrays: first the sample's own value, then one for each resample."""

    def __init__(self, count: int) -> None:
        resamples = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        self.weights = np.vstack([np.ones(count), resamples])

    def mean(self, values: np.ndarray | list[float]) -> np.ndarray:
        return np.asarray(self.weights @ values / len(values))

    def product_of_means(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """<E left, E right>, from different prompts only: a prompt's product with itself would add its noise."""
        products, weights = left @ right.T, self.weights
        np.fill_diagonal(products, 0)
        return ratio((weights @ products * weights).sum(1), len(left) ** 2 - np.square(weights).sum(1))


def ratio(above: np.ndarray | float, below: np.ndarray) -> np.ndarray:
    """A denominator that is not positive gives infinity, or NaN under a numerator of 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(above / np.maximum(below, 0))


def estimate(values: np.ndarray) -> Estimate:
    """With a 95% percentile interval."""
    defined = values[1:][~np.isnan(values[1:])]
    low, high = np.quantile(defined, [0.025, 0.975], method="nearest") if len(defined) else (math.nan, math.nan)
    figures = {"value": values[0], "low": low, "high": high}
    return {name: float(figure) if math.isfinite(figure) else None for name, figure in figures.items()}
