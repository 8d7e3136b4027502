"""Turns prompts into rollouts."""

from twogrpo.config.sampling import SamplingSettings
from twogrpo.model import Policy
from twogrpo.sampling.engine import Engine
from twogrpo.sampling.interface import Request, Sampler, Sampling
from twogrpo.sampling.plain import PlainSampler
from twogrpo.sampling.vllm_sampler import VllmSampler, check_engine
from twogrpo.types import Budget

__all__ = ["Request", "Sampler", "Sampling", "check_engine", "make_sampler"]


def make_sampler(policy: Policy, budget: Budget, settings: SamplingSettings | None = None) -> Sampler:
    if settings and settings.engine == "vllm":
        return VllmSampler(policy, budget, settings)
    return Engine(policy, budget) if policy.packs else PlainSampler(policy, budget)
