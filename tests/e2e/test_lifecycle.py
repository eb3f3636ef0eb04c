"""How `sayso serve` starts, fails and stops."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from sayso_cluster.launch import folders
from tests import samples
from tests.commands import SAYSO, alive, assert_fails_in_one_line, environment, free_port, sayso, serving
from tests.helm.chart import eventually
from tests.oracle import FLOAT32, assert_agrees, vector

ONE = {"q": samples.noul()}
TRANSFORMERS = ("--engine", "transformers")


@pytest.mark.long
def test_ctrl_c_lets_a_request_finish_and_leaves_no_process(smol):
    with serving(smol, *TRANSFORMERS) as server, ThreadPoolExecutor(1) as pool:
        processes, [replica] = server.descendants(), server.replicas()
        idle = replica.cpu_times().user
        slow = pool.submit(server.ask, samples.words(200, 0), samples.short_questions(60, 0))
        while replica.cpu_times().user < idle + 1 and not slow.done():
            time.sleep(0.05)
        # A terminal signals the whole process group.
        os.killpg(server.process.pid, signal.SIGINT)
        while (late := server.get("/health")).status_code == 200:
            time.sleep(0.05)
        assert (late.status_code, late.json()["detail"]["message"]) == (503, "The server is stopping.")
        assert len(slow.result().json()["answers"]) == 60
        assert server.process.wait(120) == 0
        assert alive(processes) == []
        assert "Loading the model: 0 of 1 replicas ready" in server.log.read_text()
        assert "Traceback" not in server.log.read_text()


@pytest.mark.long
def test_a_stop_while_loading_leaves_no_process(llama):
    with serving(llama, *TRANSFORMERS, until="Loading the model") as server:
        processes = server.descendants()
        server.process.terminate()
        assert server.process.wait(120) == 0
        assert alive(processes) == []
        assert "Traceback" not in server.log.read_text()


@pytest.mark.long
@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux has HAProxy mode, and these addresses on loopback")
@pytest.mark.parametrize(("host", "address"), [("127.0.0.2", "127.0.0.2"), ("::1", "[::1]")])
def test_haproxy_is_the_default_and_serves_on_the_given_host_alone(llama, host, address):
    with serving(llama, *TRANSFORMERS, "--host", host) as server:
        assert server.named("haproxy")
        with pytest.raises(httpx.ConnectError):
            server.get("/health")
        server.url = server.url.replace("127.0.0.1", address)
        assert server.ask("A box.", ONE).status_code == 200


@pytest.mark.long
@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux has HAProxy mode")
def test_haproxy_starts_under_a_low_limit_on_open_files_in_the_longest_temporary_folder(llama):
    with tempfile.TemporaryDirectory(prefix="x" * 10, dir="/tmp") as folder:
        assert len(folder) == 23
        with serving(llama, *TRANSFORMERS, command=["prlimit", "--nofile=4096", *SAYSO], TMPDIR=folder) as server:
            assert server.named("haproxy")
            assert server.ask("A box.", ONE).status_code == 200


def assert_gateways_share_a_rate_and_outlive_its_actor(server, key, rate):
    """The bodies are empty, so a request that is let in gets a 422 and costs no replica anything."""
    with httpx.Client(headers={"authorization": f"Bearer {key}"}, timeout=30, trust_env=False) as client:

        def flood(seconds):
            """Returns the requests let in each second."""
            statuses, end = [], time.monotonic() + seconds
            while time.monotonic() < end:
                statuses.append(client.post(f"{server.url}/v1/systemone", json={}).status_code)
                time.sleep(0.02)
            assert set(statuses) == {422, 429}
            return statuses.count(422) / seconds

        def holds():
            return flood(4) == pytest.approx(rate, rel=0.2)

        [actor] = eventually(lambda: server.named("ray::RateTotals"), server.log.read_text)
        eventually(holds, server.log.read_text, period=0)
        actor.suspend()
        assert flood(4) >= 0.5 * rate
        actor.kill()
        eventually(lambda: set(server.named("ray::RateTotals")) - {actor}, server.log.read_text)
        eventually(holds, server.log.read_text, period=0)


def test_a_dead_replica_or_frozen_proxy_is_passed_over_none_left_is_503_and_a_dead_ray_ends_the_command(llama):
    flags = ("--replicas", 2, "--gateways", 2, "--repeat-cache-mib", 0, "--no-haproxy")
    with serving(llama, *TRANSFORMERS, *flags, SAYSO_API_KEYS="any,limited rate=4") as server:
        assert_gateways_share_a_rate_and_outlive_its_actor(server, "limited", 4)

        states = [f"ticket {i}" for i in range(24)]
        before = [server.ask(state, ONE) for state in states]
        homes = [response.headers["x-sayso-replica"] for response in before]
        assert len(set(homes)) == 2
        assert [server.ask(state, ONE).headers["x-sayso-replica"] for state in states] == homes

        server.replicas()[0].kill()
        for state, response in zip(states, before, strict=True):
            assert_agrees(
                server.ask(state, ONE).json()["answers"]["q"], vector(response.json()["answers"]["q"]), FLOAT32
            )

        [proxy] = [process for process in alive(server.descendants()) if process.name().startswith("ray::ProxyActor")]
        proxy.suspend()
        server.wait_for("Ray's proxy had frozen, and is being replaced.")
        psutil.wait_procs([proxy], timeout=30)
        statuses = []
        while 200 not in statuses and len(statuses) < 1000:
            with suppress(httpx.TransportError):
                statuses.append(server.ask("ticket", ONE).status_code)
            time.sleep(0.02)
        assert set(statuses) - {503} == {200}

        def keep_killing(replies):
            while not all(reply.done() for reply in replies):
                for replica in server.replicas():
                    replica.kill()
                time.sleep(0.2)

        for replica in server.replicas():
            replica.kill()
        with ThreadPoolExecutor(2) as pool:
            replies = [pool.submit(server.ask, "ticket", ONE), pool.submit(server.get, "/health")]
            keep_killing(replies)
        assert [reply.result().status_code for reply in replies] == [503, 503]

        processes = server.descendants()
        next(process for process in alive(processes) if process.name() == "raylet").kill()
        assert server.process.wait(120) == 1
        assert "sayso: Ray's raylet process has died" in server.log.read_text()
        psutil.wait_procs(processes, timeout=30)
        assert alive(processes) == []


@pytest.mark.long
def test_the_terminal_says_why_a_replica_does_not_restart_and_a_killed_server_leaves_no_token(llama, copy_of):
    weights = (folder := copy_of(llama)) / "model.safetensors"
    with serving(folder, *TRANSFORMERS) as server:
        sound, [replica] = weights.read_bytes(), server.replicas()
        token = Path(replica.environ()["RAY_AUTH_TOKEN_PATH"])
        replica.kill()
        os.truncate(weights, 100_000)
        server.wait_for("A replica did not start, and Ray will try again.")
        assert "weights cannot be loaded" in server.log.read_text()
        weights.write_bytes(sound)
        server.wait_for("Every replica is ready again.")
        assert server.ask("A box.", ONE).status_code == 200

        processes = server.descendants()
        assert token.exists()
        server.process.kill()
        # Ray's agents first try for a minute to reach its control process.
        psutil.wait_procs(processes, timeout=180)
        assert (alive(processes), token.parent.exists()) == ([], False)


@pytest.mark.long
def test_a_replica_that_cannot_load_is_one_line(llama, copy_of):
    folder = copy_of(llama)
    os.truncate(folder / "model.safetensors", 100_000)
    assert_fails_in_one_line(sayso("serve", folder, *TRANSFORMERS, "--port", free_port()), "weights cannot be loaded")


@pytest.mark.vllm
@pytest.mark.long
def test_a_vllm_that_lacks_memory_for_its_cache_is_one_line(llama):
    result = sayso("serve", llama, "--engine", "vllm", "--cache-gib", 0.001, "--port", free_port())
    assert_fails_in_one_line(result, "vLLM did not start", "memory")


HEAD = """
import sys
from sayso_cluster.launch.local import start_ray

