"""A policy's present weights as a plain checkpoint would hold them, for a sampler that keeps its own copy."""

import re
from collections.abc import Iterator
from copy import deepcopy
from itertools import groupby
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from twogrpo.model import Policy


def checkpoint_tensors(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """One layer at a time, so that merging an adapter or splitting experts never copies the whole model."""
    for _, layer in groupby(_merged_tensors(policy.model), key=lambda item: re.findall(r"\.\d+\.", item[0])[:1]):
        yield from revert_weight_conversion(policy.model, dict(layer)).items()


def _merged_tensors(module: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if hasattr(module, "base_layer"):
        module = deepcopy(module)  # merging and unmerging in place would round the base a little more each step
        while hasattr(module, "base_layer"):
            module.merge()
            module = module.base_layer
    elif hasattr(module, "original_module"):  # an adapter's own copy of a whole layer
        module = module.modules_to_save[module.active_adapters[0]]
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor.detach()
    for name, child in module.named_children():
        yield from _merged_tensors(child, f"{prefix}{name}.")
