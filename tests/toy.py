"""A policy with three answers, small enough that every expectation is a sum over all outcomes."""

from itertools import product

import numpy as np

from twogrpo.learning import advantages


class Toy:
    """A few equally likely prompts. A gradient is that of a softmax over features, plus a part for the prompt."""

    def __init__(self, rewards=(1.0, 0.0, 0.0), rates=(0.1, 0.3, 0.5, 0.8)):
        rng, self.rewards = np.random.default_rng(0), rewards
        self.chances = np.array([[rate, (1 - rate) * 0.7, (1 - rate) * 0.3] for rate in rates])
        features = rng.normal(size=(3, 6)) + rng.normal(size=(len(rates), 3, 6))
        self.gradients = features - np.einsum("pa,pad->pd", self.chances, features)[:, None]
        self.gradients += 2 * rng.normal(size=(len(rates), 1, 6))  # what a prompt's answers have in common

    def outcomes(self, prompt, size):
        """Each possible group: its chance, rewards and gradients."""
        for actions in map(list, product(range(3), repeat=size)):
            rewards = [self.rewards[action] for action in actions]
            yield self.chances[prompt, actions].prod(), rewards, self.gradients[prompt, actions]

    def moments(self, prompt, size):
        """E X and E |X|^2 of a group's gradient X."""
        groups = [(chance, np.dot(advantages(r), g) / size) for chance, r, g in self.outcomes(prompt, size)]
        return sum(chance * x for chance, x in groups), sum(chance * x @ x for chance, x in groups)

    def signal_and_variance(self, size):
        means, squares = zip(*(self.moments(prompt, size) for prompt in range(len(self.chances))), strict=True)
        signal = np.square(np.mean(means, 0)).sum()
        return signal, np.mean(squares) - signal

    def contrasts(self, weights):
        """The chances of all (right, wrong) pairs of one prompt, and their two gradients less the means."""
        chances = (np.array(weights)[:, None] * [0.7, 0.3]).ravel() / sum(weights)
        right, wrong = self.gradients[:, [0, 0]].reshape(-1, 6), self.gradients[:, 1:].reshape(-1, 6)
        return chances, right - chances @ right, wrong - chances @ wrong

    def sample(self, prompts, rollouts, seed=0):
        rng = np.random.default_rng(seed)
        kinds = rng.integers(len(self.chances), size=prompts)
        actions = [rng.choice(3, rollouts, p=self.chances[kind]) for kind in kinds]
        rewards = [[self.rewards[action] for action in own] for own in actions]
        return rewards, [self.gradients[kind, own] for kind, own in zip(kinds, actions, strict=True)]
