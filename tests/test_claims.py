"""The paper's claims, with our advantage function, on policies whose values are known exactly."""

from itertools import product
from math import comb, sqrt

import numpy as np
import pytest
from pytest import approx
from toy import Toy

from twogrpo.learning import advantages, is_tied
from twogrpo.studies.evaluate import pass_at_k


def binomial(size, p):
    return [(k, comb(size, k) * p**k * (1 - p) ** (size - k)) for k in range(size + 1)]


def test_a_wrong_answer_is_a_control_variate_up_to_twice_the_best_c():
    chances, right, wrong = Toy().contrasts([1, 1, 1, 1])

    def covariance(a, b):
        return chances @ (a * b).sum(1)

    def share_left(c):
        return covariance(right - c * wrong, right - c * wrong) / covariance(right, right)

    best = covariance(right, wrong) / covariance(wrong, wrong)
    assert best > 0
    assert all(share_left(c) < 1 for c in np.linspace(0, 2 * best, 9)[1:-1])
    assert share_left(2 * best) == approx(1) and share_left(2.1 * best) > 1
    assert share_left(best) == approx(1 - best * covariance(right, wrong) / covariance(right, right))


@pytest.mark.parametrize(("x", "p"), list(product([0, 1], [0.1, 0.5, 0.8])))
def test_the_expected_advantage_is_x_minus_p_in_pairs_and_tends_to_the_standardised_one(x, p):
    def expected(size):
        return sum(w * advantages([x] + [1] * k + [0] * (size - 1 - k))[0] for k, w in binomial(size - 1, p))

    assert expected(2) == approx(x - p)
    gaps = [abs(expected(size) - (x - p) / sqrt(p * (1 - p))) for size in (2, 64, 512)]
    assert gaps == sorted(gaps, reverse=True) and gaps[-1] < 0.01


def test_variance_falls_as_one_over_the_batch_only_at_a_fixed_group_size():
    toy = Toy()
    signal, variance = toy.signal_and_variance(2)
    pairs = [(c / 4, np.dot(advantages(r), g) / 2) for prompt in range(4) for c, r, g in toy.outcomes(prompt, 2)]
    for prompts in (2, 3):
        batches = (zip(*batch, strict=True) for batch in product(pairs, repeat=prompts))
        square = sum(np.prod(chances) * np.square(sum(groups) / prompts).sum() for chances, groups in batches)
        assert square - signal == approx(variance / prompts)
    # The same six rollouts as one group: they share their prompt, and their advantages are larger.
    assert toy.signal_and_variance(6)[1] > variance / 3


def test_visits_of_two_explore_as_well_as_one_large_visit_unless_the_policy_gets_worse():
    def found(*rates):
        """By visits of two rollouts at these success rates."""
        runs = product(*(binomial(2, rate) for rate in rates))
        return sum(np.prod([chance for _, chance in run]) for run in runs if any(right for right, _ in run))

    at_once = sum(chance * pass_at_k(8, right, 6) for right, chance in binomial(8, 0.1))
    assert found(0.1, 0.1, 0.1) == approx(at_once)
    assert found(0.1, 0.15, 0.2) > at_once > found(0.1, 0.08, 0.05)


def test_a_two_sample_standardised_mean_is_cauchy_but_the_advantage_is_bounded():
    rewards = np.random.default_rng(0).normal(size=(400_000, 2))
    standardised, shares = rewards.mean(1) / rewards.std(1), np.array([0.01, 0.1, 0.25, 0.75, 0.9, 0.99])
    assert np.quantile(standardised, shares) == approx(np.tan(np.pi * (shares - 0.5)), rel=0.05)
    # No mean: an average of a hundred is spread as widely as one.
    assert np.quantile(standardised.reshape(-1, 100).mean(1), [0.25, 0.75]) == approx([-1, 1], abs=0.12)
    assert np.abs([advantages(pair) for pair in rewards[:1000].tolist()]) == approx(1)


def test_the_discarded_share_is_the_mean_of_each_prompts_tie_chance():
    toy, rates = Toy(), np.array([0.1, 0.3, 0.5, 0.8])
    discarded = sum(chance / 4 for prompt in range(4) for chance, r, _ in toy.outcomes(prompt, 2) if is_tied(r))
    assert discarded == approx(np.mean(rates**2 + (1 - rates) ** 2))
    assert discarded > rates.mean() ** 2 + (1 - rates.mean()) ** 2 > 0.5  # the mean rate understates it
