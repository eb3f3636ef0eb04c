"""Hub names, against a hub on loopback. Each command is a new process, since the client reads its address once."""

import json
import shutil
import subprocess
import sys

import pytest

from tests import releases, samples
from tests.commands import assert_fails_in_one_line, environment, sayso
from tests.head_families import with_only_vocab_txt
from tests.hub import running_hub

OLD, NEW, BASE, NEWER_BASE = (character * 40 for character in "abcd")


@pytest.fixture
def hub(llama, hybrid, tmp_path):
    with running_hub() as hub:
        hub.publish("example/base", BASE, llama)
        hub.publish("example/base", NEWER_BASE, hybrid)
        hub.release = releases.jade(tmp_path / "jade", llama, name="example/base", revision=BASE)
        hub.publish("example/jade", OLD, hub.release)
        hub.env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "cache", "HF_HUB_OFFLINE": "0"}
        yield hub


def test_inspect_verifies_a_snapshot_pins_both_commits_and_fetches_no_base_weights(hub):
    result = sayso("inspect", "example/jade", "--json", **hub.env)
    assert result.returncode == 0, result.stderr
    provenance = json.loads(result.stdout)
    assert (provenance["revision"], provenance["base_model"], provenance["base_revision"]) == (
        OLD,
        "example/base",
        BASE,
    )
    assert ("example/jade", "vllm-adapter/adapter_model.safetensors") in hub.downloads
    assert ("example/base", "model.safetensors") not in hub.downloads


def test_a_replica_that_starts_later_loads_the_commit_that_the_application_was_built_with(hub):
    def run(code):
        done = subprocess.run([sys.executable, "-c", code], env=environment(**hub.env), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    pinned = run(
        "from sayso_cluster.app import build\n"
        "print(build({'model': 'example/jade'})._bound_deployment.init_args[0].revision)"
    )
    releases.edit_json(hub.release / "decision_config.json", temperature=2.0)
    hub.publish("example/jade", NEW, releases.seal(hub.release))
    loaded = run(f"import sayso; print(sayso.Decider('example/jade', revision={pinned!r}).provenance.temperature)")
    assert (pinned, float(loaded)) == (OLD, releases.TEMPERATURE)


def test_a_missing_model_or_revision_is_one_line(hub):
    assert_fails_in_one_line(sayso("inspect", "example/nothing", **hub.env), "example/nothing was not found")
    assert_fails_in_one_line(sayso("inspect", "example/jade", "--revision", "v9", **hub.env), "no revision v9")


def test_a_busy_hub_is_asked_again_for_a_model_and_for_a_file(hub):
    hub.failures = {"/api/models/example/jade": [429, 503], "adapter_model.safetensors": [502]}
    result = sayso("inspect", "example/jade", "--json", **hub.env)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["revision"] == OLD
    assert not any(hub.failures.values())
    assert "The hub answered 429 for example/jade. Trying again" in result.stderr


def inspect_with_little_patience(hub):
    code = "from sayso.runtime.checkpoint import busy; busy.RETRY_SECONDS = 1; from sayso_cli import main; main()"
    command = [sys.executable, "-c", code, "inspect", "example/jade"]
    return subprocess.run(command, env=environment(**hub.env), capture_output=True, text=True, timeout=120)


def test_a_download_that_fails_after_a_long_time_is_still_tried_again(hub):
    hub.failures, hub.seconds_to_fail = {"/api/models": [502]}, 2
    result = inspect_with_little_patience(hub)
    assert result.returncode == 0, result.stderr
    assert "The hub answered 502" in result.stderr


@pytest.mark.parametrize(("status", "cause"), [(429, "limits how often"), (503, "is busy or down")])
def test_a_hub_that_stays_busy_is_named_as_the_cause(hub, status, cause):
    hub.failures = {"/api/models": [status] * 100}
    result = inspect_with_little_patience(hub)
    assert_fails_in_one_line(result, cause, f"HTTP {status}")
    assert "not found" not in result.stderr


@pytest.mark.long
def test_a_hub_name_may_go_on_with_a_folder_and_only_that_folder_is_fetched(hub, release_of, tmp_path):
    root = shutil.copytree(release_of("laya-small"), tmp_path / "laya")
    releases.edit_json(shutil.copytree(release_of("laya-small"), root / "other") / "rl_agent_config.json", max_len=700)
    hub.publish("example/laya", OLD, root)
    request = json.dumps({"state": "box " * 800, "questions": {"q": samples.noul()}})
    assert_fails_in_one_line(sayso("ask", "--model", "example/laya/other", stdin=request, **hub.env), "and 669 fit")
    fetched = [file for name, file in hub.downloads if name == "example/laya"]
    assert "other/model.safetensors" in fetched and all(file.startswith("other/") for file in fetched)
    assert_fails_in_one_line(sayso("inspect", "example/laya/third", **hub.env), "no model in a folder named third")
    assert_fails_in_one_line(sayso("inspect", "runs/first/step-5", **hub.env), "runs/first/step-5 was not found")


def test_a_model_with_only_vocab_txt_reads_words_as_with_tokenizer_json(hub, release_of, open_checkpoint, copy_of):
    hub.publish("example/nli", OLD, with_only_vocab_txt(copy_of(release_of("nli-bert"))))
    shown = json.loads(sayso("inspect", "example/nli", "--json", **hub.env).stdout)
    assert shown["prompt_sha256"] == open_checkpoint(release_of("nli-bert")).provenance("transformers").prompt_sha256


@pytest.mark.long
def test_kev_and_its_base_come_from_the_hub(hub, release_of, tmp_path):
    import torch

    folder = shutil.copytree(release_of("kev-attention"), tmp_path / "kev")
    hub.publish("example/qwen", BASE, shutil.move(folder / "base", tmp_path / "base"))
    torch.save(torch.load(folder / "head.pt") | {"base": "example/qwen", "base_revision": BASE}, folder / "head.pt")
    hub.publish("example/kev", OLD, folder)
    shown = json.loads(sayso("inspect", "example/kev", "--json", **hub.env).stdout)
    assert (shown["format"], shown["base_model"], shown["base_revision"]) == ("kev", "example/qwen", BASE)
