"""What a resume needs, as safetensors and JSON. Nothing is pickled."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from os.path import abspath
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from xxhash import xxh3_64

from twogrpo.errors import UserError
from twogrpo.model import Policy
from twogrpo.runs.folder import RunFolder

FORMAT = 2  # format 1 lacks the checksums and the hashes
CHECKSUMS = "checksums.json"


class Damaged(UserError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"The checkpoint {path} is damaged or belongs to another model ({cause}).")


@dataclass(frozen=True)
class State:
    step: int
    position: int  # in the stream of prompts; it also fixes the random numbers
    left_out: list[int]  # problems that could not be used
    loss_scale: float
    data: str  # a hash of the prompts and answers
    hashes: dict[str, str] = field(default_factory=dict)  # of the starting model and of the rewards' code
    asks_for_box: bool = False  # whether the request for a boxed answer was added to the prompts


def by_step(run: Path) -> dict[int, Path]:
    """Oldest first."""
    return dict(
        sorted((int(path.name[5:]), path) for path in run.glob("checkpoints/step-*") if path.name[5:].isdecimal())
    )


def best_step(evaluations: list[dict[str, Any]], steps: Iterable[int]) -> int | None:
    """Of these steps, the latest with the best mean over the held-out sets that were scored last."""
    scores: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for line in evaluations:
        scores[line["step"]][abspath(line["data"])] = (
            line.get("greedy", line["mean"]) if "mean" in line else -line["loss"]
        )
    scored = [step for step in steps if step in scores and scores[step].keys() == scores[max(scores)].keys()]
    return max(scored, key=lambda step: (sum(scores[step].values()), step), default=None)


def prune(folder: RunFolder, keep: int) -> None:
    paths = by_step(folder.path)
    for step in set(list(paths)[:-keep]) - {best_step(folder.evaluations(), paths)}:
        folder.discard(paths[step])


def save(folder: RunFolder, state: State, policy: Policy, optimizer: torch.optim.Optimizer) -> None:
    moments = {
        f"{name}/{key}": value
        for name, master in policy.masters.items()
        for key, value in optimizer.state.get(master, {}).items()
    }
    with folder.replacing(f"checkpoints/step-{state.step:06}", durable=True) as path:
        path.mkdir()
        save_file(
            {name: master.detach().contiguous() for name, master in policy.masters.items()},
            path / "weights.safetensors",
        )
        save_file({name: value.contiguous() for name, value in moments.items()}, path / "optimizer.safetensors")
        (path / "state.json").write_text(json.dumps({"format": FORMAT, **asdict(state)}))
        (path / CHECKSUMS).write_text(json.dumps({file.name: _checksum(file) for file in sorted(path.iterdir())}))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()


def verify(path: Path) -> None:
    read_state(path)
    try:
        if json.loads((path / "state.json").read_bytes())["format"] == 1:
            for name in ("weights", "optimizer"):
                safe_open(path / f"{name}.safetensors", "pt")  # checks its length
            return
        for name, checksum in json.loads((path / CHECKSUMS).read_bytes()).items():
            if _checksum(path / name) != checksum:
                raise ValueError(f"{name} is not as it was written")
    except (OSError, ValueError, SafetensorError) as error:
        raise Damaged(path, error) from error


def read_state(path: Path) -> State:
    try:
        state = json.loads((path / "state.json").read_bytes())
        if (version := state.pop("format")) > FORMAT:
            raise UserError(f"{path} has format {version}, and this twogrpo reads up to {FORMAT}. Upgrade twogrpo.")
        return State(**state)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(path, error) from error


@torch.no_grad()
def load(path: Path, policy: Policy, optimizer: torch.optim.Optimizer | None = None) -> None:
    try:
        with safe_open(path / "weights.safetensors", "pt") as file:
            for name, master in policy.masters.items():
                master.copy_(file.get_tensor(name))
        policy.refresh()
        if optimizer:
            with safe_open(path / "optimizer.safetensors", "pt") as file:
                for entry in file.keys():  # noqa: SIM118 (it is no dict)
                    name, _, key = entry.rpartition("/")
                    optimizer.state[policy.masters[name]][key] = file.get_tensor(entry).to(policy.device, copy=True)
    except (OSError, SafetensorError, KeyError) as error:
        raise Damaged(path, error) from error
