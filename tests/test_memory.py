import re
from pathlib import Path

import pytest
import torch
from tiny import make_budget, make_groups, make_pair
from transformers import AutoModelForCausalLM, Qwen2Config

import twogrpo
from benchmarks import synthetic
from twogrpo import UserError
from twogrpo.learning import Learner, Objective
from twogrpo.memory import Size
from twogrpo.model import Lora


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(("dtype", "rank"), [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, 4)])
def test_the_arithmetic_counts_what_a_learner_holds(kind, dtype, rank):
    policy, plain = make_pair(kind, dtype, rank and Lora(rank, 8.0))
    learner, groups = Learner(policy, Objective(kl=0.1), make_budget()), make_groups(plain, [[0.0, 1.0]])
    learner.learn(groups, 1, 1e-3)
    learner.compute_gradient(groups)
    held = [*policy.model.parameters(), *learner.reference.values()]
    for master in policy.masters.values():
        held += [master, master.grad, *(learner.optimizer.state[master][key] for key in ("exp_avg", "exp_avg_sq"))]
    assert Size.of(plain).to_train(dtype.itemsize, rank, True, 1) == sum(x.nbytes for x in set(held))


@pytest.fixture
def room(monkeypatch):
    def room(memory, swap=0):
        monkeypatch.setattr("twogrpo.memory.free_bytes", lambda device: memory)
        monkeypatch.setattr("psutil.swap_memory", lambda: type("Swap", (), {"free": swap}))

    return room


@pytest.mark.parametrize(("memory", "rank"), [(600_000, 16), (250_000, 2)])
def test_a_refusal_names_a_rank_that_fits(train, room, monkeypatch, memory, rank):
    room(memory)
    with monkeypatch.context() as unloadable, pytest.raises(UserError, match=f"With --lora-rank {rank} it would fit"):
        unloadable.delattr("twogrpo.loop.load_policy")
        train(device="cpu")
    assert train(device="cpu", lora_rank=rank).metrics


def test_swap_counts(train, room):
    room(100_000, swap=10**6)
    assert train(device="cpu").metrics


def test_weights_that_do_not_fit_are_refused(train, room, model_folder):
    room(100_000)
    with pytest.raises(UserError, match=r"No --lora-rank would fit.*--dtype bfloat16"):
        train(device="cpu")
    with pytest.raises(UserError, match="Choose a smaller model"):
        twogrpo.eval(model=model_folder, data="arithmetic", device="cpu", dtype="float32")


def table_row(name, sizes, vocab, tied):
    config = Qwen2Config(**dict(zip(synthetic._SIZES, sizes, strict=True)), vocab_size=vocab, tie_word_embeddings=tied)
    with torch.device("meta"):
        size = Size.of(AutoModelForCausalLM.from_config(config))
    layouts = [(None, 1), (None, 2), (None, 8), (None, 32), (16, 1)]
    return [name, *(f"{size.to_train(2, rank, False, shards) / 1e9:.0f}" for rank, shards in layouts)]


def test_the_table_in_the_docs_is_this_arithmetic():
    shapes = {f"{name}B": synthetic.SHAPES[f"qwen2.5-{name}b"] for name in ("1.5", "7")}
    shapes["32B"] = (5120, 27648, 64, 40, 8), 152064, False
    text = (Path(__file__).parents[1] / "docs/ranks.md").read_text()
    found = [row.split(" | ") for row in re.findall(r"^\| Qwen2.5-(.*) \|$", text, re.MULTILINE)]
    assert found == [table_row(name, *shape) for name, shape in shapes.items()]
