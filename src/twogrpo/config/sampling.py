"""The settings of every command that samples, and of `eval`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from twogrpo.config.base import DATA_HELP, RunSettings, Sources, WithModel, as_list
from twogrpo.config.data import ProblemSettings
from twogrpo.config.rewards import GradingSettings


class SamplingSettings(RunSettings, GradingSettings, ProblemSettings):
    max_prompt_tokens: int | None = Field(None, ge=1, description="longer prompts are left out (default: the context)")
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)] = Field(
        [], description="strings that also end a completion; \\n is a line break"
    )
    engine: Literal["embedded", "vllm"] = Field("embedded", description="the sampler; vllm is an extra")
    max_sequences: int | None = Field(None, ge=1, description="rollouts decoded at once (default: from the memory)")
    cache_tokens: int | None = Field(None, ge=1, description="size of the KV cache (default: from the memory)")


class _EvalOnly(WithModel):
    data: Sources = Field(min_length=1, description=f"one or more of: {DATA_HELP}")
    output: Path | None = Field(None, description="a folder for eval.jsonl and the completions")
    samples: int = Field(32, ge=1, description="completions for each problem")
    temperature: float = Field(0.7, ge=0, description="0 is greedy")
    top_p: float = Field(0.8, gt=0, le=1, description="1 is off")
    top_k: int = Field(20, ge=0, description="0 is off")
    max_new_tokens: int = Field(4096, ge=1, description="a completion's limit")


class EvalConfig(SamplingSettings, _EvalOnly):
    """Measure a model's Mean@N and Pass@K."""
