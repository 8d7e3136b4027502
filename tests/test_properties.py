"""Seeded property tests of packing, the scheduler and the cache: random lengths, group sizes and memory budgets."""

import random
import zlib
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from test_sampler import gaps, generate
from tiny import DEVICE, make_budget, make_pair

from twogrpo.model import Pack, split_into_packs
from twogrpo.sampling import Request, Sampling, engine, make_sampler
from twogrpo.sampling.scheduler import Scheduler
from twogrpo.types import AttentionSpec, Rollout


def related_sequences(rng, count, longest):
    """Duplicates, prefixes of each other, and branches at any depth."""
    sequences = []
    for _ in range(count):
        parent = rng.choice([[], *sequences])
        trunk = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        added = rng.choice([0, 1, rng.randint(0, longest)])
        sequences.append((trunk + rng.choices([3, 4, 5], k=added))[:longest] or [3])
    return sequences


def random_requests(rng, prompts, longest, limit):
    return [
        Request(prompt, rng.choice([1, limit, rng.randint(1, limit)]), (number, member))
        for number, prompt in enumerate(related_sequences(rng, prompts, longest))
        for member in range(rng.choice([1, 2, 2, 3, 8]))
    ]


def prefixes(sequences):
    return {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}


def test_packs_hold_each_sequence_once_and_each_prefix_once():
    for seed in range(200):
        rng = random.Random(seed)
        sequences = related_sequences(rng, rng.randint(1, 30), rng.choice([1, 5, 40]))
        budget = rng.choice([1, 7, 30, 100, 10_000])
        packs = list(split_into_packs(sequences, budget))
        assert sorted(index for members in packs for index in members) == list(range(len(sequences))), seed
        assert len(packs) == 1 or len(prefixes(sequences)) > budget, seed
        for members in packs:
            packed = [sequences[index] for index in members]
            pack = Pack(packed, DEVICE)
            assert len(pack.tokens) == len(prefixes(packed)) <= max(budget, 2 * max(map(len, packed))), seed
            for sequence, rows in zip(packed, pack.rows, strict=True):
                assert pack.tokens[rows].tolist() == sequence, seed
                assert pack.positions[rows].tolist() == list(range(len(sequence))), seed


