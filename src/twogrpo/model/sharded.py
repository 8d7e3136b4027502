"""A policy whose masters, gradients and optimiser state are spread over the ranks by FSDP2.

Between steps each rank also holds a gathered copy in the compute precision, so samplers see a plain model.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from twogrpo import ranks
from twogrpo.model.policy import Policy


class _Gate(nn.Module):
    """FSDP's hooks sit here and not on the model, which each rank can therefore run on its own when gathered."""

    def __init__(self, *parts: nn.Module) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


class ShardedPolicy(Policy):
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        """`model` is on the CPU. One layer at a time goes to the device, and only this rank's part stays."""
        super().__init__(model)
        self.device, self.shards, self._dtype = device, ranks.count(), dtype
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self.gates: dict[nn.Module | None, Any] = {layer: _Gate(layer) for layer in self.layers}
        # The root has the embeddings and the head. They stay whole after its pass, for the chunks of logits.
        self.gates[None] = _Gate(self.model, *self.gates.values())
        with ranks.lockstep():
            mesh = init_device_mesh(device.type, (self.shards,))
            done: set[nn.Parameter] = set()
            for layer, gate in self.gates.items():
                for parameter in set(gate.parameters()) - done:
                    parameter.data = parameter.data.to(device, torch.float32 if parameter.requires_grad else dtype)
                fully_shard(
                    gate, mesh=mesh, mp_policy=precision, reshard_after_forward=layer is not None, ignored_params=done
                )
                done = done | set(gate.parameters())
            self.trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
            self.masters = dict(self.trained)
            self.gates[None](int)  # FSDP takes the first gate that runs for the root
        self._gather()

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    def compute_in(self, dtype: torch.dtype) -> None:
        """FSDP casts as it gathers."""

    def refresh(self) -> None:
        self.version += 1

    def gated(self, function: Callable[..., Any], layer: nn.Module | None = None) -> Callable[..., Any]:
        return partial(self.gates[layer], function)

    def _gather(self) -> None:
        with ranks.lockstep():
            for gate in self.gates.values():
                gate.unshard()

    def _scatter(self) -> None:
        for gate in self.gates.values():
            gate.reshard()

    @contextmanager
    def scattered(self) -> Iterator[None]:
        self._scatter()
        yield
        self._gather()  # not after an error, when the others may not come

    @contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        self._swap(weights)
        try:
            yield
        finally:
            self._swap(weights)

    @torch.no_grad()
    def _swap(self, weights: Mapping[str, Any]) -> None:
        """In place, since FSDP keeps views of the shards."""
        self._scatter()
        for name, master in self.masters.items():
            own, other = master.to_local(), weights[name].to_local()  # type: ignore[attr-defined]
            kept = own.clone()
            own.copy_(other)
            other.copy_(kept)

    @torch.no_grad()
    def unsharded(self) -> Policy:
        self._scatter()
        whole = {}
        with ranks.lockstep():
            for parameter in self.model.parameters():
                tensor = parameter.full_tensor()
                whole[parameter] = nn.Parameter(tensor.to("meta" if ranks.rank() else "cpu"), parameter.requires_grad)
        for module in self.model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, whole[parameter])
        return Policy(self.adapter or self.model)
