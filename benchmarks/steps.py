"""Schedulers that count vLLM's steps. They run in its engine process, and add a byte to a file for each step."""

import os
from functools import partial, wraps
from typing import Any

from sayso.runtime.engines.vllm.plugins.scheduler import scheduler

# The variable that names the file.
FILE = "SAYSO_BENCH_STEPS"


def attention(**arguments: Any) -> Any:
    built, file = scheduler(**arguments), os.open(os.environ[FILE], os.O_WRONLY | os.O_APPEND)
    schedule = built.schedule

    def counted(*args: Any, **kwargs: Any) -> Any:
        step = schedule(*args, **kwargs)
        if step.total_num_scheduled_tokens:
            os.write(file, b".")
        return step

    built.schedule = counted
    return built


# Sayso makes its changes only under a name that leads to its own scheduler.
hybrid = wraps(scheduler)(partial(attention))
