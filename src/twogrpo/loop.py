"""A training run from start to end: the steps, with evaluation, checkpoints and the export around them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twogrpo import defaults
from twogrpo.config import EvalConfig, TrainConfig
from twogrpo.errors import UserError
from twogrpo.hardware import choose_device, choose_dtype, dtype_name
from twogrpo.model import Lora, adapter_config, load_policy
from twogrpo.recipe import read_recipe
from twogrpo.rewards import Grader
from twogrpo.rollouts import load_chat
from twogrpo.runs import checkpoints
from twogrpo.runs.display import Display
from twogrpo.runs.export import save_model
from twogrpo.runs.folder import RunFolder
from twogrpo.sources import fingerprint
from twogrpo.studies.evaluate import evaluate
from twogrpo.trainer import Trainer
from twogrpo.types import Problem

SECONDS_BETWEEN_CHECKPOINTS = 600


@dataclass(frozen=True)
class Result:
    output: Path  # the run folder
    model: Path
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]


def run_training(
    config: TrainConfig,
    grader: Grader,
    problems: Sequence[Problem],
    held_out: dict[str, list[Problem]],
    folder: RunFolder,
) -> Result:
    run = _Run(config, grader, problems, held_out, folder)
    trainer = run.trainer
    with Display() as display:
        display.start(run.config, str(trainer.policy.device), len(problems), trainer.steps_done)
        trainer.sampler.on_progress = display.sampling
        try:
            run.evaluate_if_due(display)
            while trainer.steps_done < trainer.steps:
                metrics, groups = trainer.step()
                folder.log_step(metrics, groups)
                trainer.between_steps = True
                display.step(metrics)
                run.evaluate_if_due(display)
                if trainer.steps_done < trainer.steps and run.checkpoint_is_due():
                    run.save()
        except BaseException:
            if trainer.between_steps:  # as after an interrupt or a failed reward
                run.save()
            raise
    try:
        run.save()
    finally:
        run.export()  # it may fit on a disk where the checkpoint did not
    return Result(folder.path, folder.path / "model", folder.metrics(), folder.evaluations())


def _with_rank_of_adapter(config: TrainConfig) -> TrainConfig:
    """A model that is an adapter trains on as that adapter."""
    adapter = adapter_config(config.model)
    if adapter is None:
        return config
    if config.lora_rank not in (None, adapter.r):
        raise UserError(f"{config.model} is an adapter of rank {adapter.r}. Leave --lora-rank out, or merge it first.")
    return config.model_copy(update={"lora_rank": adapter.r, "lora_alpha": float(adapter.lora_alpha)})


class _Run:
    """A trainer tied to its folder: fresh, or as the folder's newest checkpoint left it."""

    def __init__(
        self,
        config: TrainConfig,
        grader: Grader,
        problems: Sequence[Problem],
        held_out: dict[str, list[Problem]],
        folder: RunFolder,
    ) -> None:
        self.folder, self.held_out, self.data = folder, held_out, fingerprint(problems)
        checkpoint = None if config.overwrite else checkpoints.newest(folder.path)
        if not checkpoint and not config.overwrite and (folder.path / "model").exists():
            raise UserError(
                f"{folder.path} holds a trained model, but no checkpoint to continue from. {defaults.START_AFRESH}"
            )
        config = _with_rank_of_adapter(config)
        saved = read_recipe(folder.path / "config.yaml") if checkpoint else None
        device = choose_device(config.device)
        config = defaults.resolve(config, len(problems), device.type == "cuda", saved)
        dtype = choose_dtype(config.dtype, device)
        self.config = config = config.model_copy(update={"dtype": dtype_name(dtype)})
        if checkpoint and saved:
            defaults.check_same_run(saved, config)
            self._check_resume(checkpoints.read_state(checkpoint))

        lora = Lora(config.lora_rank, config.lora_alpha, config.seed) if config.lora_rank else None
        chat = load_chat(config, problems, *held_out.values())
        self.trainer = trainer = Trainer(
            config,
            load_policy(config.model, device, dtype, lora=lora, trusted=config.trust_remote_code),
            chat,
            grader,
            problems,
        )
        if checkpoint:
            state = checkpoints.read_state(checkpoint)
            checkpoints.load(checkpoint, trainer.policy, trainer.learner.optimizer)
            trainer.steps_done, trainer.stream.position = state.step, state.position
            trainer.stream.left_out, trainer.learner.loss_scale = set(state.left_out), state.loss_scale
            folder.rewind(state.step)
        else:
            folder.clear()  # only now, when the new run is known to start
        self._write_config()
        self.saved_step, self.saved_at = trainer.steps_done, time.monotonic()

    def _check_resume(self, state: checkpoints.State) -> None:
        advice = defaults.START_AFRESH
        if state.data != self.data:
            raise UserError(f"{self.folder.path} holds a run on other data: its prompts or answers differ. {advice}")
        if state.step > (self.config.steps or 0):
            raise UserError(f"{self.folder.path} is already at step {state.step}. Raise --steps to extend it. {advice}")

    def _write_config(self) -> None:
        self.folder.write_config(defaults.as_recipe(self.trainer.resolved_config()))

    def evaluate_if_due(self, display: Display) -> None:
        config, step = self.config, self.trainer.steps_done
        if step not in (0, config.steps) and not (config.eval_every and step % config.eval_every == 0):
            return
        done = {line["data"] for line in self.folder.evaluations() if line["step"] == step}
        for name, problems in self.held_out.items():
            if name not in done:
                display.evaluating(name)
                settings = EvalConfig(model=config.model, data=[name], samples=config.eval_samples, seed=config.seed)
                scores, groups = evaluate(self.trainer.sampler, problems, settings)
                line = {"step": step, "data": name, **scores}
                self.folder.log_evaluation(line, groups)
                display.evaluated(line)

    def checkpoint_is_due(self) -> bool:
        if self.config.save_every:
            return self.trainer.steps_done % self.config.save_every == 0
        return time.monotonic() - self.saved_at > SECONDS_BETWEEN_CHECKPOINTS

    def save(self) -> None:
        trainer, stream = self.trainer, self.trainer.stream
        if trainer.steps_done == self.saved_step:
            return
        state = checkpoints.State(
            trainer.steps_done, stream.position, sorted(stream.left_out), trainer.learner.loss_scale, self.data
        )
        self._write_config()
        checkpoints.save(self.folder, state, trainer.policy, trainer.learner.optimizer)
        self.saved_step, self.saved_at = trainer.steps_done, time.monotonic()

    def export(self) -> None:
        policy = self.trainer.policy
        with self.folder.replacing("model") as path, policy.using(policy.masters):  # 16 bits would lose small updates
            # A frozen vision tower is in the compute precision, in which transformers would then load everything.
            save_model(policy.adapter or policy.model.float(), self.trainer.sampler.chat, path)
