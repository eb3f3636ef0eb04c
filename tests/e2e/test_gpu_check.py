"""`make gpu-check`, rehearsed in small shapes, and the power of its verdict."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks.gpu_check import encoders, exact, speed
from benchmarks.gpu_check.check import FAILED
from tests.commands import ROOT

RELEASES = [(model, engine) for model, (_, _, engines) in exact.MODELS.items() for engine in engines]


def gpu_check(*args):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture
def rehearse(smol, tmp_path):
    def rows_of(part, *args):
        done = gpu_check(part, "--tokenizer", smol, "--shapes", "small", "--output", tmp_path, *args)
        lines = (tmp_path / f"{part}.md").read_text().splitlines()[4:]
        return done, [line.strip("| ").split(" | ") for line in lines]

    return rows_of


@pytest.mark.long
@pytest.mark.vllm
@pytest.mark.timeout(1800)
def test_every_model_agrees_on_each_of_its_engines(rehearse):
    done, rows = rehearse("exact")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {(model, engine) for model, engine, *_ in rows} == set(RELEASES)
    assert [row[2] for row in rows if row[0] == exact.MAIN] == ["cold", "cached", "grown", "under load"]
    assert {row[-1] for row in rows} == {"agrees"}


@pytest.mark.long
@pytest.mark.vllm
def test_an_engine_that_does_not_start_fails_the_check_and_the_others_still_run(rehearse):
    done, rows = rehearse("exact", "--only", "decider", "--engine-args", '{"nonsense": 1}')
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "Failed: exact.")
    assert [row[-1] for row in rows] == [
        f"{FAILED}: engine_args: vLLM has no argument named nonsense.",
        *["agrees"] * 3,
    ]


@pytest.mark.long
@pytest.mark.vllm
@pytest.mark.timeout(1800)
def test_every_workload_is_measured_against_vllms_server(rehearse):
    done, rows = rehearse("speed")
    assert done.returncode == 0, done.stdout + done.stderr
    for what in ("against vLLM's server", "share of the bare engine's rate"):
        assert [row[1] for row in rows if row[2] == what] == [case.name for case in speed.CASES]
    assert {row[0] for row in rows if row[2] == "Sayso on vLLM"} == set(speed.MODELS)


@pytest.mark.long
def test_every_encoder_is_measured_against_its_makers_package(rehearse):
    done, rows = rehearse("encoders")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [(row[0], len(row)) for row in rows] == [(model, len(encoders.HEADINGS)) for model in encoders.MODELS]


def result_of(answers, cached_tokens=90):
    """The verdict on answers about three states whose oracles are closer together than the bounds."""
    usage, pairs = SimpleNamespace(cached_tokens=cached_tokens, computed_tokens=10), []
    for state, expected, answer in zip("abc", (0.49, 0.5, 0.51), answers, strict=True):
        decision = SimpleNamespace(answers={"q": {"type": "noul", "noul": answer}}, usage=usage)
        pairs.append((exact.Asked(state, {}, [[1 - expected, expected]]), decision))
    return exact.verdict(pairs, (0.03, 0.15), must_hit=True)[-1]


def test_the_verdict_finds_a_wrong_answer_another_states_answer_and_an_unused_cache():
    assert result_of((0.491, 0.5, 0.509)) == "agrees"
    assert "the bounds are" in result_of((0.49, 0.5, 0.6))
    assert result_of((0.49, 0.5, 0.49)) == f"{FAILED}: an answer could be another state's"
    assert result_of((0.49, 0.5, 0.51), cached_tokens=0) == f"{FAILED}: the cache was not used"
