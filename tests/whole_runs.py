"""What the tests of whole runs share."""

import torch
from safetensors.torch import load_file

from twogrpo.runs.folder import read_lines

ROWS = [{"prompt": f"Say {number}.", "answer": str(number)} for number in range(10)]


def lowercase_first(completions, **_):
    return [float((text if isinstance(text, str) else text[0]["content"])[:1].islower()) for text in completions]


def assert_same_runs(first, second):
    for name in ("weights", "optimizer"):
        a, b = (load_file(max(run.glob(f"checkpoints/step-*/{name}.safetensors"))) for run in (first, second))
        assert a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)
    a, b = ({path.name: path.read_text() for path in run.glob("completions/step-*")} for run in (first, second))
    assert a == b and a
    a, b = ([line["grad_norm"] for line in read_lines(run / "metrics.jsonl")] for run in (first, second))
    assert a == b and any(a)
