"""Hosts that are network namespaces on one bridge. This process's own namespace holds the bridge and the clients."""

import itertools
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.commands import Server, alive, environment
from tests.e2e.checks import traced
from tests.helm.chart import eventually

# Each host sees a disk of its own at this path.
DISK = Path("/run/host")
PORT = 8000
_NUMBERS = {"head": 1, "a": 2, "b": 3, "clients": 254}


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


def _address(name):
    return f"10.77.0.{_NUMBERS[name]}"


def _plug(name, device, within=""):
    """Its neighbours are fixed. Otherwise the lack of an answer to ARP would tell it that a host has gone."""
    ip(f"{within} link set {device} address 02:00:00:00:00:{_NUMBERS[name]:02x} up")
    ip(f"{within} address add {_address(name)}/24 dev {device}")
    for other in _NUMBERS.keys() - {name}:
        ip(f"{within} neighbour add {_address(other)} lladdr 02:00:00:00:00:{_NUMBERS[other]:02x} dev {device}")


class Host:
    def __init__(self, name, folder):
        self.name, self.address, self.disk, self.link = name, _address(name), folder / name, f"to-{name}"
        self.url, self.server, self._runs = f"http://{self.address}:{PORT}", None, 0
        for part in ("tmp", "home", "runs"):
            (self.disk / part).mkdir(parents=True)
        ip(f"netns add {name}")
        ip(f"link add name {self.link} up master switch type veth peer name eth0 netns {name}")
        ip(f"-n {name} link set lo up")
        _plug(name, "eth0", f"-n {name}")

    def run(self, *args, key="any"):
        """Starts a command of Sayso's, and traces the addresses that it contacts."""
        self._runs += 1
        log = self.disk / f"runs/{self._runs}.log"
        inside = ["ip", "netns", "exec", self.name, "sh", "-c", f'mount --bind "$0" {DISK} && exec "$@"', self.disk]
        own = {"TMPDIR": DISK / "tmp", "HOME": DISK / "home", "HF_HOME": DISK / "home/models"}
        with log.open("w") as output:
            process = subprocess.Popen(
                list(map(str, [*inside, *traced(log.with_suffix(".trace")), *args])),
                env=environment(**own, RAY_AUTH_TOKEN_PATH=DISK / "token"),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self.server = Server(process, self.url, log, key)
        return self.server

    def poke(self, times):
        """Asks for its health from within, and waits for no answer."""
        request = f"exec 3<>/dev/tcp/127.0.0.1/{PORT}; printf 'GET /health HTTP/1.0\\r\\n\\r\\n' >&3; sleep 0.1"
        for _ in range(times):
            subprocess.run(["ip", "netns", "exec", self.name, "bash", "-c", request], check=True)

    def processes(self):
        found = []
        for pid in ip(f"netns pids {self.name}").split():
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return alive(found)

    def stop(self):
        self.server.process.terminate()
        assert self.server.process.wait(120) == 0, self.server.log.read_text()

    def kill(self):
        """As when the power fails, none of its processes sees another end."""
        while processes := self.processes():
            for number, process in itertools.product((signal.SIGSTOP, signal.SIGKILL), processes):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            time.sleep(0.1)
        if self.server:
            self.server.process.wait()

    @contextmanager
    def cut_off(self):
        """Its link stays up, and nothing that it sends or is sent arrives."""
        ip(f"link set {self.link} nomaster")
        try:
            yield
        finally:
            ip(f"link set {self.link} master switch")

    @contextmanager
    def far_away(self, *, delay_ms, loss_percent):
        """Delays and loses its packets in each direction. Not every kernel has netem."""
        ip("link add name far up type bridge")
        for tap, bridge in (("near-end", "switch"), ("far-end", "far")):
            ip(f"tuntap add {tap} mode tap")
            ip(f"link set {tap} up master {bridge}")
        wire = f"dpipe vde_plug tap://near-end = wirefilter -d {delay_ms} -l {loss_percent} = vde_plug tap://far-end"
        with subprocess.Popen(wire.split(), stdin=subprocess.DEVNULL, process_group=0) as process:
            try:
                eventually(lambda: all("LOWER_UP" in ip(f"link show {tap}") for tap in ("near-end", "far-end")))
                ip(f"link set {self.link} master far")
                yield
            finally:
                ip(f"link set {self.link} master switch")
                os.killpg(process.pid, signal.SIGKILL)
                for link in ("near-end", "far-end", "far"):
                    ip(f"link delete {link}")


@contextmanager
def three_hosts(folder):
    """Yields the head and two others. SAYSO_TEST_LOGS may name a folder for a copy of their logs."""
    DISK.mkdir(exist_ok=True)
    ip("link add name switch type bridge")
    _plug("clients", "switch")
    hosts = [Host(name, folder) for name in ("head", "a", "b")]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            ip(f"link delete {host.link}")
            ip(f"netns delete {host.name}")
        ip("link delete switch")
        if kept := os.environ.get("SAYSO_TEST_LOGS"):
            unwanted = shutil.ignore_patterns("model", "home", "sayso-*", "session_latest")
            # Sockets cannot be copied, and the error comes once all else has been.
            with suppress(shutil.Error):
                shutil.copytree(folder, Path(kept, folder.name), symlinks=True, ignore=unwanted, dirs_exist_ok=True)
