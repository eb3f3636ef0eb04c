"""Runs in vLLM's engine process, and keeps questions out of a hybrid model's cache.

Every prompt would leave a checkpoint of the recurrent layers, as large as some 3,000 tokens of state. No later prompt
continues a question, so those checkpoints would do nothing but push the states out.
"""

from typing import Any

NAME = f"{__name__}.scheduler"
# The key in a request's `extra_args`.
TRANSIENT = "sayso_transient"


def scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """Stands where vLLM expects a class, and returns the scheduler that it would have chosen."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    built = kind(vllm_config=vllm_config, **arguments)
    coordinator = built.kv_cache_manager.coordinator
    cache_blocks = coordinator.cache_blocks

    def cache_unless_transient(request: Any, *args: Any, **kwargs: Any) -> None:
        # A block that was never cached is the first to be used again.
        if TRANSIENT not in (getattr(request.sampling_params, "extra_args", None) or ()):
            cache_blocks(request, *args, **kwargs)

    coordinator.cache_blocks = cache_unless_transient
    return built
