"""A completion's gradient as a short vector that keeps inner products: a count sketch."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from twogrpo.errors import UserError
from twogrpo.learning.layers import Layers
from twogrpo.learning.logprobs import MicroBatch
from twogrpo.model import Policy

WIDTH = 16381  # a prime, so that a weight matrix's columns spread over all buckets


class GradientSketch:
    """Each parameter's gradient is cut into rows of `width`, which are summed with random signs.

    That happens as soon as the backward pass has made it, so only one parameter's gradient exists at a time.
    `policy` is loaded frozen, without float32 masters.
    """

    def __init__(self, policy: Policy, temperature: float, recompute_above: int, seed: int, width: int = WIDTH) -> None:
        self.policy, self.temperature, self.recompute_above = policy, temperature, recompute_above
        self.layers, self.total = Layers(policy), torch.zeros(width, device=policy.device)
        rng = np.random.default_rng(seed)
        for name, parameter in policy.model.named_parameters():
            if "lora_" in name or not policy.adapter:  # what training would change
                signs = torch.tensor(rng.choice([-1.0, 1.0], parameter.numel() // width + 1)).to(parameter)
                fold = partial(self._fold, signs, int(rng.integers(width)))
                parameter.requires_grad_().register_post_accumulate_grad_hook(fold)

    def _fold(self, signs: Tensor, shift: int, parameter: Tensor) -> None:
        assert parameter.grad is not None
        flat, width, rows = parameter.grad.flatten(), len(self.total), len(signs) - 1
        folded = (signs[None, :rows] @ flat[: rows * width].view(rows, width))[0].float()
        folded[: len(flat) % width] += signs[rows] * flat[rows * width :]
        self.total += folded.roll(shift)  # or all small parameters would share the first buckets
        parameter.grad = None

    def __call__(self, prompt: list[int], completion: list[int]) -> np.ndarray:
        """Of the mean log-probability of the completion's tokens, which is the term that GRPO weights."""
        self.total.zero_()
        with self.layers.learning(recompute=len(prompt) + len(completion) > self.recompute_above):
            MicroBatch(self.policy, [prompt], [completion], self.temperature).backward(lambda own, _: own.sum())
        if not self.total.isfinite().all():
            raise UserError("A gradient was not finite. Use --dtype float32, or --gradient-prompts 0.")
        return (self.total / len(completion)).cpu().numpy()
