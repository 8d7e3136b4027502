"""The trained weights as a folder that plain transformers, or peft, loads."""

from pathlib import Path
from typing import Any

import torch

from twogrpo.config import ExportConfig, TrainConfig
from twogrpo.errors import UserError
from twogrpo.model import Chat, Lora, load_policy
from twogrpo.recipe import build, read_recipe
from twogrpo.runs import checkpoints


def save_model(model: Any, chat: Chat, folder: Path) -> None:
    """With its tokenizer, and set to stop where training stopped."""
    stops = chat.stop_tokens(model.config.get_text_config(), model.generation_config)
    model.generation_config.eos_token_id = sorted(stops) or None
    model.save_pretrained(folder)
    chat.save(folder)


def export_checkpoint(config: ExportConfig) -> None:
    checkpoint = checkpoints.newest(config.run)
    if checkpoint is None:
        raise UserError(f"{config.run} holds no checkpoint. Give the --output folder of a training run.")
    checkpoints.read_state(checkpoint)  # refuses other formats
    run = build(TrainConfig, read_recipe(config.run / "config.yaml"))
    lora = Lora(run.lora_rank, run.lora_alpha) if run.lora_rank else None
    policy = load_policy(run.model, torch.device("cpu"), torch.float32, lora=lora)
    checkpoints.load(checkpoint, policy)
    model = policy.adapter or policy.model
    if config.merge and policy.adapter:
        model = model.merge_and_unload()  # in float32, before any rounding
    chat = Chat.load(run.model, run, run.max_pixels)
    save_model(model.to(getattr(torch, config.dtype)), chat, config.output)
