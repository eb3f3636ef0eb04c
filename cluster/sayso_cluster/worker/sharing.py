"""How replicas on one machine divide its cores and GPUs."""

import asyncio
import fcntl
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from sayso.operation.settings import Settings
from sayso.runtime.engines import hardware
from sayso.runtime.engines.placement import choose_engine

# The share of a GPU's memory that its replicas divide. The rest is left for their CUDA contexts.
_GPU_MEMORY_SHARE = 0.9


def take_share(settings: Settings, rank: int, first_core: int = 0) -> Settings:
    """Confines this process to its part of the machine. Ray only counts cores; it does not assign them.

    The cores before `first_core` are those of a catalog's earlier models.
    """
    gpus = settings.gpus_per_replica or 0
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        cores, count = hardware.cores(), settings.cpus_per_replica or 1
        mine = sorted({cores[(first_core + rank * count + index) % len(cores)] for index in range(count)})
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", ",".join(map(str, mine)))
        import torch

        torch.set_num_threads(len(mine))
    elif gpus < 1 and choose_engine(settings) == "vllm":
        share = {"gpu_memory_utilization": _GPU_MEMORY_SHARE * gpus}
        return settings.model_copy(update={"engine_args": share | settings.engine_args})
    return settings


@asynccontextmanager
async def turn_to_load(settings: Settings) -> AsyncIterator[None]:
    """Makes replicas that share a GPU load in turn, because vLLM measures its memory use on the whole GPU."""
    if not 0 < (settings.gpus_per_replica or 0) < 1:
        yield
        return
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace("/", "-")
    with Path(tempfile.gettempdir(), f"sayso-{os.getuid()}-gpu-{gpu}.lock").open("a") as lock:
        await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        yield
