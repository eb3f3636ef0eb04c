"""From rows to a calibrated model, and option rotation, on a real model."""

import json
from collections import Counter
from pathlib import Path

import numpy
import pytest
from scipy.special import expit, logit, softmax

from sayso import Decider, SettingsError, UnsupportedRequestError
from sayso.errors import DataError
from sayso.runtime.calibration.file import Calibration
from tests import samples
from tests.oracle import FLOAT32, assert_agrees, vector
from tests.tickets import ROWS, TEAM, invoke, lines

STATE = "A wet box."
RUN = {"engine": "transformers"}


@pytest.fixture
def calibration(open_checkpoint, llama):
    def text(*fits, **changes):
        served = open_checkpoint(llama).provenance("transformers")
        tie = {"model_id": served.model_id, "prompt_sha256": served.prompt_sha256, "rotations": 1} | changes
        return Calibration(model="m", **tie, fits=[{"rows": 20, **fit} for fit in fits]).text().decode()

    return text


def test_what_calibrate_reports_is_what_the_calibrated_model_gives(folder, suite, llama):
    invoke(f"eval suite --model {llama} --engine transformers")
    target = json.loads(Path("run/run.json").read_text())["target"]
    assert target["tokenizer_revision"] and target["provenance"]["format"] == "instruct"
    [fitted] = json.loads(invoke("calibrate run --per question --json"))
    assert (fitted["fit"]["rows"], fitted["after"]["rows"]) == (48, 12) and fitted["fit"]["temperature"] != 1

    assert "keeps question:team" in invoke("calibrate run --per type", "stderr")
    with pytest.raises(DataError, match="rows may overlap"):
        invoke("calibrate run run")

    served = f"--model {llama} --engine transformers --calibration calibration.json"
    scored = json.loads(invoke(f"eval suite {served} -o after --json"))["parts"]["test"]
    assert scored["log_loss"] == pytest.approx(fitted["after"]["log_loss"], abs=1e-4)
    [again] = json.loads(invoke("calibrate after --per question -o again.json --json"))
    assert again["before"]["log_loss"] == pytest.approx(fitted["before"]["log_loss"], abs=1e-4)
    assert again["fit"]["option_biases"] == pytest.approx(fitted["fit"]["option_biases"], abs=1e-2)
    assert "48 of those are fit rows" in invoke("eval compare run after")
    assert "fit rows" not in invoke("eval compare run after --part test")

    invoke(f"batch rows.csv --question team.json {served} -o out.jsonl")
    asked = {row["index"]: row["answers"][0]["probabilities"] for row in lines(Path("after/rows.jsonl"))}
    mix = json.loads(Path("again.json").read_text())["fits"][0]["mix"]
    assert mix == Counter(max(p, key=p.get) for p in asked.values())
    for index, row in enumerate(lines(Path("out.jsonl"))):
        assert row["answers"]["team"]["probabilities"] == pytest.approx(asked.pop(index), abs=1e-4)
    assert not asked

    with Decider(str(llama), calibration="calibration.json", **RUN) as decider:
        renamed = decider.decide(ROWS[0][0], {"team": TEAM, "any name": TEAM}).answers
        assert vector(renamed["any name"]) == pytest.approx(vector(renamed["team"]), abs=1e-6)
        with pytest.raises(UnsupportedRequestError, match="fitted with other instructions"):
            decider.decide(STATE, {"team": TEAM | {"instructions": "Who?"}})


def test_a_threshold_is_served_as_it_was_scored(folder, llama):
    # The model has random weights, so the labels are made to follow its answers.
    with Decider(str(llama), **RUN) as decider:
        odds = {text: vector(decider.decide(text, {"q": TEAM}).answers["q"]) for text, _ in ROWS}
    texts = sorted(odds, key=lambda text: odds[text][0] / odds[text][1])
    rows = [f"{text},{'shipping' if at < 30 else 'billing'}" for at, text in enumerate(texts)]
    Path("rows.csv").write_text("\n".join(["text,label", *rows]))
    invoke("suite build rows.csv --question team.json -o suite")
    invoke(f"eval suite --model {llama}")
    assert "needs 45 held-out rows even if all of them are right, and there are 28" in invoke(
        "calibrate run --max-error 0.05"
    )
    [fitted] = json.loads(invoke("calibrate run --max-error 0.3 --risk 0.2 --json"))
    served = json.loads(invoke(f"eval suite --model {llama} --calibration calibration.json -o after --json"))
    assert 0 < fitted["after"]["acts_on"] == pytest.approx(served["parts"]["test"]["acts_on"])
    with pytest.raises(SettingsError, match="cannot go with --per type"):
        invoke("calibrate run --max-error 0.05 --per type")


