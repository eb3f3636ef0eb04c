"""Adapts `scaling` to Ray Serve's autoscaler."""

import dataclasses
from typing import Any

from ray.serve.config import AutoscalingContext

from sayso.operation import metrics
from sayso.operation.settings import Settings
from sayso.runtime.engines import hardware
from sayso.runtime.scheduler.meters import Load
from sayso_cluster import exporter, scaling

# Ray restarts every replica when a policy's arguments change, and none when target_ongoing_requests does.
# So that field holds the target, in thousands of tokens.
_TARGET_UNIT = 1000
# By default, gateways may be added until there is one for so many cores, which leaves the rest to the replicas and Ray.
_CORES_PER_GATEWAY = 4


def config(settings: Settings) -> dict[str, Any]:
    """Returns the engine deployment's `autoscaling_config`. The chart writes the same."""
    least, most = settings.replica_bounds
    return {
        "min_replicas": least,
        "max_replicas": most,
        # Even with a minimum of 0, one replica starts, to show that the model loads.
        **({} if least else {"initial_replicas": 1}),
        "target_ongoing_requests": settings.target_tokens / _TARGET_UNIT,
        **_timing(settings),
        "policy": {"policy_function": f"{__name__}:{Policy.__name__}", "policy_kwargs": {"model": settings.name}},
    }


def most_gateways(settings: Settings) -> int:
    return settings.max_gateways or max(settings.gateways, len(hardware.cores()) // _CORES_PER_GATEWAY)


def gateway_config(settings: Settings) -> dict[str, Any]:
    """Returns the gateway deployment's `autoscaling_config`. The chart writes the same."""
    return {
        "min_replicas": settings.gateways,
        "max_replicas": most_gateways(settings),
        **_timing(settings),
        "policy": {"policy_function": f"{__name__}:{gateway_policy.__name__}"},
    }


def _timing(settings: Settings) -> dict[str, float]:
    return {
        "upscale_delay_s": settings.scale_up_seconds,
        "downscale_delay_s": settings.scale_down_seconds,
        "look_back_period_s": 10,
        "metrics_interval_s": 2,
    }


def gateway_policy(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Follows the gateways' CPU. Their requests in flight would say only how slow the replicas are."""
    cores = list((context.aggregated_metrics or {}).get(scaling.CORES, {}).values())
    return scaling.wanted_gateways(cores) if cores else context.target_num_replicas, {}


class Policy:
    """Runs in Serve's controller, about ten times a second."""

    def __init__(self, model: str) -> None:
        self._record = exporter.recorder(model)

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        stats = context.aggregated_metrics or {}
        names = [field.name for field in dataclasses.fields(Load)]
        loads = [Load(*(stats[name][replica] for name in names)) for replica in stats.get(names[0], ())]
        target = context.config.target_ongoing_requests * _TARGET_UNIT  # type: ignore[union-attr]
        capacity = scaling.capacity(loads, target, context.policy_state.get("capacity"))
        wanted = context.target_num_replicas
        if loads:
            queued, running = context.total_queued_requests, context.current_num_replicas
            wanted = scaling.wanted(loads, queued, running, target, capacity)
        self._record(metrics.REPLICAS_WANTED, wanted)
        self._record(metrics.REPLICAS_MAX, context.capacity_adjusted_max_replicas)
        return wanted, {"capacity": capacity}
