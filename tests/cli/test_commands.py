"""The commands, short of a running cluster."""

import json
import socket

import pytest
from safetensors.torch import load_file

from sayso.runtime.engines.hardware import gpu_count
from tests.commands import ROOT, assert_fails_in_one_line, free_port, sayso
from tests.oracle import FLOAT32, assert_agrees
from tests.releases import edit_json

TICKET = ROOT / "examples/ticket.json"


def test_help_imports_nothing_heavy():
    result = sayso("serve", "--help", PYTHONPROFILEIMPORTTIME=1)
    assert "--replicas" in result.stdout
    assert not {"torch", "ray", "transformers", "vllm"} & set(result.stderr.split())


def test_ask_with_a_model_prints_the_responses_json(jade_llama, oracle_for):
    result = sayso("ask", "-", "--model", jade_llama, "--engine", "transformers", "--json", stdin=TICKET.read_text())
    request, answers = json.loads(TICKET.read_text()), json.loads(result.stdout)["answers"]
    for name, question in request["questions"].items():
        assert_agrees(answers[name], oracle_for(jade_llama).probabilities(request["state"], question), FLOAT32)


def test_inspect_prints_the_provenance(jade_llama):
    rows = dict(line.split(maxsplit=1) for line in sayso("inspect", jade_llama).stdout.splitlines())
    assert (rows["format"], rows["release_id"], rows["temperature"]) == ("jade", "test-release", "0.288644")
    assert (rows["below_hosted_jev"], rows["shares_prefixes"]) == ("8,192 of 32,000 tokens", "yes")


@pytest.mark.long
def test_inspect_gives_the_memory_that_the_weights_take(release_of):
    rows = json.loads(sayso("inspect", release_of("d3"), "--json").stdout)
    assert (rows["format"], rows["shares_prefixes"], rows["input_mode"]) == ("d3", False, "text+image")
    stored = sum(tensor.nbytes for tensor in load_file(release_of("d3") / "model.safetensors").values())
    assert rows["weights_bytes"] == {"bfloat16": stored, "float32": 2 * stored}


@pytest.mark.parametrize(
    ("args", "stdin", "reason"),
    [
        (["serve"], "", "No model was given"),
        (["serve", "./no/such/folder", "--port", free_port()], "", "neither a folder nor a hub name"),
        (["serve", "example/not-cached", "--port", free_port()], "", "example/not-cached was not found"),
        (["serve", "m", "--engine", "fast"], "", "Setting engine"),
        (["serve", "m", "--engine-args", "{"], "", "--engine-args is not valid JSON"),
        (["ask", "no-such.json"], "", "Cannot read no-such.json"),
        (["ask"], "{'state'", "line 1, column 2"),
        (["ask", "--model", "m"], '{"state": "x"}', "questions: Field required"),
        (["ask", "--model", "m", "--url", "u"], "", "not both"),
        (["serve", "m", "--haproxy", "--ray-address", "127.0.0.1:1"], "", "keeps its own mode"),
        (["bench", "--workload", "fast"], "", "Unknown workload fast"),
        (["bench", "--rate", 1, "--concurrency", 1], "", "cannot go with"),
        (["bench", "--url", "127.0.0.1:99999"], "", "a port is from 1 to 65535"),
        (["bench", "--url", "ftp://127.0.0.1"], "", "not an http or https URL"),
    ],
)
def test_a_mistake_is_one_line(args, stdin, reason):
    assert_fails_in_one_line(sayso(*args, stdin=stdin), reason)


def test_a_server_or_a_ray_that_is_not_there_is_one_line(llama):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        asked = sayso("ask", TICKET, "--url", f"user:password@{address}")
        assert_fails_in_one_line(asked, f"Cannot reach http://{address}")
        assert_fails_in_one_line(sayso("serve", llama, "--ray-address", address), f"Cannot join Ray at {address}")


def test_a_taken_port_is_one_line(llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_fails_in_one_line(sayso("serve", llama, "--port", port), f"port {port}", "already in use")


@pytest.mark.long
def test_too_few_gpus_is_one_line(llama):
    result = sayso("serve", llama, "--port", free_port(), "--gpus-per-replica", 1, "--replicas", gpu_count() + 1)
    assert_fails_in_one_line(result, "Too few GPUs")


@pytest.mark.long
def test_too_little_memory_is_one_line(llama, copy_of):
    folder = copy_of(llama)
    edit_json(folder / "config.json", intermediate_size=2**33)
    assert_fails_in_one_line(sayso("serve", folder, "--port", free_port()), "Too little memory", "GiB")