def test_a_fit_that_makes_the_test_part_worse_is_not_recommended(folder, llama):
    rows = [f"ticket {n},{'billing' if n < 28 else 'other'},{'train' if n < 30 else 'test'}" for n in range(60)]
    Path("shifted.csv").write_text("\n".join(["text,label,part", *rows]))
    invoke("suite build shifted.csv --question team.json --split part -o suite")
    invoke(f"eval suite --model {llama}")
    printed = invoke("calibrate run --per question")
    assert "not recommended" in printed and "Serve with" not in printed

    # The same question has a good fit from other rows, and a server may be following its file.
    rows = [f"ticket {n},{'billing' if n % 10 else 'other'}" for n in range(60)]
    Path("steady.csv").write_text("\n".join(["text,label", *rows]))
    invoke("suite build steady.csv --question team.json -o steady")
    invoke(f"eval steady --model {llama} -o good")
    assert "Serve with" in invoke("calibrate good --per question -o served.json")
    before = Path("served.json").read_bytes()
    with pytest.raises(DataError, match=r"is not recommended.* served\.json is unchanged"):
        invoke("calibrate run --per question -o served.json")
    assert Path("served.json").read_bytes() == before


def test_a_run_of_another_server_cannot_be_calibrated(suite, server):
    invoke(f"eval suite --url {server.url}")
    with pytest.raises(DataError, match="not a run of Sayso"):
        invoke("calibrate run")


def test_each_type_has_its_own_fit_and_one_without_a_fit_is_unchanged(llama, oracle_for, calibration):
    text = calibration({"type": "noul", "temperature": 2, "bias": -0.5}, {"type": "choice", "temperature": 0.5})
    questions = {"noul": samples.noul(), "choice": samples.choice(129), "score": samples.score()}
    with Decider(str(llama), calibration=text, **RUN) as decider:
        answers = decider.decide(STATE, questions).answers
        assert decider.provenance.calibrated
    raw = {name: oracle_for(llama).probabilities(STATE, question) for name, question in questions.items()}
    yes = expit(logit(raw["noul"][1]) / 2 - 0.5)
    assert_agrees(answers["noul"], [1 - yes, yes], FLOAT32)
    assert_agrees(answers["choice"], softmax(numpy.log(raw["choice"]) / 0.5), FLOAT32)
    assert_agrees(answers["score"], raw["score"], FLOAT32)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_id": "example/model@1234"}, "another model or revision"),
        ({"prompt_sha256": "0"}, "another prompt"),
        ({"rotations": 3}, "rotations was 3, and is 1"),
    ],
)
def test_a_file_for_another_model_revision_or_prompt_is_refused(open_checkpoint, llama, calibration, change, reason):
    with pytest.raises(SettingsError, match=reason):
        open_checkpoint(llama, calibration=calibration({"type": "noul", "temperature": 2}, **change))


def test_a_copy_is_the_same_model_until_its_template_or_weights_change(open_checkpoint, llama, copy_of, calibration):
    text, copy = calibration({"type": "noul", "temperature": 2}), copy_of(llama)
    open_checkpoint(copy, calibration=text)
    config = (copy / "tokenizer_config.json").read_text()
    (copy / "tokenizer_config.json").write_text(config.replace("assistant\\n", "assistant:\\n"))
    with pytest.raises(SettingsError, match="fitted for another"):
        open_checkpoint(copy, calibration=text)
    (copy / "tokenizer_config.json").write_text(config)
    weights = (copy / "model.safetensors").read_bytes()
    (copy / "model.safetensors").write_bytes(weights[: len(weights) // 2].ljust(len(weights), b"\0"))
    with pytest.raises(SettingsError, match="another model"):
        open_checkpoint(copy, calibration=text)


def test_rotations_average_each_options_logprobs_and_share_the_state(llama, oracle_for):
    question, state = samples.choice(6), samples.words(300, 0)
    names, logs = list(question["criteria"]), []
    for shift in (0, 2, 4):
        turned = question | {"criteria": dict.fromkeys(names[shift:] + names[:shift])}
        logs.append(numpy.roll(numpy.log(oracle_for(llama).probabilities(state, turned)), shift))
    with Decider(str(llama), rotations=3, **RUN) as decider:
        decision = decider.decide(state, {"q": question, "urgency": samples.score()})
    assert list(decision.answers["q"].probabilities) == names
    assert_agrees(decision.answers["q"], softmax(numpy.mean(logs, axis=0)), FLOAT32)
    assert_agrees(decision.answers["urgency"], oracle_for(llama).probabilities(state, samples.score()), FLOAT32)
    assert decision.usage.computed_tokens < 2 * 300 + 100


def test_a_trained_checkpoint_is_not_rotated(open_checkpoint, jade_llama):
    with pytest.raises(SettingsError, match="rotations"):
        open_checkpoint(jade_llama, rotations=2)
