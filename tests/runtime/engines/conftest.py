import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def give_way(request):
    """In a lane of their own, these tests take one core, and yield it to the other lane's Ray workers at nice 15."""
    if hasattr(request.config, "workerinput") and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        os.nice(19)
        # On one core vLLM needs no worker process, whose imports are a third of each start.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
