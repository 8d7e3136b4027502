"""The contrasts that a run sampled, as a file for `twogrpo dpo` or TRL."""

import json
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from twogrpo.defaults import saved_config
from twogrpo.errors import UserError
from twogrpo.objective import is_tied
from twogrpo.runs.folder import read_lines


def export_pairs(run: Path, output: Path) -> None:
    if output.exists() or output.suffix != ".jsonl":
        raise UserError(f"For --pairs, give --output a new .jsonl file, not {output}.")
    lines = [json.dumps(pair) + "\n" for pair in _pairs(run)]
    if not lines:
        raise UserError(f"{run} holds no sampled group with a better and a worse completion.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text("".join(lines))
    except OSError as error:
        output.unlink(missing_ok=True)
        raise UserError(f"Cannot write {output} ({error}).") from error


def _pairs(run: Path) -> Iterator[dict[str, Any]]:
    files = sorted(run.glob("completions/step-*.jsonl"))
    margin = getattr(saved_config(run), "tie_margin", 0.0) if files else 0.0
    for file in files:
        for _, members in groupby(read_lines(file), itemgetter("group")):
            rows = list(members)
            if rows[0].get("images"):
                raise UserError(f"{run} trained on images, which a file of pairs cannot hold.")
            judged = [row for row in rows if row["reward"] is not None and row["completion"].strip()]
            if is_tied([row["reward"] for row in judged], margin):
                continue
            best, worst = (pick(judged, key=itemgetter("reward")) for pick in (max, min))
            if best["completion"] == worst["completion"]:
                continue
            prompt = rows[0].get("messages", rows[0]["prompt"])  # runs of 0.1 did not log what was added to it
            prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            begun = prompt.pop()["content"] if prompt[-1]["role"] == "assistant" else ""
            yield {
                "prompt": prompt,
                "chosen": [{"role": "assistant", "content": begun + best["completion"]}],
                "rejected": [{"role": "assistant", "content": begun + worst["completion"]}],
                "score_chosen": best["reward"],
                "score_rejected": worst["reward"],
            }
