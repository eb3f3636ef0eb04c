"""What must hold in both of Ray's modes."""

import http.client
import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from socket import SOCK_DGRAM, create_connection

import httpx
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


def assert_only_loopback(file, and_hosts=()):
    if not HAS_STRACE:
        pytest.skip("strace is not installed")
    calls = _without_unused_resolvers(file.read_text().splitlines())
    contacted = set(re.findall(r'port=htons\((\d+)\).*?inet_(?:addr\(|pton\(AF_INET6, )"([^"]*)"', "\n".join(calls)))
    assert contacted
    inside = {"::1", *(prefix + address for address in ("127.0.0.1", *and_hosts) for prefix in ("", "::ffff:"))}
    # Those ports would be a name look-up through a resolver on loopback, and the machine's syslog.
    assert {(port, address) for port, address in contacted if port in ("53", "514") or address not in inside} == set()


def assert_the_further_cases_pass(server):
    """Runs the scripts from outside the project that SAYSO_TEST_CASES lists."""
    if not (scripts := os.environ.get("SAYSO_TEST_CASES")):
        pytest.skip("SAYSO_TEST_CASES names no script of further cases")
    for script in scripts.split(os.pathsep):
        done = subprocess.run([sys.executable, script, server.url], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


def assert_javas_offer_of_http2_is_ignored(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk", **server.headers}
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=300)
    body = json.dumps({"state": "A box.", "questions": {"q": samples.noul()}})
    for _ in range(2):
        connection.request("POST", "/v1/systemone", body, offer)
        assert (
            json.load(connection.getresponse())["answers"]
            == server.ask("A box.", {"q": samples.noul()}).json()["answers"]
        )
    connection.close()


def half_a_request(server):
    """Returns a connection whose headers never end. It is opened early, so that other tests run in its minute."""
    connection = create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=90)
    connection.sendall(b"POST /v1/systemone HTTP/1.1\r\nHost: sayso\r\nX-Slow: ")
    return connection


def assert_the_server_closes(connection):
    with connection, connection.makefile("rb") as reply:
        # HAProxy says why, and uvicorn only closes.
        assert reply.read()[:12] in (b"", b"HTTP/1.1 408")


def assert_a_30_mb_state_is_too_long(server):
    response = server.ask("wet box " * 3_750_000, {"q": samples.noul()})
    assert (response.status_code, response.json()["detail"]["error_type"]) == (400, "max_tokens_exceeded")


def assert_a_client_that_leaves_has_its_work_dropped(server):
    """What was computed would be in the repeat cache."""
    replicas = server.replicas() or [psutil.Process(server.process.pid)]
    processes = [process for replica in replicas for process in (replica, *replica.children(recursive=True))]

    def cpu_seconds():
        return sum(process.cpu_times().user for process in alive(processes))

    state, questions = "A box.", {f"q{i}": samples.noul(f"{samples.words(120, i)}?") for i in range(4000)}
    connection, before = http.client.HTTPConnection(server.url.removeprefix("http://")), cpu_seconds()
    connection.request("POST", "/v1/systemone", json.dumps({"state": state, "questions": questions}), server.headers)
    while cpu_seconds() < before + 2:
        time.sleep(0.1)
    connection.close()
    while cpu_seconds() > before + 0.25:
        before = cpu_seconds()
        time.sleep(1)
    assert int(server.ask(state, {"q": questions["q3999"]}).headers["x-sayso-computed-tokens"]) > 0


def _without_the_token(port):
    """What a port says to HTTP and to gRPC."""
    import grpc

    with suppress(httpx.HTTPError):
        yield httpx.get(f"http://127.0.0.1:{port}/", trust_env=False, timeout=30).status_code
    # An unknown method is refused before any token is looked at.
    methods = ("CoreWorkerService/NumPendingTasks", "NodeManagerService/GetSystemConfig", "ObjectManagerService/Pull")
    methods += ("NodeInfoGcsService/GetAllNodeInfo", "ReporterService/HealthCheck")
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        for method in (*(f"/ray.rpc.{name}" for name in methods), "/ray.serve.ASGIService/HandleRequest"):
            try:
                channel.unary_unary(method)(b"", timeout=5)
                yield grpc.StatusCode.OK
            except grpc.RpcError as error:
                yield error.code()


def assert_every_socket_is_on_loopback_or_needs_rays_token(server):
    import grpc

    listening = {}
    for process in alive([psutil.Process(server.process.pid), *server.descendants()]):
        for socket in process.net_connections("inet"):
            if socket.status == psutil.CONN_LISTEN or (socket.type == SOCK_DGRAM and not socket.raddr):
                address = ipaddress.ip_address(socket.laddr.ip)
                listening[socket.laddr.port, getattr(address, "ipv4_mapped", None) or address] = process.cmdline()[:2]
    assert int(server.url.rpartition(":")[2]) in {port for port, _ in listening}
    unguarded = {}
    for (port, address), command in listening.items():
        if not address.is_loopback:
            replies = set(_without_the_token(port))
            if not replies & {401, grpc.StatusCode.UNAUTHENTICATED} or replies & {200, grpc.StatusCode.OK}:
                unguarded[f"{address}:{port}"] = command, replies
    assert unguarded == {}, unguarded
