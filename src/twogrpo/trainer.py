"""One step of GRPO: sample, grade, learn."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from twogrpo.budget import plan_budget
from twogrpo.config import TrainConfig
from twogrpo.learning import Learner, Objective, is_tied
from twogrpo.model import Chat, Policy
from twogrpo.prompt_stream import Draw, PromptStream
from twogrpo.rewards import Grader
from twogrpo.rollouts import GroupSampler, resample, rewards_of
from twogrpo.sampling import Sampling
from twogrpo.sources import data_weights
from twogrpo.types import FULL_REWARD, Group, Problem


class Trainer:
    """`config` has been through `defaults.resolve`."""

    def __init__(
        self, config: TrainConfig, policy: Policy, chat: Chat, grader: Grader, problems: Sequence[Problem]
    ) -> None:
        assert config.max_new_tokens and config.steps and config.lr is not None
        assert config.prompts_per_step and config.prompts_per_update
        self.config, self.policy, self.steps, self.lr = config, policy, config.steps, config.lr
        self.per_step, self.per_update = config.prompts_per_step, config.prompts_per_update
        self.budget = plan_budget(policy, config, reference=bool(config.kl))
        objective = Objective(
            config.clip_low, config.clip_high, config.kl, config.temperature, config.averaging, config.max_new_tokens
        )
        self.learner = Learner(
            policy, objective, self.budget, weight_decay=config.weight_decay, max_grad_norm=config.max_grad_norm
        )
        self.sampler = GroupSampler(policy, chat, grader, self.budget, config)
        self.stream = PromptStream(problems, self.sampler.encode, config.seed, data_weights(config))
        self.steps_done = 0
        self.between_steps = True  # false while the weights may hold a part of a step

    def step(self) -> tuple[dict[str, Any], list[Group]]:
        """Returns the step's metrics, and all the groups that it sampled."""
        config, number, position = self.config, self.steps_done + 1, self.stream.position
        sampling = Sampling(temperature=config.temperature)
        grader_metrics: dict[str, list[float]] = defaultdict(list)

        def sample(draws: list[Draw]) -> list[Group]:
            groups, metrics = self.sampler.sample(draws, config.group_size, sampling, self.steps_done, self.steps)
            for name, value in metrics.items():
                grader_metrics[name].append(value)
            return groups

        start = time.perf_counter()
        try:
            if config.resample:
                batch, sampled = resample(self.stream, sample, self.per_step, config.resample_cap * self.per_step)
            else:
                batch = sampled = sample(self.stream.take(self.per_step))
        except BaseException:
            self.stream.position = position  # the step never began
            raise
        sampled_at = time.perf_counter()

        self.between_steps = False
        lr = self.lr * min(1.0, number / max(1, config.warmup_steps))
        learned = self.learner.learn(batch, self.per_update, lr)
        self.steps_done = number
        end = time.perf_counter()

        metrics = {"step": number, **_describe(sampled), **learned, "lr": lr, "left_out": len(self.stream.left_out)}
        timing = {"sample_seconds": sampled_at - start, "learn_seconds": end - sampled_at, "seconds": end - start}
        metrics |= timing
        for name, rounds in grader_metrics.items():  # the grader's counts are ints, and its means floats
            metrics.setdefault(name, sum(rounds) if isinstance(rounds[0], int) else fmean(rounds))
        return metrics, sampled

    def resolved_config(self) -> TrainConfig:
        """With the sizes in use now, which running out of memory may have lowered."""
        return self.config.model_copy(update=asdict(self.budget))


def _describe(groups: list[Group]) -> dict[str, float | None]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    tied = [rewards_of(group) for group in groups if is_tied(rewards_of(group))]
    tied_at = [group[0] for group in tied if group[0] is not None and None not in group]
    return {
        "reward": fmean(rewards) if rewards else None,
        "rollouts": len(rollouts),
        "completion_tokens": sum(len(rollout.tokens) for rollout in rollouts),
        "cut_off_share": fmean(rollout.finish == "length" for rollout in rollouts),
        "tied_share": len(tied) / len(groups),
        "all_right_share": sum(reward >= FULL_REWARD for reward in tied_at) / len(groups),
        "all_wrong_share": sum(reward <= 0 for reward in tied_at) / len(groups),
    }
