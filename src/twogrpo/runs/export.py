"""The trained weights as a folder that plain transformers, or peft, loads."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError

from twogrpo.config import ExportConfig
from twogrpo.defaults import saved_config
from twogrpo.errors import UserError
from twogrpo.model import Chat, Lora, load_policy
from twogrpo.runs import checkpoints
from twogrpo.runs.card import how_to_serve, model_card
from twogrpo.runs.folder import read_lines
from twogrpo.types import MAX_PIXELS


def save_model(model: Any, chat: Chat, card: str, folder: Path) -> None:
    """With its tokenizer, and set to stop where training stopped."""
    stops = chat.stop_tokens(model.config.get_text_config(), model.generation_config)
    model.generation_config.eos_token_id = sorted(stops) or None
    model.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)  # peft leaves it out
    chat.save(folder)
    (folder / "README.md").write_text(f"{card}\n\n{how_to_serve(folder)}", encoding="utf-8", errors="replace")


def _chosen_checkpoint(config: ExportConfig) -> Path:
    paths = checkpoints.by_step(config.run)
    if not paths:
        raise UserError(f"{config.run} holds no checkpoint. Give the --output folder of a training run.")
    step: int | str | None = max(paths) if config.checkpoint == "last" else config.checkpoint
    if step == "best" and not (step := checkpoints.best_step(read_lines(config.run / "eval.jsonl"), paths)):
        raise UserError(f"No checkpoint of {config.run} was scored on held-out data, so none is the best.")
    kept = f"{config.run} has checkpoints of these steps, for --checkpoint: {', '.join(map(str, paths))}."
    if not isinstance(step, int) or step not in paths:
        raise UserError(kept)
    try:
        checkpoints.verify(paths[step])
    except checkpoints.Damaged as fault:
        raise UserError(f"{fault} {kept}") from fault
    return paths[step]


def export_checkpoint(config: ExportConfig) -> None:
    checkpoint, run = _chosen_checkpoint(config), saved_config(config.run)
    run.trust_remote_code = config.trust_remote_code  # not the folder's to grant
    lora = Lora(run.lora_rank, run.lora_alpha) if run.lora_rank else None
    policy = load_policy(run.model, torch.device("cpu"), torch.float32, lora=lora, trusted=run.trust_remote_code)
    checkpoints.load(checkpoint, policy)
    model = policy.adapter or policy.model
    if config.merge and policy.adapter:
        model = model.merge_and_unload()  # in float32, before any rounding
    chat = Chat.load(run.model, run, getattr(run, "max_pixels", MAX_PIXELS))
    card = model_card(config.run, checkpoints.read_state(checkpoint))
    try:
        config.output.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=config.output) as whole:  # so that a failure leaves no half of a model
            save_model(model.to(getattr(torch, config.dtype)), chat, card, Path(whole))
            for file in Path(whole).iterdir():
                shutil.move(file, config.output)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {config.output} ({error}).") from error