with start_ray(cpus=2):
    import ray

    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@pytest.mark.long
def test_serve_joins_a_running_ray_and_leaves_it_running(llama):
    auth = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD], env=environment(**auth), **pipes) as head:
        joining = (llama, *TRANSFORMERS, "--ray-address", head.stdout.readline().strip())
        with serving(*joining, **auth) as server:
            assert server.ask("A box.", ONE).status_code == 200
            assert server.descendants() == []
        assert server.process.returncode == 0
        assert_fails_in_one_line(sayso("serve", *joining, "--replicas", 3, **auth), "Too few CPUs")
        assert head.poll() is None


def test_a_call_to_ray_after_the_shutdown_starts_no_new_ray():
    program = """
from unittest import mock
from sayso_cluster.launch import local
local._prepare(loopback=True)
import ray
with mock.patch.object(ray, "init") as init:
    try:
        ray.get_actor("any")
    except ray.exceptions.RaySystemError:
        print(init.call_count)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "0\n"


def test_a_servers_own_haproxy_ends_with_its_folder_and_another_stays(tmp_path):
    (haproxy := tmp_path / "haproxy").symlink_to(shutil.which("sh"))
    with folders.private_folder() as folder:
        ours, other = (
            subprocess.Popen([haproxy, "-c", "read -r _", place / "haproxy.cfg"], stdin=subprocess.PIPE)
            for place in (folder, tmp_path)
        )
    with ours, other:
        assert (ours.wait(30), other.poll(), folder.exists()) == (-signal.SIGKILL, None, False)
