"""The engine deployment: one pipeline for each GPU, or for each share of the cores."""

import dataclasses
import os

from ray import serve

from sayso import hardware
from sayso.decision import Provenance, Request, Result
from sayso.errors import SaysoError
from sayso.settings import Settings

# The share of a GPU's memory that vLLM takes when it has the GPU to itself.
_GPU_MEMORY_SHARE = 0.9


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        from sayso.pipeline import Pipeline

        context = serve.get_replica_context()
        self._id = context.replica_id.unique_id
        self._pipeline = await Pipeline.load(_take_share(settings, context.rank.local_rank if context.rank else 0))

    async def decide(self, request: Request, ticket: None = None) -> Result | SaysoError:
        """`ticket` is for the router. Errors are returned, since Ray logs raised ones as faults."""
        try:
            return dataclasses.replace(await self._pipeline.decide(request), replica=self._id)
        except SaysoError as error:
            return error

    async def describe(self, ticket: None = None) -> Provenance | SaysoError:
        try:
            self._pipeline.engine.check()
        except SaysoError as error:
            return error
        return self._pipeline.provenance

    async def check_health(self) -> None:
        self._pipeline.engine.check()

    async def close(self) -> None:
        self.__del__()

    def __del__(self) -> None:
        # Ray calls this itself, and then again when the object is collected.
        if pipeline := self.__dict__.pop("_pipeline", None):
            pipeline.engine.close()


def _take_share(settings: Settings, rank: int) -> Settings:
    """Confines this process to its part of the machine. Ray only counts cores; it does not assign them."""
    gpus = settings.gpus_per_replica or 0
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        cores, count = hardware.cores(), settings.cpus_per_replica or 1
        mine = sorted({cores[(rank * count + index) % len(cores)] for index in range(count)})
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", ",".join(map(str, mine)))
        import torch

        torch.set_num_threads(len(mine))
    elif gpus < 1 and hardware.choose_engine(settings) == "vllm":
        share = {"gpu_memory_utilization": _GPU_MEMORY_SHARE * gpus}
        return settings.model_copy(update={"engine_args": share | settings.engine_args})
    return settings
