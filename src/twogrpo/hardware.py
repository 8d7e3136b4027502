"""The device, its precision and its memory."""

import ctypes
import gc
import platform

import psutil
import torch

from twogrpo import ranks
from twogrpo.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def choose_device(name: str = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    if not available[name]:
        raise UserError(f"torch finds no {name} device here. Leave --device out to use the best one present.")
    if ranks.count() > 1 and name != "cpu":
        if ranks.on_this_node() > torch.cuda.device_count():
            raise UserError(
                f"torchrun started {ranks.on_this_node()} ranks on a node with {torch.cuda.device_count()} CUDA "
                "devices. Give each rank a GPU with --nproc-per-node gpu, or add --device cpu."
            )
        torch.cuda.set_device(ranks.launched("LOCAL_RANK"))
    return torch.device(name, torch.cuda.current_device()) if name == "cuda" else torch.device(name)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` means 16 bits only where the hardware is fast at them."""
    if name != "auto":
        return getattr(torch, name)  # type: ignore[no-any-return]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    features = torch.cpu.get_capabilities()
    fast = device.type == "cpu" and (features.get("avx512_bf16") or features.get("amx_bf16"))
    return torch.bfloat16 if fast else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = min(
            free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device)
        )
        return int(allowed) - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available // ranks.on_this_node()


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def release_memory(device: torch.device) -> None:
    """Sampling and learning want memory in different shapes, so each gets what the other has freed."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        glibc = ctypes.CDLL(None)  # keep it in the process: faulting large tensors in again and again is slow
        glibc.mallopt(_M_MMAP_MAX, 0)
        glibc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def give_back_memory(device: torch.device) -> None:
    """To the system, once a model is no longer in use."""
    gc.collect()
    release_memory(device)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
