"""GRPO, its N-against-M form and DPO are one contrastive gradient, with other weights."""

import math

import pytest
import torch

from twogrpo.objective import advantages, clipped_loss, dpo_loss, is_tied, token_weights

LENGTHS = [3, 1, 4, 2, 5]


def toy_policy(count):
    """Logits, and the log-probabilities of some completions under them."""
    torch.manual_seed(count)
    logits = torch.randn(max(LENGTHS), 7, dtype=torch.float64, requires_grad=True)
    table = logits.log_softmax(-1)
    return logits, [table[torch.arange(length), torch.randint(7, (length,))] for length in LENGTHS[:count]]


def gradient(value, logits):
    return torch.autograd.grad(value, logits, retain_graph=True)[0]


def grpo_objective(logprobs, sampled, rewards):
    weights = token_weights(list(map(len, logprobs)))
    terms = zip(logprobs, sampled, advantages(rewards), weights, strict=True)
    return -sum(weight * clipped_loss(new, old, torch.full_like(new, a)).sum() for new, old, a, weight in terms)


def contrast(values, rewards):
    right, wrong = ([value for value, r in zip(values, rewards, strict=True) if r == side] for side in (1, 0))
    p = len(right) / len(rewards)
    return math.sqrt(p * (1 - p)) * (sum(right) / len(right) - sum(wrong) / len(wrong))


@pytest.mark.parametrize("rewards", [[1, 0], [0, 1, 0, 0], [1, 1, 0, 1, 0]])
@pytest.mark.parametrize("drift", [0.0, 0.4], ids=["on-policy", "off-policy"])
def test_the_clipped_objective_is_an_n_against_m_contrast(rewards, drift):
    logits, logprobs = toy_policy(len(rewards))
    sampled = [own.detach() + drift * torch.tensor([-1.0, 0.2, 1.0, -0.3, 2.0])[: len(own)] for own in logprobs]
    ratios = [(new - old).exp() for new, old in zip(logprobs, sampled, strict=True)]
    clipped = [rho.clamp(max=1.28) if r else rho.clamp(min=0.8) for rho, r in zip(ratios, rewards, strict=True)]
    ours, n_against_m = grpo_objective(logprobs, sampled, rewards), contrast([c.mean() for c in clipped], rewards)
    torch.testing.assert_close(ours, n_against_m)

    # Raise the right completions' tokens and lower the others, each by its ratio unless that is clipped.
    slopes = [(rho * (rho == c)).detach() for rho, c in zip(ratios, clipped, strict=True)]
    assert any((slope == 0).any() for slope in slopes) == bool(drift)
    expected = contrast([gradient((s * own).mean(), logits) for s, own in zip(slopes, logprobs, strict=True)], rewards)
    torch.testing.assert_close(gradient(ours, logits), expected)
    torch.testing.assert_close(gradient(n_against_m, logits), expected)


@pytest.mark.parametrize("beta", [0.1, 2.0])
def test_dpo_is_the_one_against_one_contrast(beta):
    logits, (chosen, rejected) = toy_policy(2)
    ratios = chosen.sum() + 4.0, rejected.sum() + 1.5
    weight = beta * torch.sigmoid(beta * ratios[1] - beta * ratios[0]).item()
    expected = weight * (gradient(chosen.sum(), logits) - gradient(rejected.sum(), logits))
    torch.testing.assert_close(gradient(-dpo_loss(*ratios, beta), logits), expected)


def test_a_margin_ties_small_gaps_and_unscaled_advantages_keep_them_small():
    assert advantages([0.5, 0.501]) == pytest.approx([-1, 1])
    assert advantages([0.5, 0.501], margin=0.01) == [0, 0]
    assert advantages([0.5, 0.501], divide_by_std=False) == pytest.approx([-0.0005, 0.0005])
    assert is_tied([0.7, 0.8], margin=0.1) and not is_tied([0.7, 0.81], margin=0.1)