def naive_attention(q, k, v, spec):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * spec.scale
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    behind = torch.arange(len(q), device=DEVICE)[:, None] - torch.arange(len(q), device=DEVICE)
    scores = scores.masked_fill((behind < 0) | (behind >= (spec.window or len(q))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


@pytest.mark.parametrize("seed", range(30))
def test_a_pack_attends_and_learns_as_each_sequence_would_alone(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sequences = related_sequences(rng, rng.randint(1, 8), rng.choice([3, 40, 300]))
    pack = Pack(rng.choice([sorted, list])(sequences), DEVICE)
    spec = AttentionSpec(0.4, rng.choice([None, 1, 6, 70]), rng.choice([None, 2.0]))
    inputs = [torch.randn(len(pack.tokens), heads, 8, device=DEVICE, requires_grad=True) for heads in (4, 2, 2)]
    found = pack.attend(0, *inputs, spec)[np.concatenate(pack.rows)]
    expected = torch.cat([naive_attention(*(x[rows] for x in inputs), spec) for rows in pack.rows])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    direction = torch.randn_like(found)
    gradients = (torch.autograd.grad(out, inputs, direction) for out in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def next_token(history, uniform):
    """A model that a single wrong token anywhere in its past sends elsewhere."""
    return zlib.crc32(bytes(history) + np.float32(uniform).tobytes()) % 40


def naive_rollout(request, stop_tokens):
    tokens = []
    for uniform in 1 - np.random.default_rng(request.key).random(request.limit, dtype=np.float32):
        tokens.append(next_token(request.prompt + tokens, uniform))
        if tokens[-1] in stop_tokens:
            break
    return Rollout(tokens, [0.0] * len(tokens), "stop" if tokens[-1] in stop_tokens else "length")


class TokenRunner:
    """The runner's reads and writes, on a cache that holds the tokens themselves."""

    def __init__(self, block_size, slots, blocks, width):
        self.cache, self.slots, self.width = np.full((blocks, block_size), 255, np.uint8), slots, width

    def prefill(self, sequences, pack, rows, slots):
        assert len(set(slots)) == len(slots)
        self.cache.flat[slots] = pack.tokens.numpy()[rows]
        for sequence in sequences:
            history = self.cache[sequence.blocks].flat[: len(sequence)]
            sequence.extend([next_token(history, sequence.next_uniforms(1)[0])], [0.0])

    def decode(self, sequences, steps):
        assert 0 < len(sequences) <= self.slots and all(len(s.blocks) <= self.width for s in sequences)
        drawn = [[] for _ in sequences]
        for step in range(steps):
            rows = [(s, tokens) for s, tokens in zip(sequences, drawn, strict=True) if step < s.remaining]
            for sequence, tokens in rows:  # also past a stop token, which a GPU sees only after the burst
                block, offset = divmod(len(sequence) - 1 + step, self.cache.shape[1])
                self.cache[sequence.blocks[block], offset] = (tokens or sequence.completion)[-1]
            for sequence, tokens in rows:
                history = self.cache[sequence.blocks].flat[: len(sequence) + step]
                tokens.append(next_token(history, sequence.next_uniforms(steps)[step]))
        return lambda: [s.extend(tokens, [0.0] * len(tokens)) for s, tokens in zip(sequences, drawn, strict=True)]


class AuditedScheduler(Scheduler):
    evictions = shares = 0

    def audit(self):
        held = Counter(block for sequence in self.running for block in sequence.blocks)
        assert sorted([*held, *self.free]) == list(range(1, len(self.users))), "a block leaked, or is held and free"
        assert held == {block: users for block, users in enumerate(self.users) if users}
        assert not any(sequence.blocks for sequence in self.waiting)
        for sequence in self.running:
            still_to_write = sequence.blocks[(len(sequence) - 1) // self.block_size :]
            assert all(held[block] == 1 for block in still_to_write), "a shared block will be written"
        AuditedScheduler.shares += any(users > 1 for users in held.values())

    def reserve(self, steps):
        oldest, before = self.running[0], len(self.running)
        super().reserve(steps)
        assert self.running[0] is oldest, "nothing guarantees progress"
        AuditedScheduler.evictions += before - len(self.running)
        self.audit()

    def retire(self):
        finished = super().retire()
        assert self.running or finished, "a round did nothing"
        self.audit()
        return finished


def test_any_schedule_gives_each_request_the_rollout_that_it_would_get_alone(monkeypatch):
    """The real engine and scheduler, with blocks so small that every border is met."""
    kernels, policy = SimpleNamespace(), SimpleNamespace(device=torch.device("cpu"), adapter=None)
    monkeypatch.setattr(engine, "kernels_for", lambda device: kernels)
    monkeypatch.setattr(engine, "can_fuse", lambda policy: False)
    monkeypatch.setattr(engine, "Scheduler", AuditedScheduler)
    monkeypatch.setattr(engine, "Runner", lambda *_, fuse, static, **sizes: TokenRunner(kernels.BLOCK, **sizes))
    for seed in range(300):
        rng = random.Random(seed)
        kernels.BLOCK = rng.choice([1, 2, 3, 4, 16])
        requests = random_requests(rng, rng.randint(1, 8), rng.choice([1, 6, 40]), rng.choice([1, 3, 12, 40]))
        budget = make_budget(
            max_sequences=rng.choice([1, 2, 3, 9, 17, 64]),
            cache_tokens=rng.choice([1, rng.randint(1, 100), rng.randint(1, 400), 10_000]),
            micro_batch_tokens=rng.choice([1, 20, 1000]),
        )
        sampler, stops = engine.Engine(policy, budget), frozenset(range(rng.choice([0, 1, 6])))
        sampler.burst = rng.choice([1, 1, 3, 16])
        assert generate(sampler, requests, Sampling(stops)) == [naive_rollout(r, stops) for r in requests], seed
    assert AuditedScheduler.evictions > 100 and AuditedScheduler.shares > 100


@pytest.mark.parametrize("seed", range(6))
def test_a_real_cache_gives_the_same_tokens_whatever_the_budget(seed):
    rng = random.Random(seed)
    policy, plain = make_pair(["qwen3", "mistral", "gemma2"][seed % 3])
    requests, sampling = random_requests(rng, 4, 170, 70), Sampling(frozenset({2}))
    expected = generate(make_sampler(policy, make_budget()), requests, sampling)
    budget = make_budget(
        max_sequences=rng.randint(2, 12), cache_tokens=rng.randint(1, 900), micro_batch_tokens=rng.randint(1, 300)
    )
    sampler = make_sampler(policy, budget)
    sampler.burst = rng.choice([1, 16])
    found = generate(sampler, requests, sampling)
    assert gaps(plain, requests, found).max() < 1e-4
    # Rounding may tip a draw that lies on the edge between two tokens.
    assert sum(a.tokens != b.tokens for a, b in zip(found, expected, strict=True)) <= 1
