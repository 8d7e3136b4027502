"""Results as text for standard output."""

import math
import re
from os.path import abspath
from pathlib import Path
from shlex import quote
from statistics import fmean
from textwrap import shorten
from typing import Any

from twogrpo.runs.folder import read_lines


def printable(text: str) -> str:
    """Control characters spelled out, so that no text of a user or a model can steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def same_problems(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two lines of eval.jsonl may score the same problems. A resume may bring others under an old name."""
    return len({line["fingerprint"] for line in (first, second) if "fingerprint" in line}) < 2


def score(line: dict[str, Any]) -> str:
    if "mean" not in line:
        return f"loss {line['loss']:.3f}, margin {line['margin']:.3f}, accuracy {line['accuracy']:.1%}"
    return _estimate(line["mean"], line["stderr"]) + (f", greedy {line['greedy']:.1%}" if "greedy" in line else "")


def _labels(line: dict[str, Any]) -> list[str]:
    if "commonest" not in line:
        return []
    guess, labels = line["commonest"], {_brief(label, 60): own for label, own in line.get("labels", {}).items()}
    width = max(map(len, labels), default=0)
    return [
        f"  Always answering {_brief(guess['label'], 60)}: {guess['share']:.1%}",
        *(
            f"    {label:<{width}}  {own['accuracy']:6.1%} of {own['problems']:,}, greedy"
            for label, own in labels.items()
        ),
    ]


def _estimate(value: float, error: float | None) -> str:
    return f"{value:.1%}" + ("" if error is None else f" ± {100 * error:.1f}")


def _lengths(line: dict[str, Any]) -> str:
    return f"{line['mean_tokens']:.0f} tokens an answer, {line['cut_off_share']:.0%} cut off"


def average(lines: list[dict[str, Any]]) -> dict[str, Any]:
    """One line for several data sets. Each counts the same, whatever its size, as in the paper's table."""

    def error(errors: list[Any]) -> float | None:
        return None if None in errors else math.hypot(*errors) / len(errors)

    ks = [k for k in lines[0]["pass_at_k"] if all(k in line["pass_at_k"] for line in lines)]
    return {
        "step": lines[0]["step"],
        "data": "average",
        "stderr": error([line["stderr"] for line in lines]),
        "pass_at_k": {k: fmean(line["pass_at_k"][k] for line in lines) for k in ks},
        "pass_at_k_stderr": {k: error([line["pass_at_k_stderr"][k] for line in lines]) for k in ks},
        "samples": lines[0]["samples"],
        **{name: fmean(line[name] for line in lines) for name in ("mean", "mean_tokens", "cut_off_share")},
        **{name: sum(line[name] for line in lines) for name in ("problems", "left_out")},
    }


def evaluation_summary(lines: list[dict[str, Any]]) -> str:
    text = []
    for line in lines:
        text += [
            f"{line['data']}: {line['problems']:,} problems, {_lengths(line)}",
            f"  Mean@{line['samples']:<4}{_estimate(line['mean'], line['stderr'])}",
            *([f"  Greedy   {line['greedy']:.1%}"] if "greedy" in line else []),
            *(
                f"  Pass@{k:<4}{_estimate(value, line['pass_at_k_stderr'][k])}"
                for k, value in line["pass_at_k"].items()
            ),
            *_labels(line),
        ]
    return printable("\n".join(text))


def training_summary(run: Path, evaluations: list[dict[str, Any]], best_step: int | None = None) -> str:
    text, all_ends = [], []
    for last in (line for line in evaluations if line["step"] == evaluations[-1]["step"]):
        name = last["data"]  # a resume may spell its path in full
        lines = [line for line in evaluations if abspath(line["data"]) == abspath(name) and same_problems(line, last)]
        ends = {"before": lines[0], "after": last} if lines[0]["step"] == 0 else {"after": last}
        if "mean" not in last:
            text += ["", f"On {name} ({last['pairs']:,} held-out pairs)"]
            text += [f"  {when:<7} {score(line)}" for when, line in ends.items()]
            continue
        all_ends.append(ends)
        text += ["", f"Accuracy on {name} ({lines[0]['problems']:,} held-out problems)"]
        text += [f"  {when:<7} {score(line)}  ({_lengths(line)})" for when, line in ends.items()]
        text += _labels(last)
        samples = {when: rows[0] for when, line in ends.items() if (rows := read_lines(run / line["completions"]))}
        if "after" in samples:
            prompt = samples["after"]["prompt"]
            question = prompt if isinstance(prompt, str) else prompt[-1]["content"]
            text += ["", f"The first of them: {_brief(question)}"]
            text += [
                f"  {when:<7} (reward {row['reward']}) {_brief(row['completion'])}" for when, row in samples.items()
            ]
    steps = [{when: line["step"] for when, line in ends.items()} for ends in all_ends]
    if len(steps) > 1 and all(other == steps[0] for other in steps):  # a resume may have changed the data sets
        text += ["", f"Average of the {len(steps)} data sets"]
        text += [f"  {when:<7} {score(average([ends[when] for ends in all_ends]))}" for when in steps[0]]
    if best_step and best_step != evaluations[-1]["step"]:
        text += ["", f"Step {best_step} scored best: twogrpo export {quote(str(run))} --checkpoint best --output best"]
    text += ["", f"Curves and samples: {run / 'report.html'}", "Load the model:"]
    text += [f"  {line}" for line in loading_code(run / "model", str(run / "model"))]
    return printable("\n".join(text))


def loading_code(model: Path, name: str) -> list[str]:
    sees = any(model.glob("*processor_config.json"))
    library, loader = "transformers", "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM"
    if (model / "adapter_config.json").exists():
        library, loader = "peft", "AutoPeftModel" if sees else "AutoPeftModelForCausalLM"
    return [f"from {library} import {loader}", f"model = {loader}.from_pretrained({name!r})"]


def _brief(text: Any, width: int = 300) -> str:
    return shorten(str(text), width, placeholder=" ...")
