"""What must hold in both of Ray's modes."""

import http.client
import json
import os
import re
import shutil
import time

import psutil
import pytest

from tests import samples
from tests.commands import SAYSO, alive

HAS_STRACE = bool(shutil.which("strace") or os.environ.get("CI"))


def traced(file):
    """The command, with strace writing to `file` every address that any of its processes contacts."""
    calls = "--trace=connect,sendto,sendmsg,sendmmsg"
    # Daemonized, strace runs beside the command and not as its parent, so signals reach the command.
    return ["strace", "--daemonize", "-f", "--seccomp-bpf", "-s0", calls, "-o", file, *SAYSO] if HAS_STRACE else SAYSO


def _without_unused_resolvers(calls):
    """At its start, HAProxy points a UDP socket at each name server and closes it, which sends nothing."""
    for index, call in enumerate(calls):
        if match := re.match(r"(\d+ +)connect\((\d+), .*htons\(53\)", call):
            later = (c for c in calls[index + 1 :] if c.startswith(match[1]) and "resumed>" not in c)
            if not re.match(rf"\d+ +send\w+\({match[2]},", next(later, "")):
                continue
        yield call


def assert_only_loopback(file):
    if not HAS_STRACE:
        pytest.skip("strace is not installed")
    calls = _without_unused_resolvers(file.read_text().splitlines())
    contacted = set(re.findall(r'port=htons\((\d+)\).*?inet_(?:addr\(|pton\(AF_INET6, )"([^"]*)"', "\n".join(calls)))
    assert contacted
    loopback = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
    # Those ports would be a name look-up through a resolver on loopback, and the machine's syslog.
    assert {(port, address) for port, address in contacted if port in ("53", "514") or address not in loopback} == set()


def assert_a_30_mb_state_is_too_long(server):
    response = server.ask("wet box " * 3_750_000, {"q": samples.noul()})
    assert (response.status_code, response.json()["detail"]["error_type"]) == (400, "max_tokens_exceeded")


def assert_a_client_that_leaves_has_its_work_dropped(server):
    """What was computed would be in the repeat cache."""
    replicas = server.replicas() or [psutil.Process(server.process.pid)]
    processes = [process for replica in replicas for process in (replica, *replica.children(recursive=True))]

    def cpu_seconds():
        return sum(process.cpu_times().user for process in alive(processes))

    state, questions = "A box.", {f"q{i}": samples.noul(f"{samples.words(60, i)}?") for i in range(10_000)}
    connection, before = http.client.HTTPConnection(server.url.removeprefix("http://")), cpu_seconds()
    connection.request("POST", "/v1/systemone", json.dumps({"state": state, "questions": questions}), server.headers)
    while cpu_seconds() < before + 2:
        time.sleep(0.1)
    connection.close()
    while cpu_seconds() > before + 0.25:
        before = cpu_seconds()
        time.sleep(1)
    assert int(server.ask(state, {"q": questions["q9999"]}).headers["x-sayso-computed-tokens"]) > 0
