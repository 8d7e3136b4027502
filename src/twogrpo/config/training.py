"""The settings of the commands that change weights, and of those that read their runs."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from twogrpo.config.base import Precision, Settings, WithModel
from twogrpo.config.data import TrainingData
from twogrpo.config.sampling import SamplingSettings


class _TrainOnly(Settings):
    output: Path | None = Field(None, description="the run folder (default: runs/MODEL-DATA)")
    steps: int | None = Field(None, ge=1, description="sampling steps (default: an epoch; up to 10 to reach 30 steps)")
    epochs: float | None = Field(None, gt=0, description="passes over the data, instead of --steps")
    method: str | int | None = Field(None, description="shorthand for group size and resampling: 2, 2+rs, 16, ...")
    group_size: int = Field(2, ge=2, description="completions for each prompt")
    resample: bool = Field(False, description="replace tied groups with groups from new prompts (2-GRPO+RS)")
    resample_cap: int = Field(8, ge=1, description="resampling draws at most this many times a step's prompts")
    prompts_per_step: int | None = Field(
        None, ge=1, description="prompts sampled before learning (default: 512 on CUDA, else 64; at most the data)"
    )
    prompts_per_update: int | None = Field(
        None, ge=1, description="prompts in an optimiser update (default: 512 rollouts' worth, at most the step)"
    )
    max_new_tokens: int | None = Field(None, ge=1, description="a completion's limit (default: 4096 on CUDA, else 512)")
    temperature: float = Field(1.0, gt=0, description="of the training samples")
    lr: float | None = Field(
        None,
        ge=0,
        description="learning rate (default: 1e-6 x max(1, prompts per update / 32); 10 times that for LoRA)",
    )
    warmup_steps: int = Field(10, ge=0, description="sampling steps over which the rate rises to --lr")
    kl: float = Field(0.0, ge=0, description="weight of the KL penalty; with one, tied groups cannot be skipped")
    clip_low: float = Field(0.2, ge=0, le=1, description="the ratio is clipped at 1 minus this")
    clip_high: float = Field(0.28, ge=0, description="the ratio is clipped at 1 plus this")
    averaging: Literal["completion", "batch", "constant"] = Field(
        "completion", description="average tokens per completion (the paper), batch (verl) or a constant (Dr. GRPO)"
    )
    weight_decay: float = Field(0.01, ge=0, description="AdamW's decay")
    max_grad_norm: float = Field(1.0, gt=0, description="gradients are clipped to this norm")
    lora_rank: int | None = Field(None, ge=1, description="train a LoRA adapter of this rank on all linear layers")
    lora_alpha: float = Field(32.0, gt=0, description="the adapter's output is scaled by alpha / rank")
    eval_every: int | None = Field(None, ge=1, description="also evaluate every this many steps")
    eval_samples: int = Field(4, ge=1, description="completions for each held-out problem")
    save_every: int | None = Field(None, ge=1, description="steps between checkpoints (default: every ten minutes)")
    recompute_above: int | None = Field(
        None, ge=0, description="larger micro-batches recompute their activations (default: from the memory)"
    )
    merge_adapter: bool | None = Field(None, description="sample from a merged copy under LoRA (default: if it fits)")


class TrainConfig(SamplingSettings, _TrainOnly, TrainingData, WithModel):
    """Train a model with GRPO. The same command again continues the run."""


class ExportConfig(Settings):
    """Write a run's newest checkpoint as a model."""

    run: Path = Field(description="the run folder")
    output: Path = Field(description="a new folder for the model")
    merge: bool = Field(False, description="merge a LoRA adapter into its base model")
    dtype: Precision = Field("float32", description="precision of the weights; 16 bits round small updates away")
