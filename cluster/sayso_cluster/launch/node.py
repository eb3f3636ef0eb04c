"""A program that runs one Ray node of a host that joins. Ray ends a process that loses the head, so this is apart.

Its argument is the node's parameters as JSON. It prints the node's id and its folder. SIGTERM drains the node, and the
end of its standard input stops it at once.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
from ray._common.utils import get_default_ray_temp_dir
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.state import state
from ray._raylet import GcsClientOptions  # type: ignore[attr-defined]

from sayso_cluster.launch import folders
from sayso_cluster.launch.dead_actors import ending_dead_actors


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(parameters: str) -> None:
    # The parent decides what Ctrl-C and a closed terminal mean.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # `ray start` does the same, but refuses to run with the variable that keeps Ray from looking for its address.
    node = Node(RayParams(**json.loads(parameters), temp_dir=get_default_ray_temp_dir()), head=False)
    state._initialize_global_state(GcsClientOptions.create(node.gcs_address, node.cluster_id.hex(), False, False))
    raylet, session = node.all_processes["raylet"][0].process, Path(node.get_session_dir_path())
    with folders.session_folder(session), ending_dead_actors(node.node_id, psutil.Process(raylet.pid)):
        print(node.node_id, session, flush=True)
        while raylet.poll() is None:
            time.sleep(0.5)


if __name__ == "__main__":
    main(sys.argv[1])
