"""This machine's GPUs, cores and memory."""

import os
from pathlib import Path

import psutil


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def gpu_has_bfloat16() -> bool:
    """GPUs have bfloat16 from compute capability 8.0, the A100's. A T4 has 7.5."""
    import torch

    return torch.cuda.get_device_capability() >= (8, 0)


def cpu_has_bfloat16() -> bool:
    """AMD's processors multiply in it from Zen 4, and Intel's Xeons from Sapphire Rapids. Others emulate it, slowly."""
    import torch

    # ATEN_CPU_CAPABILITY may hold torch to older instructions.
    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return uses_avx512 and onednn_takes_bfloat16() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def onednn_takes_bfloat16() -> bool:
    """It does with AVX-512, if only by emulation."""
    import torch

    has_onednn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return has_onednn and bool(torch.cpu.get_capabilities().get("avx512_bw"))


def cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def free_memory(device: str) -> int:
    """Returns the bytes that a model may take on one device."""
    if device == "cuda":
        import torch

        # This is the total, because reading what is free would leave a CUDA context in this process.
        return int(torch.cuda.get_device_properties(0).total_memory)
    return min(psutil.virtual_memory().available, _container_limit())


def _container_limit() -> int:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            return int(Path("/sys/fs/cgroup", name).read_text())
        except (OSError, ValueError):
            continue
    return psutil.virtual_memory().total
