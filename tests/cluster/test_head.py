"""A head's answers to other hosts, on loopback and without Ray. `make test-hosts` has the rest."""

import asyncio
import dataclasses
import shutil
import socket
import subprocess
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest

from sayso.errors import CheckpointError, ResourceError, SettingsError
from sayso.operation.settings import Settings
from sayso_cluster import copies, head, sizing
from sayso_cluster.copies import Copy
from sayso_cluster.launch import joining, preflight
from sayso_cluster.launch.head_server import answering
from sayso_cluster.launch.watching import every
from tests import releases
from tests.commands import free_port
from tests.helm.chart import eventually


@pytest.fixture(autouse=True)
def token(tmp_path, monkeypatch):
    (file := tmp_path / "token").write_text("s" * 32 + "\n")
    monkeypatch.setenv(head.TOKEN_VARIABLE, str(file))
    monkeypatch.setattr(copies, "POLL_SECONDS", 0.02)
    return file


@contextmanager
def a_head(*files, port=0, **changes):
    with socket.create_server(("127.0.0.1", port)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        fields = {
            "version": head.versions(),
            "ray_address": address,
            "haproxy": False,
            "port": free_port(),
            "models": {},
        }
        description = head.Description(metrics_port=None, **fields | changes)
        with answering(listener, description, files, lambda node: node == "alive"):
            yield address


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
        with pytest.raises(CheckpointError, match="has other weights"):
            check_host(address)


def test_another_length_or_temperature_for_wider_questions_has_another_fingerprint(
    minilm, release_of, open_checkpoint, tmp_path
):
    for model, file, change in (
        (minilm, "sentence_bert_config.json", {"max_seq_length": 64}),
        (release_of("laya-small"), "rl_agent_config.json", {"temperature_by_options": {"choice:6-10": 4.5}}),
    ):
        folder = shutil.copytree(model, tmp_path / file)
        before = head.fingerprint(open_checkpoint(folder))
        releases.edit_json(folder / file, **change)
        assert head.fingerprint(open_checkpoint(folder)) != before


def test_another_adapter_over_a_base_from_the_hub_has_another_fingerprint(jade_llama, copy_of, open_checkpoint):
    def fingerprint(folder):
        weights = (checkpoint := open_checkpoint(folder)).weights
        base = dataclasses.replace(weights.backbone, source=dataclasses.replace(weights.backbone.source, revision="0"))
        weights = dataclasses.replace(weights, backbone=base)
        # The id only samples the weights, so it can miss a change.
        found = dataclasses.replace(checkpoint.provenance(""), model_id="same")
        same = {"source": checkpoint.source, "family": checkpoint.family}
        return head.fingerprint(SimpleNamespace(**same, weights=weights, provenance=lambda _: found))

    folder = copy_of(jade_llama)
    assert fingerprint(folder) == fingerprint(jade_llama)
    releases.edit_json(folder / "vllm-adapter/adapter_config.json", lora_alpha=3)
    assert fingerprint(releases.seal(folder)) != fingerprint(jade_llama)


def test_a_host_that_cannot_run_the_model_is_refused_unless_a_catalog_has_others(llama, open_checkpoint, capsys):
    model = head.Model(settings={"model": str(llama)}, fingerprint=head.fingerprint(open_checkpoint(llama)))
    large = model.model_copy(update={"settings": model.settings | {"engine": "vllm", "tensor_parallel": 64}})
    with a_head(models={"large": large}) as address, pytest.raises(ResourceError, match=r"GPUs|vLLM"):
        check_host(address)
    with a_head(models={"large": large, "small": model}) as address:
        check_host(address)
    assert "It cannot run here" in (said := capsys.readouterr().out) and "Here it runs on the" in said


def test_a_host_that_cannot_reach_ray_or_write_the_decision_log_is_refused(token):
    with a_head(ray_address=f"127.0.0.1:{free_port()}") as address, pytest.raises(ResourceError, match="every TCP"):
        check_host(address)
    with a_head(decision_log=token / "log") as address, pytest.raises(SettingsError, match="cannot write"):
        check_host(address)


def test_a_copy_says_when_the_head_is_away_and_a_link_too_slow_to_probe_still_catches_up(tmp_path, caplog, monkeypatch):
    (origin := tmp_path / "keys").write_text("first")
    port = free_port()
    with ExitStack() as stack:
        with a_head(origin, port=port) as address:
            copy = stack.enter_context(closing(Copy(address, origin)))
        eventually(lambda: "cannot be reached" in caplog.text and copy._lost_at, seconds=10, period=0.02)
        fetch = copy._fetch
        monkeypatch.setattr(copy, "_fetch", lambda timeout: timeout is not copies._PROBE_TIMEOUT and fetch(timeout))
        with a_head(origin, port=port):
            eventually(lambda: "reached again" in caplog.text, seconds=10, period=0.02)
            asyncio.run(copy.catch_up(None))
            assert copy._lost_at is None


def test_a_new_copy_removes_those_of_dead_processes(tmp_path):
    (origin := tmp_path / "keys").write_text("first")
    with subprocess.Popen(["true"]) as ended:
        (left := tmp_path / f"copy-{ended.pid}-x").mkdir()
    with a_head(origin) as address, closing(Copy(address, origin)) as first, closing(Copy(address, origin)):
        assert (left.exists(), first.path.exists()) == (False, True)


def test_a_watcher_outlives_an_error_and_says_it_once(caplog):
    looks = []

    def look():
        looks.append(1)
        raise RuntimeError("The controller is away.")

    with every(0.001, look):
        eventually(lambda: len(looks) > 3, seconds=10, period=0.01)
    assert caplog.text.count("The controller is away.") == 1


@pytest.mark.parametrize(
    ("first", "later", "remark"), [((0, 8), (8, 64), "--gpus-per-replica"), ((1, 8), (0, 64), "too few")]
)
def test_the_head_says_why_a_host_will_stand_idle(first, later, remark):
    sized = sizing.for_hosts(Settings(model="m"), *first).values()
    assert remark in sizing.remark_on_host(sized, *later) and not sizing.remark_on_host(sized, *first)


def test_a_head_refuses_a_token_that_is_short_enough_to_guess(token):
    token.write_text("s" * 31)
    with pytest.raises(SettingsError, match="at least 32 characters"):
        preflight.check_head(Settings(model="m", head="127.0.0.1", host="0.0.0.0"))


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
        ({"head": "10.77.0.999"}, "HOST or HOST:PORT"),
        ({"head": "head..lan"}, "HOST or HOST:PORT"),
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
