"""The advantages and losses of GRPO and DPO, as pure functions that any training loop can use."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor

__all__ = ["advantages", "clipped_loss", "dpo_loss", "is_tied", "kl_penalty", "token_weights"]

MAX_LOG_RATIO = 20.0
Averaging = Literal["completion", "batch", "constant"]


def is_tied(rewards: Sequence[float | None], margin: float = 0.0) -> bool:
    """Whether a group has nothing to contrast: its rewards lie within `margin`, rounding aside."""
    judged = [reward for reward in rewards if reward is not None]
    if not judged:
        return True
    reach = min(judged) + margin
    return max(judged) <= reach or math.isclose(reach, max(judged), rel_tol=1e-9, abs_tol=1e-12)


def advantages(rewards: Sequence[float | None], margin: float = 0.0, divide_by_std: bool = True) -> list[float]:
    """(reward - mean) / population std within one group. An unjudged rollout gets 0, as does a tied group."""
    if is_tied(rewards, margin):
        return [0.0] * len(rewards)
    judged = [reward for reward in rewards if reward is not None]
    mean = fmean(judged)
    std = math.dist(judged, [mean] * len(judged)) / math.sqrt(len(judged)) if divide_by_std else 1.0
    return [0.0 if reward is None else (reward - mean) / std for reward in rewards]


def token_weights(lengths: Sequence[int], averaging: Averaging = "completion", constant: int = 4096) -> list[float]:
    """For each completion, the weight of each of its tokens. Pass all of an update's completions, tied ones too."""
    match averaging:
        case "completion":
            return [1 / (len(lengths) * length) for length in lengths]
        case "batch":
            return [1 / sum(lengths)] * len(lengths)
        case "constant":
            return [1 / (len(lengths) * constant)] * len(lengths)


def clipped_loss(
    logprobs: Tensor, sampled_logprobs: Tensor, advantages: Tensor, clip_low: float = 0.2, clip_high: float = 0.28
) -> Tensor:
    """GRPO's clipped objective, negated. All tensors are [tokens]."""
    ratio = (logprobs - sampled_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) that is never negative. All tensors are [tokens]."""
    log_ratio = (reference_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def dpo_loss(chosen_log_ratios: Tensor, rejected_log_ratios: Tensor, beta: float = 0.1) -> Tensor:
    """A log-ratio is log(policy / reference), summed over a completion's tokens. All tensors are [pairs]."""
    return -torch.nn.functional.logsigmoid(beta * (chosen_log_ratios - rejected_log_ratios))
