"""Running `sayso` as a user does."""

import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

ROOT = Path(__file__).parent.parent
SAYSO = [shutil.which("sayso", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")]
# These lie above Ray's own ports, and below those that the system hands out. One of those could be given to another
# socket between a test's choosing it and its server's start. Each process starts at another place among them.
_FIRST_PORT, _LAST_PORT = 20_000, 32_768
_PORTS = (_FIRST_PORT + at % (_LAST_PORT - _FIRST_PORT) for at in itertools.count(997 * os.getpid()))


def program(name):
    if found := shutil.which(name, path=f"{ROOT / '.cache/programs/bin'}{os.pathsep}{os.environ['PATH']}"):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(
        f"{name} is not installed; `make test` fetches most programs if it finds micromamba"
    )


def environment(**more):
    """Models are fetched beforehand, so a command under test has no reason to leave this machine."""
    return os.environ | {"HF_HUB_OFFLINE": "1"} | {name: str(value) for name, value in more.items()}


def sayso(*args, stdin="", **env):
    command = [*SAYSO, *map(str, args)]
    return subprocess.run(command, input=stdin, env=environment(**env), capture_output=True, text=True, timeout=600)


def assert_fails_in_one_line(result, *phrases):
    *progress, last = result.stderr.strip().splitlines()
    assert result.returncode == 1, result.stderr
    assert last.startswith("sayso: "), result.stderr
    assert all(phrase in last for phrase in phrases), last
    assert not any("Traceback" in line or "Error" in line for line in progress), result.stderr


def free_port():
    for port in itertools.islice(_PORTS, _LAST_PORT - _FIRST_PORT):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port is free.")


def just_closed_port():
    """A port as a server leaves it when it stops with a client connected. The system holds it for a minute."""
    with socket.create_server(("127.0.0.1", free_port())) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log: Path
    key: str = "any"

    @property
    def headers(self):
        return {"authorization": f"Bearer {self.key}"}

    def ask(self, state, questions, **fields):
        return self.post("/v1/systemone", **{"model": "jev-latest", "state": state, "questions": questions, **fields})

    def post(self, path, **body):
        return httpx.post(self.url + path, json=body, headers=self.headers, timeout=300, trust_env=False)

    def get(self, path):
        return httpx.get(self.url + path, headers=self.headers, timeout=60, trust_env=False)

    def logs(self):
        """Returns the server's own output, and then the files of a cluster's log folder."""
        folders = re.findall("Logs are in (.+)", self.log.read_text())
        return [self.log, *(path for folder in folders for path in Path(folder).rglob("*") if path.is_file())]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def named(self, title):
        found = []
        for process in alive(self.descendants()):
            with suppress(psutil.Error):
                found += [process] if title in " ".join(process.cmdline()) else []
        return found

    def replicas(self):
        return self.named("ServeReplica:sayso:engine")

    def wait_for(self, text, seconds=600):
        deadline = time.monotonic() + seconds
        while text not in self.log.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@contextmanager
def serving(*args, command=SAYSO, until="Sayso is serving", cwd=None, **env):
    """Each start is also a test that `sayso serve` can take its port again straight after a stop."""
    with listening([*command, "serve", *args], until, cwd, just_closed_port(), **env) as server:
        yield server


@contextmanager
def listening(command, until, cwd=None, port=None, **env):
    """Runs a server that takes `--port`, and enters once it has printed `until`."""
    port = port or free_port()
    with tempfile.NamedTemporaryFile("w") as log:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            env=environment(**env),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            # Not a new session: Linux shares a core equally among sessions, so the other lane's nice would not count.
            process_group=0,
        )
        server = Server(process, f"http://127.0.0.1:{port}", Path(log.name))
        try:
            server.wait_for(until)
            yield server
        finally:
            if process.poll() is None:
                ours = server.descendants()
                process.send_signal(signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(120)
                process.kill()
                for straggler in alive(ours):
                    with suppress(psutil.NoSuchProcess):
                        straggler.kill()
