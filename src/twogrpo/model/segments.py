"""Attention for one segment of a pack, where no kernel takes the whole pack, and for one image."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from twogrpo.types import AttentionSpec

QUERIES_AT_ONCE = 256
KEYS_WORTH_KEEPING = 512  # beyond this, stored attention weights would outgrow a layer's other activations


def has_flash_attention(q: Tensor) -> bool:
    return (
        q.is_cuda
        and q.itemsize == 2
        and q.shape[-1] in range(8, 257, 8)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )


def attend_segment(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, for_learner: bool = False) -> Tensor:
    """Causal attention of a sequence's last `len(q)` tokens to all `len(k)` of them.

    The learner's reference pass has no gradient, but must round as the policy's does.
    """
    # In bfloat16, the backward pass of the CPU's fused kernel takes several times as long as plain products.
    if not (spec.softcap or (q.is_cpu and q.dtype == torch.bfloat16 and for_learner)):
        return _fused(q, k, v, spec)
    parts, end = [], len(k) - len(q)
    for queries in q.split(QUERIES_AT_ONCE):
        end += len(queries)
        inputs = queries, k[:end], v[:end], spec
        keep = end <= KEYS_WORTH_KEEPING or not q.requires_grad
        parts.append(_by_products(*inputs) if keep else checkpoint(_by_products, *inputs, use_reentrant=False))
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _mask(q: Tensor, k: Tensor, window: int | None) -> Tensor:
    """To add to the scores."""
    prefix = len(k) - len(q)
    hidden = q.new_full((len(q), len(k)), -torch.inf)
    return hidden.triu(prefix + 1) + hidden.tril(prefix - window) if window else hidden.triu_(prefix + 1)


def _fused(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
    mask = None if len(q) == len(k) <= (spec.window or len(k)) else _mask(q, k, spec.window)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    if not q.is_cpu:  # a GPU's memory-efficient kernel takes no grouped heads
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def _by_products(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
    (count, heads, dim), kv_heads = q.shape, k.shape[1]
    mask = _mask(q, k, spec.window).repeat(heads // kv_heads, 1)
    q, k = q.transpose(0, 1).reshape(kv_heads, -1, dim), k.permute(1, 2, 0)
    if spec.softcap:
        scores = spec.softcap * torch.tanh((q @ k).float() * (spec.scale / spec.softcap)) + mask
    else:
        scores = _scores(q, k, mask, spec.scale)
    out = scores.softmax(-1).to(v.dtype) @ v.transpose(0, 1)
    return out.view(heads, count, dim).transpose(0, 1)


def _scores(q: Tensor, k: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Less each row's top one. Rounding to 16 bits comes after the sum, so those near the top keep their digits."""
    with torch.no_grad():
        top = torch.baddbmm(mask, q, k, alpha=scale).float().amax(-1, keepdim=True).to(q.dtype)
    return torch.baddbmm(mask - top, q, k, alpha=scale)


def attend_to_all(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """For a vision tower in bfloat16 on the CPU, on [heads, tokens, dim]. Two heads' scores fit in the cache."""
    pairs = zip(*(x.contiguous().split(2) for x in (q, k, v)), strict=True)
    return torch.cat([_scores(q, k.mT, q.new_zeros(1), scale).softmax(-1) @ v for q, k, v in pairs])
