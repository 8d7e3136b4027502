"""With the real libraries. Weights & Biases is offline."""

import json
import struct
import sys

import pytest
from written_runs import evaluation, write_lines

from twogrpo import UserError
from twogrpo.reports.trackers import Trackers, check_installed


def attempt(names, folder, first_step, last_step, reward):
    """As a run does it: drop what follows the checkpoint, then go on."""
    (folder / ".twogrpo").mkdir(exist_ok=True)
    write_lines(folder / "metrics.jsonl", [{"step": step, "reward": 0.25} for step in range(1, first_step)])
    write_lines(folder / "eval.jsonl", [evaluation(0, "sums", 0.125)] * (first_step > 1))
    with Trackers(names, folder, {"steps": last_step}, first_step) as trackers:
        if first_step == 1:
            trackers.evaluation(evaluation(0, "sums", 0.125, labels={"secret": {"accuracy": 1}}))
        for step in range(first_step, last_step + 1):
            trackers.step({"step": step, "reward": reward, "logprob_gap": None})


def test_tensorboard_has_each_step_once(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def curve(name):
        read = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
        assert not any("secret" in tag or "gap" in tag for tag in read.Tags()["scalars"])
        return [(event.step, event.value) for event in read.Scalars(name)]

    attempt(["tensorboard"], tmp_path, 1, 3, 0.25)
    assert curve("eval/sums/pass_at_k/1") == [(0, 0.125)]
    attempt(["tensorboard"], tmp_path, 3, 4, 0.5)
    assert curve("train/reward") == [(1, 0.25), (2, 0.25), (3, 0.5), (4, 0.5)] and curve("eval/sums/mean") == [
        (0, 0.125)
    ]
    attempt(["tensorboard"], tmp_path, 1, 1, 0.75)
    assert curve("train/reward") == [(1, 0.75)]


def history(path):
    """An offline run's rewards. Its file is a header and then records, each after a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, rewards = path.read_bytes()[7:], []
    while content:
        (length,) = struct.unpack("<H", content[4:6])
        items = Record.FromString(content[7 : 7 + length]).history.item
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
        rewards += [(row["step"], row["train/reward"])] if "train/reward" in row else []
        content = content[7 + length :]
    return rewards


def test_wandb_continues_the_same_run(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    wandb, runs = pytest.importorskip("wandb"), []
    try:
        for arguments in ((2, 2, 0.5), (3, 3, 0.75), (1, 1, 1.0)):
            attempt(["wandb"], tmp_path, *arguments)
            (file,) = (tmp_path / "wandb/latest-run").glob("*.wandb")
            runs.append((file.name, history(file)))
    finally:
        wandb.teardown()
    assert [rewards for _, rewards in runs] == [[(1, 0.25), (2, 0.5)], [(3, 0.75)], [(1, 1.0)]]
    assert runs[0][0] == runs[1][0] != runs[2][0]


def test_a_missing_library_is_named_even_beside_a_folder_of_its_logs(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    with pytest.raises(UserError, match="pip install wandb"):
        check_installed(["wandb"])
