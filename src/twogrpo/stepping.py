"""What GRPO and DPO share in a step: take prompts, make groups of them, learn."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from twogrpo.budget import agree_on, plan_budget
from twogrpo.config import RunConfig
from twogrpo.learning import Learner, Objective
from twogrpo.model import Chat, Policy
from twogrpo.prompt_stream import PromptStream
from twogrpo.types import Group

Metrics = dict[str, Any]


class Stepper(ABC):
    """`config` has been through `defaults.resolve`."""

    stream: PromptStream
    passes = 1  # over a step's groups

    def __init__(self, config: RunConfig, policy: Policy, chat: Chat, objective: Objective, per_update: int) -> None:
        assert config.steps and config.prompts_per_step and config.lr is not None
        self.settings, self.policy, self.chat = config, policy, chat
        self.steps, self.lr, self.per_step, self.per_update = (
            config.steps,
            config.lr,
            config.prompts_per_step,
            per_update,
        )
        self.budget = plan_budget(policy, config, reference=objective.needs_reference)
        self.learner = Learner(
            policy, objective, self.budget, weight_decay=config.weight_decay, max_grad_norm=config.max_grad_norm
        )
        self.steps_done = 0
        self.on_progress: Callable[[int, int], None] = lambda done, total: None

    @abstractmethod
    def _collect(self) -> tuple[list[Group], list[Group], Metrics]:
        """The groups to learn from, all that were sampled, and their metrics."""

    @abstractmethod
    def evaluate(self, name: str, data: Sequence[Any]) -> tuple[Metrics, list[Group]]:
        """The scores on held-out data, and the groups that were sampled for them."""

    def step(self) -> tuple[Metrics, list[Group]]:
        """Returns the step's metrics, and all the groups that it sampled."""
        number, start = self.steps_done + 1, time.perf_counter()
        batch, sampled, described = self._collect()
        sampled_at = time.perf_counter()
        lr = self.lr * min(1.0, number / max(1, self.settings.warmup_steps))
        learned = self.learner.learn(batch, self.per_update, lr, self.passes)
        agree_on(self.budget)
        self.steps_done, end = number, time.perf_counter()
        ours = {"step": number, **learned, "lr": lr, "left_out": len(self.stream.left_out)}
        ours |= {"sample_seconds": sampled_at - start, "learn_seconds": end - sampled_at, "seconds": end - start}
        return {"step": number} | described | ours, sampled

    def resolved_config(self) -> RunConfig:
        """With the sizes in use now, which running out of memory may have lowered."""
        sizes = {name: size for name, size in asdict(self.budget).items() if hasattr(self.settings, name)}
        return self.settings.model_copy(update=sizes)
