"""Keeps this machine in a head's cluster: it joins, and joins again whenever it has been dropped."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import httpx
import psutil

from sayso.errors import ResourceError, one_line
from sayso.operation.settings import DRAIN_SECONDS, ModelSettings
from sayso.runtime.engines import hardware
from sayso.runtime.engines.placement import check_memory, place
from sayso.runtime.formats import open_checkpoint
from sayso.runtime.replica import precision
from sayso_cluster.head import Description, Head, versions
from sayso_cluster.launch import failures, folders, haproxy, local, preflight
from sayso_cluster.launch.frozen_proxy import ending_frozen_proxies

# It is longer than the head remembers its list of nodes, so that a new node is on that list.
_LOOK_SECONDS = 2


def stay_joined(address: str, report: Callable[[str], None]) -> NoReturn:
    head, checked, is_waiting = Head(address), None, False
    while True:
        try:
            if (description := head.describe()) != checked:
                check_host(head, description, report)
                checked = description
            is_waiting = False
            report(_serve(head, description, report))
        except (httpx.TransportError, ConnectionError) as error:
            if not is_waiting:
                report(f"Waiting for the head at {head.address}: {one_line(error)}")
            is_waiting = True
            time.sleep(_LOOK_SECONDS)


def check_host(head: Head, description: Description, report: Callable[[str], None]) -> None:
    """Refuses what would fail in every replica here, or answer differently."""
    if description.version != versions():
        raise ResourceError(f"The head runs Sayso {description.version}, and this host {versions()}.")
    if description.haproxy and (obstacle := haproxy.obstacle()):
        raise ResourceError(f"The head is in HAProxy mode, which {obstacle}. Or give the head --no-haproxy.")
    for flag, port in (("--port", description.port), ("--metrics-port", description.metrics_port)):
        if port:
            preflight.listen("0.0.0.0", port, f"{flag} on the head, unless this host has already joined").close()
    try:
        preflight.check_ray_address(description.ray_address)
    except ResourceError as error:
        raise ResourceError(f"{error} Open every TCP port between the hosts.") from None
    if description.decision_log:
        preflight.check_decision_log(description.decision_log)
    for name, model in description.models.items():
        settings = ModelSettings.parse(model.settings)
        report(f"Checking {settings.model}")
        checkpoint = open_checkpoint(settings)
        if not settings.is_remote:
            try:
                placement = place(loading := precision.for_checkpoint(settings, checkpoint), checkpoint.weights)
                check_memory(checkpoint.weights, loading, placement)
                report(f"Here it runs on the {placement.engine} engine, on the {placement.device}.")
            except ResourceError as error:
                # A catalog's other models may suit this host.
                if len(description.models) == 1:
                    raise
                report(f"It cannot run here. {error}")
            checkpoint.weights.fetch()
        head.check_model(name, checkpoint)


def _serve(head: Head, description: Description, report: Callable[[str], None]) -> str:
    """Runs a Ray node, and returns why it has stopped."""
    try:
        with socket.create_connection((head.host, head.port), timeout=5) as route:
            address = route.getsockname()[0]
    except OSError as error:
        raise ConnectionError(one_line(error)) from error
    parameters = {
        "gcs_address": description.ray_address,
        "node_ip_address": address,
        "num_cpus": len(hardware.cores()),
        "num_gpus": hardware.gpu_count(),
        "object_store_memory": local.OBJECT_STORE_BYTES,
        "metrics_export_port": description.metrics_port,
    }
    with ExitStack() as stack:
        private = stack.enter_context(folders.private_folder())
        environment = local.node_environment(private, haproxy=description.haproxy, across_hosts=True)
        log = private / "node.log"
        node, note_processes = stack.enter_context(_running(json.dumps(parameters), environment, log))
        assert node.stdout
        if not (started := node.stdout.readline().strip()):
            time.sleep(_LOOK_SECONDS)
            return f"Ray did not start, and will be tried again: {failures.cause(log.read_text(errors='replace'))}"
        node_id, _, session = started.partition(" ")
        report(f"Logs are in {session}/logs")
        report(f"Joined {head.address} as {address}. Once it has loaded, it serves at port {description.port}.")
        stack.enter_context(ending_frozen_proxies(f"http://127.0.0.1:{description.port}", report))
        try:
            while True:
                time.sleep(_LOOK_SECONDS)
                note_processes()
                if reason := "Ray has stopped on this host." if node.poll() is not None else _dropped(head, node_id):
                    return reason
        except KeyboardInterrupt:
            report("Leaving once the requests in flight are answered. Press Ctrl-C again to stop now.")
            node.terminate()
            with suppress(subprocess.TimeoutExpired):
                node.wait(DRAIN_SECONDS)
            raise


def _dropped(head: Head, node_id: str) -> str | None:
    """A head that is only silent is no reason to stop answering."""
    try:
        return None if head.counts_in(node_id) else "The head has given this host up, so it joins again."
    except httpx.TransportError as error:
        is_refused = isinstance(error.__cause__ and error.__cause__.__context__, ConnectionRefusedError)
        return "The head has stopped." if is_refused else None


@contextmanager
def _running(
    parameters: str, environment: dict[str, str], log: Path
) -> Iterator[tuple["subprocess.Popen[str]", Callable[[], None]]]:
    """Also yields a function that notes the node's processes, which are no longer its descendants once it has died."""
    command, ours = [sys.executable, "-P", "-m", f"{__package__}.node", parameters], set[psutil.Process]()

    def note_processes() -> None:
        ours.difference_update([process for process in ours if not process.is_running()])
        with suppress(psutil.NoSuchProcess):
            ours.update([root, *root.children(recursive=True)])

    pipe = subprocess.PIPE
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, env=os.environ | environment, stdin=pipe, stdout=pipe, stderr=errors, text=True
        ) as node,
    ):
        root = psutil.Process(node.pid)
        try:
            yield node, note_processes
        finally:
            note_processes()
            local.end(ours)
