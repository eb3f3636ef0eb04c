"""`sayso learn`, from a spreadsheet to answers, on a real sentence encoder and a small chat model."""

import csv
import json
import random
import sqlite3
from collections import Counter
from pathlib import Path

import pytest

import sayso
from sayso import Decider, build_suite
from sayso.errors import DataError
from tests import samples
from tests.fitting.parts import QUESTIONS, ROWS, TOPICS
from tests.tickets import invoke, lines

# The choice and the score have so many options, whose names are read too.
NAMES = 6


def learn(model, more="", stream="stdout"):
    return invoke(f"learn suite --model {model} --engine transformers {more}", stream)


@pytest.mark.model
@pytest.mark.parametrize("name", ["minilm", "llama"])
def test_what_learn_reports_is_what_the_served_model_gives(folder, request, name):
    model = request.getfixturevalue(name)
    reported = json.loads(learn(model, "--max-error 0.1 --sample 10 --json"))
    served = json.loads(invoke(f"eval suite --model {model} --calibration calibration.json --json"))["questions"]
    assert [each["question"] for each in served] == list(QUESTIONS)
    for ours, theirs in zip(reported, served, strict=True):
        assert ours["test"]["rows"] == theirs["scores"]["rows"] == ROWS / 5
        assert ours["fit"]["rows"] + ours["threshold_rows"] == ROWS * 4 / 5
        for measure in ("accuracy", "log_loss", "acts_on"):
            assert ours["test"][measure] == pytest.approx(theirs["scores"][measure], abs=0.01)
        if name == "minilm":
            assert ours["test"]["accuracy"] > 0.95 and ours["test"]["acts_on"] > 0.5
            # Unlearned, a sentence encoder answers only a choice.
            assert bool(ours["sample_before"]) == (ours["fit"]["type"] == "choice")
        else:
            assert ours["sample"]["rows"] == ours["sample_before"]["rows"] == 10
    assert {row["answers"][0]["fit"] for row in lines(Path("run/rows.jsonl"))} == {"learned:team"}
    asked = [row["answers"][0]["probabilities"] for row in lines(Path("run/rows.jsonl"))]
    assert json.loads(Path("calibration.json").read_text())["fits"][0]["mix"] == Counter(
        max(p, key=p.get) for p in asked
    )
    with pytest.raises(DataError, match="Run sayso learn to fit them again"):
        invoke("calibrate run -o other.json")


def test_the_files_hold_no_row_and_a_second_run_reads_only_what_is_missing(folder, minilm):
    warned = learn(minilm, stream="stderr")
    assert "no labelled rows, so they may hardly ever be chosen: 'legal'" in warned
    first = Path("calibration.json").read_bytes()
    for content in (first, Path("calibration.json.features").read_bytes()):
        assert b"Ticket" not in content and TOPICS["billing"][0].encode() not in content
    assert f"Keeping {ROWS + NAMES} rows" in learn(minilm, stream="stderr")
    assert Path("calibration.json").read_bytes() == first
    with sqlite3.connect("calibration.json.features") as database:
        database.execute("DELETE FROM features WHERE rowid <= 40")
    database.close()
    assert f"Keeping {ROWS + NAMES - 40} rows" in learn(minilm, stream="stderr")


def test_learned_and_calibrated_fits_share_a_file_and_no_head_is_lost(folder, llama, minilm):
    Path("team.json").write_text(json.dumps(QUESTIONS["team"]))
    invoke("suite build tickets.csv --question team.json --label team --rows 60 -o teams")
    invoke(f"eval teams --model {llama}")
    invoke("calibrate run")
    assert "keeps type:choice" in learn(llama, "--sample 0", "stderr")
    with Decider(llama, calibration="calibration.json") as decider:
        other = QUESTIONS["team"] | {"instructions": "Who?"}
        answers = decider.decide("A box.", {"team": QUESTIONS["team"], "other": other}).answers
    assert [(each.x_fit, each.x_act) for each in answers.values()] == [("learned:team", None), ("type:choice", None)]
    with pytest.raises(DataError, match="learned fit for 'team', which would be lost"):
        invoke("calibrate run --per question")
    with pytest.raises(DataError, match="another model's fits"):
        learn(minilm)


def test_a_row_that_is_too_long_is_reported_and_batch_writes_whether_to_act(folder, minilm):
    with Path("tickets.csv").open("a") as file:
        file.write(f"{'late ' * 300},shipping,no,low\n")
    invoke("suite build tickets.csv --question questions.json -o longer")
    warned = invoke(f"learn longer --model {minilm} --max-error 0.05", "stderr")
    assert "1 rows could not be read" in warned and "maximum context length is 256" in warned
    for output in ("out.csv", "out.jsonl"):
        invoke(
            f"batch tickets.csv --question questions.json --model {minilm} --calibration calibration.json -o {output}"
        )
    flat, nested = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())), lines(Path("out.jsonl"))
    assert [row["team.act"] for row in flat] == [
        *(json.dumps(r["answers"]["team"]["x_act"]) for r in nested[:-1]),
        "false",
    ]


