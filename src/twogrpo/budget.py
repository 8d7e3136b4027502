"""Works out batch and cache sizes from the memory. The estimates need only be near: on running out, sizes halve."""

from dataclasses import asdict, fields, replace

import torch

from twogrpo import ranks
from twogrpo.config import Settings
from twogrpo.hardware import free_bytes
from twogrpo.kernels import kernels_for
from twogrpo.memory import GPU_SHARE, Size, optimizer_bytes
from twogrpo.model import Policy
from twogrpo.types import Budget

# Sequences at once and tokens in a micro-batch, beyond which the device gets no faster.
ENOUGH = {"cuda": (1024, 8192), "mps": (256, 2048), "cpu": (256, 1024)}


def plan_budget(policy: Policy, settings: Settings, *, reference: bool = False) -> Budget:
    """The sizes in `settings`, and estimates for the others. Call it before the optimiser has state."""
    given = settings.model_dump(include={field.name for field in fields(Budget)}, exclude_none=True)
    return replace(_estimate(policy, reference), **given)


def agree_on(budget: Budget) -> None:
    """Where one rank ran out of memory, all go on with its sizes, which are then the ones saved."""
    budgets = ranks.gather(asdict(budget))
    for name in budgets[0]:
        setattr(budget, name, min(sizes[name] for sizes in budgets))


def _estimate(policy: Policy, reference: bool) -> Budget:
    """Sampling and learning take turns at the memory that the weights and the optimiser leave."""
    config, kernels, size = policy.config, kernels_for(policy.device), policy.dtype.itemsize
    max_sequences, best_tokens = ENOUGH[policy.device.type]
    trained = sum(master.numel() for master in policy.masters.values())
    usable = min(ranks.gather(free_bytes(policy.device))) * (GPU_SHARE if policy.device.type == "cuda" else 0.7)
    spare = usable - optimizer_bytes(trained, size, reference, policy.shards)

    weights = policy.model.num_parameters() * size
    merge_adapter = weights < spare / 2
    per_layer = [layer.kv_heads * layer.dim for layer in policy.attention_layers]
    cache_types = kernels.allocate_cache(0, 1, 1, torch.empty(0, dtype=policy.dtype))
    width = sum(per_layer or [config.hidden_size] * config.num_hidden_layers)
    per_cached_token = width * sum(tensor.itemsize for tensor in cache_types)
    copied = weights * (merge_adapter or not policy.adapter)
    if policy.shards > 1 and policy.device.type == "cuda" and not policy.adapter:  # where a safe guess leaves nothing
        copied = Size.of(policy.model).fused * size
    for_cache = spare - copied - max_sequences * config.vocab_size * 8
    cache_tokens = int(0.9 * for_cache / per_cached_token)

    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * config.hidden_size
    per_learned_token = config.num_hidden_layers * (14 * config.hidden_size + 4 * inner) * size
    for_activations = spare - 4 * trained / policy.shards - 2 * size * kernels.LOGITS_AT_ONCE
    fitting = max(0, int(for_activations / per_learned_token))
    # Recomputing costs a third more, but so do micro-batches under a quarter of the best size.
    micro_batch_tokens = min(fitting, best_tokens) if fitting >= best_tokens // 4 else best_tokens // 2
    return Budget(max_sequences, max(cache_tokens, 1), micro_batch_tokens, fitting, merge_adapter)
