"""A head's answers to other hosts, on loopback and without Ray. `make test-hosts` has the rest."""

import asyncio
import socket
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import version

import pytest

from sayso.errors import CheckpointError, ResourceError, SettingsError
from sayso.operation.settings import Settings
from sayso_cluster import copies, head, sizing
from sayso_cluster.copies import Copy
from sayso_cluster.launch import joining, preflight
from sayso_cluster.launch.head_server import answering
from tests.commands import free_port
from tests.helm.chart import eventually


@pytest.fixture(autouse=True)
def token(tmp_path, monkeypatch):
    (file := tmp_path / "token").write_text("secret\n")
    monkeypatch.setenv(head.TOKEN_VARIABLE, str(file))
    monkeypatch.setattr(copies, "POLL_SECONDS", 0.02)
    return file


@contextmanager
def a_head(*files, port=0, **changes):
    fields = {"version": version("sayso"), "ray_address": "", "haproxy": False, "port": free_port(), "models": {}}
    description = head.Description(metrics_port=None, **fields | changes)
    with (
        socket.create_server(("127.0.0.1", port)) as listener,
        answering(listener, description, files, lambda node: node == "alive"),
    ):
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def check_host(address):
    joining.check_host(asked := head.Head(address), asked.describe(), print)


def test_a_head_answers_only_its_token_and_only_about_its_own_files(tmp_path, token):
    (shared := tmp_path / "routes").write_text("{}")
    with a_head(shared) as address:
        asked = head.Head(address)
        assert [asked.get("/file", name=str(file)).status_code for file in (shared, token)] == [200, 404]
        token.write_text("another")
        with pytest.raises(ResourceError, match="refuses this token"):
            head.Head(address).get("/file", name=str(shared))


def test_a_host_leaves_a_head_that_has_stopped_or_dropped_it_and_stays_with_a_silent_one(monkeypatch):
    with a_head() as address:
        assert joining._dropped(head.Head(address), "alive") is None
        assert "joins again" in joining._dropped(head.Head(address), "dead")
    assert joining._dropped(head.Head(address), "alive") == "The head has stopped."
    monkeypatch.setattr(head, "_NODE_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert joining._dropped(head.Head(f"127.0.0.1:{silent.getsockname()[1]}"), "alive") is None


def test_a_copy_is_replaced_rewritten_and_removed_as_its_origin_is(tmp_path):
    (origin := tmp_path / "keys").write_text("first")
    with a_head(origin) as address, closing(Copy(address, origin)) as copy:
        assert (copy.path.read_text(), copy.path != origin) == ("first", True)
        inode = copy.path.stat().st_ino
        origin.write_text("in place")
        eventually(lambda: copy.path.read_text() == "in place", period=0.02)
        assert copy.path.stat().st_ino == inode
        (draft := tmp_path / "draft").write_text("renamed")
        draft.replace(origin)
        eventually(lambda: copy.path.read_text() == "renamed", period=0.02)
        assert copy.path.stat().st_ino != inode
        origin.unlink()
        eventually(lambda: not copy.path.exists(), period=0.02)


async def test_the_first_requests_after_a_silence_wait_for_what_has_changed(tmp_path):
    (origin := tmp_path / "fits").write_text("old")
    port, applied = free_port(), []

    async def apply(path):
        await asyncio.sleep(0.01)
        applied.append(path.read_text())

    async def request():
        await copy.catch_up(apply)
        return list(applied)

    with ExitStack() as stack:
        with a_head(origin, port=port) as address:
            copy = stack.enter_context(closing(Copy(address, origin)))
        origin.write_text("newer")
        eventually(lambda: copy._lost_at, period=0.02)
        assert (await request(), copy.path.read_text()) == ([], "old")
        with a_head(origin, port=port):
            assert await asyncio.gather(request(), request()) == [["newer"], ["newer"]]


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_host_with_other_files_under_the_same_path_is_refused(llama, copy_of, open_checkpoint, file):
    folder = copy_of(llama)
    model = head.Model(settings={"model": str(folder)}, fingerprint=head.fingerprint(open_checkpoint(llama)))
    with a_head(models={"m": model}) as address:
        check_host(address)
        content = (folder / file).read_bytes()
        (folder / file).write_bytes(content + b" " if file.endswith("json") else content[:-1] + b"x")
        with pytest.raises(CheckpointError, match="other weights or another tokenizer"):
            check_host(address)


def test_a_host_with_another_sayso_or_a_taken_port_is_refused():
    with a_head(version="0.0.1") as address, pytest.raises(ResourceError, match=r"The head runs Sayso 0\.0\.1"):
        check_host(address)
    with a_head() as address:
        taken = head.Head(address).describe().port
        with socket.create_server(("127.0.0.1", taken)), pytest.raises(ResourceError, match="--port on the head"):
            check_host(address)


@pytest.mark.parametrize(
    ("given", "refusal"),
    [
        ({"host": "127.0.0.1"}, "Pass --host 0.0.0.0"),
        ({"head": "http://head"}, "HOST or HOST:PORT"),
        ({"head": "head:99999"}, "HOST or HOST:PORT"),
        ({"head": "head:8000"}, "a port of its own"),
        ({"ray_address": "head:1"}, "cannot go with ray_address"),
        ({"max_gateways": 4}, "the count for each host"),
        ({"head": None, "head_replicas": False}, "needs head"),
        ({}, "at which other hosts reach this one"),
    ],
    ids=str,
)
def test_a_head_that_no_host_could_use_is_refused(given, refusal):
    settings = Settings(**{"model": "m", "host": "0.0.0.0", "head": f"127.0.0.1:{free_port()}"} | given)
    with pytest.raises(SettingsError, match=refusal):
        preflight.check_head(settings)


def test_neither_a_head_nor_a_host_starts_without_a_token(monkeypatch):
    monkeypatch.delenv(head.TOKEN_VARIABLE)
    with pytest.raises(SettingsError, match="share a secret token"):
        preflight.check_head(Settings(model="m", host="0.0.0.0", head="127.0.0.1"))
    with pytest.raises(SettingsError, match="share a secret token"):
        joining.stay_joined("127.0.0.1", print)


@pytest.mark.parametrize(
    ("given", "first", "later", "expected"),
    [
        ({}, (2, 16), (8, 64), (2, 8)),
        ({}, (0, 16), (0, 16), (1, 1)),
        ({}, (0, 16), (0, 8), (1, 0)),
        ({"tensor_parallel": 2}, (2, 16), (8, 64), (1, 4)),
        ({"gpus_per_replica": 1}, (0, 4), (4, 32), (1, 4)),
        ({"cpus_per_replica": 4}, (0, 16), (0, 8), (4, 2)),
    ],
)
def test_a_later_host_gets_a_replica_for_each_gpu_or_share_of_cores(given, first, later, expected):
    [sized] = sizing.for_hosts(Settings(model="m", **given), *first).values()
    assert (sized.replicas, sizing.room(sized, *later)) == expected


def test_a_given_number_of_replicas_is_not_squeezed_onto_the_first_host():
    [sized] = sizing.for_hosts(settings := Settings(model="m", replicas=3), 0, 16).values()
    assert (sized.replicas, sized.cpus_per_replica, sizing.fills_hosts(settings)) == (3, 16, False)
