"""Ends the process of an actor that a local Ray counts as dead.

Ray asks such a process to exit. If it cannot connect to it, as with one that has been frozen for 20 s, it leaves the
process alone. A replica would then keep its GPU, and its replacement could never start.
"""

from contextlib import AbstractContextManager, suppress

import psutil

from sayso_cluster.launch.watching import every

_PERIOD_SECONDS = 2


def ending_dead_actors(node: str, raylet: psutil.Process) -> AbstractContextManager[None]:
    # The public way to list actors needs Ray's dashboard.
    from ray._private.state import actors

    def look() -> None:
        for actor in actors(actor_state_name="DEAD").values():
            if actor["Address"]["NodeID"] == node:
                with suppress(psutil.Error):
                    process = psutil.Process(actor["Pid"])
                    # The id may since have gone to another process.
                    if process.ppid() == raylet.pid and process.create_time() < actor["EndTime"] / 1000:
                        process.kill()

    return every(_PERIOD_SECONDS, look)
