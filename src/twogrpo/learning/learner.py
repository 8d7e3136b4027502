"""Optimiser updates from graded groups. Only rollouts that have a gradient go through the model."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from twogrpo.errors import UserError
from twogrpo.hardware import is_out_of_memory, release_memory
from twogrpo.learning.layers import Layers
from twogrpo.learning.logprobs import MicroBatch, split_into_micro_batches
from twogrpo.learning.losses import Loss, Objective, Sums, Unit, means, metric_names, units_to_learn
from twogrpo.model import Policy
from twogrpo.types import Budget, Group

log = logging.getLogger("twogrpo")


@dataclass(frozen=True)
class Update:
    """What one update measured. The means are over what went through the model."""

    tokens: int  # in its packs, prompts included
    scored_tokens: int  # of its completions
    means: dict[str, float]
    grad_norm: float


class Learner:
    def __init__(
        self,
        policy: Policy,
        objective: Objective,
        budget: Budget,
        *,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        self.policy, self.objective, self.budget, self.max_grad_norm = policy, objective, budget, max_grad_norm
        self.layers = Layers(policy)
        self.optimizer = torch.optim.AdamW(policy.masters.values(), weight_decay=weight_decay, fused=True)
        # The reference is the model as it starts. Under LoRA that is a copy of the adapter alone.
        self.reference = {name: p.detach().clone() for name, p in policy.trained.items() if objective.needs_reference}
        self.before_step: Callable[[], None] = lambda: None  # called when the weights are about to change
        self.loss_scale = 2.0**16 if policy.dtype == torch.float16 else 1.0

    def learn(self, groups: Sequence[Group], groups_per_update: int, lr: float) -> dict[str, float | None]:
        """One sampling step's updates, and their metrics."""
        batches = (groups[start : start + groups_per_update] for start in range(0, len(groups), groups_per_update))
        updates = [update for batch in batches if (update := self._update(batch, lr))]
        applied = [update for update in updates if math.isfinite(update.grad_norm)]
        metrics = {
            "logprob_gap": applied[0].means.get("logprob_gap") if applied else None,  # later ones are off policy
            "grad_norm": fmean(update.grad_norm for update in applied) if applied else 0.0,
            "updates": len(applied),
            "learned_tokens": sum(update.tokens for update in updates),
            "scored_tokens": sum(update.scored_tokens for update in updates),
        }
        for name in metric_names(self.objective):
            metrics[name] = fmean(update.means[name] for update in applied) if applied else None
        return metrics

    def _update(self, groups: Sequence[Group], lr: float) -> Update | None:
        loss_scale = self.loss_scale
        update = self.compute_gradient(groups)
        if update is None:
            return None  # not even momentum or decay
        if math.isfinite(update.grad_norm):
            self.before_step()
            self.optimizer.param_groups[0]["lr"] = lr
            if (divisor := self.loss_scale * max(1.0, update.grad_norm / self.max_grad_norm)) != 1:
                torch._foreach_div_(self._gradients(), divisor)
            self.optimizer.step()
            self.policy.refresh()
        else:
            self.loss_scale = loss_scale  # lowering it did not help, and would starve later updates
            log.warning("An update's gradient was not finite, so it was skipped.")
        self.optimizer.zero_grad()
        return update

    def compute_gradient(self, groups: Sequence[Group]) -> Update | None:
        """Leave one update's gradient, times `loss_scale`, on the masters. None if no rollout has a gradient."""
        units = units_to_learn(groups, self.objective)
        while units:
            self.policy.model.zero_grad()
            self.optimizer.zero_grad()
            try:
                update = self._accumulate(units)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._shrink(error)
            else:
                if math.isfinite(update.grad_norm) or self.loss_scale == 1:
                    return update
                self.loss_scale /= 2
            release_memory(self.policy.device)
        return None

    def _gradients(self) -> list[Tensor]:
        return [master.grad for master in self.policy.masters.values() if master.grad is not None]

    def _losses(self, units: list[Unit]) -> Iterator[Loss]:
        policy, temperature = self.policy, self.objective.temperature
        sequences = [unit[0].prompt + [token for sample in unit for token in sample.rollout.tokens] for unit in units]
        for indices in split_into_micro_batches(policy, sequences, self.budget.micro_batch_tokens):
            samples = [sample for index in indices for sample in units[index]]
            batch = MicroBatch(policy, [s.prompt for s in samples], [s.rollout.tokens for s in samples], temperature)
            reference = None
            if self.reference:
                with policy.using(self.reference), self.layers.learning(recompute=False):
                    reference = batch.logprobs()
            yield Loss(self.objective, samples, batch, reference)

    def _accumulate(self, units: list[Unit]) -> Update:
        sums, tokens = [], 0
        for loss in self._losses(units):
            tokens += (size := len(loss.batch.pack.tokens))
            with self.layers.learning(recompute=size > self.budget.recompute_above):
                sums.append(loss.backward(self.loss_scale))
        scored = sum(len(sample.rollout.tokens) for unit in units for sample in unit)
        norm = torch.nn.utils.get_total_norm(self._gradients()).item() / self.loss_scale
        return Update(tokens, scored, means(_total(sums), units), norm)

    def measure(self, groups: Sequence[Group]) -> dict[str, float]:
        """The means that an update would report, without a gradient."""
        units, sums = units_to_learn(groups, self.objective), []
        for loss in self._losses(units):
            with self.layers.learning(recompute=False):
                sums.append(loss.sums(loss.batch.logprobs()))
        return means(_total(sums), units)

    def _shrink(self, error: Exception) -> None:
        budget = self.budget
        if budget.micro_batch_tokens == 1:
            raise UserError(
                "Out of memory while learning from a single rollout. Lower --max-new-tokens, or use --lora-rank."
            ) from error
        budget.micro_batch_tokens //= 2
        budget.recompute_above = min(budget.recompute_above // 2, budget.micro_batch_tokens)
        log.warning(
            "Out of memory while learning; going on with micro-batches of %d tokens.", budget.micro_batch_tokens
        )


def _total(sums: list[Sums]) -> dict[str, float]:
    return {name: torch.stack([part[name] for part in sums]).sum().item() for name in sums[0]}