def test_with_too_few_rows_there_is_no_threshold_and_it_says_how_many_are_needed(folder, minilm):
    learn(minilm, "--max-error 0.05")
    with pytest.raises(DataError, match=r"would lose x_act.* --max-error 0\.05"):
        learn(minilm)
    assert "It needs 230 held-out rows even if all of them are right, and there are 112" in learn(
        minilm, "--max-error 0.01 --force"
    )
    with Decider(minilm, calibration="calibration.json") as decider:
        assert decider.decide("A box.", QUESTIONS).answers["team"].x_act is None


def test_a_test_part_that_is_unlike_the_fit_part_takes_the_threshold_away(folder, minilm):
    rows = [f"ticket {n}: {('cats', 'taxes')[n % 2]},{'ab'[n % 2]},train" for n in range(100)]
    rows += [f"ticket {n}: {('cats', 'taxes')[n % 2]},{'ab'[n // 10 % 2]},test" for n in range(100, 200)]
    Path("shifted.csv").write_text("\n".join(["text,label,part", *rows]))
    invoke("suite build shifted.csv --label label --split part -o shifted")
    printed = invoke(f"learn shifted --model {minilm} --max-error 0.05")
    assert "no x_act" in printed and "no better than a blind guess" in printed


def test_copies_of_a_state_count_once_so_labels_that_can_only_be_memorised_are_not_recommended(folder, minilm):
    draw = random.Random(0)
    rows = [f"{samples.words(6, n)},{draw.choice('ab')},{'train' if n < 60 else 'test'}" for n in range(120)]
    Path("copies.csv").write_text("\n".join(["text,label,part", *rows * 5, *(r[:-5] + "test" for r in rows[:60])]))
    invoke("suite build copies.csv --label label --split part -o copies")
    [found] = json.loads(invoke(f"learn copies --model {minilm} --max-error 0.05 --json"))
    assert (found["fit"]["rows"], found["test"]["rows"]) == (60, 60)
    assert not found["recommended"] and "threshold" not in found["fit"]
    before = Path("calibration.json").read_text()
    assert "has these fits already" in invoke(f"learn copies --model {minilm}", "stderr")
    assert Path("calibration.json").read_text() == before


def test_a_rare_wording_among_logged_requests_is_named_and_the_common_one_is_learned(folder, minilm):
    asked = [samples.noul("Even?" if n else "Even? ", label=n % 2 == 0) for n in range(60)]
    Path("log.json").write_text(json.dumps([{"state": f"{n}", "questions": {"q": q}} for n, q in enumerate(asked)]))
    invoke("suite build log.json -o logged")
    assert "too few fit rows are not learned. They were sent as 'q'" in invoke(
        f"learn logged --model {minilm}", "stderr"
    )
    [fit] = json.loads(Path("calibration.json").read_text())["fits"]
    assert fit["asked"]["instructions"] == "Even?"


def test_two_questions_of_one_wording_are_refused_before_a_model_loads(folder):
    Path("twins.json").write_text(json.dumps({"money": QUESTIONS["money"], "cash": QUESTIONS["money"]}))
    invoke("suite build tickets.csv --question twins.json --label cash=money -o twins")
    with pytest.raises(DataError, match="'money' and 'cash' have the same wording"):
        invoke("learn twins --model nowhere/nothing")


def test_an_options_name_and_description_teach_it_and_are_not_counted_as_labelled_rows(folder, minilm):
    criteria = dict.fromkeys(TOPICS) | {"lost_dog": None, "x9": "baking bread and cakes"}
    rows = [f"{TOPICS[team][at % 4]} {at},{team}" for team in TOPICS for at in range(7)]
    Path("few.csv").write_text("\n".join(["text,label", *rows]))
    suite = build_suite("few.csv", questions={"team": QUESTIONS["team"] | {"criteria": criteria}}, fit_share=1)
    with Decider(minilm) as decider:
        (fits := sayso.learn(suite, decider)).save("fits.json")
    assert fits.fitted[0].fit.rows == sum(fits.fitted[0].fit.mix.values()) == len(rows)
    with Decider(minilm, calibration="fits.json") as decider:
        decided = decider.decide_many(["I lost my dog", "how to bake bread", "my parcel is late"], {"team": "team"})
    assert [each.answers["team"].choice for each in decided] == ["lost_dog", "x9", "shipping"]
