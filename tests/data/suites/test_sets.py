"""Suites whose rows have several labels."""

import json
from pathlib import Path

import pandas
import pytest

import sayso
from sayso.errors import DataError, SettingsError
from tests.data.suites.test_labels import both_formats, built, saved
from tests.data.suites.test_new_options import write_log
from tests.data.suites.test_splitting import states
from tests.tickets import invoke

SETS = {"a": ("x",), "b": ("x", "y"), "c": ()}
TAGS = {"type": "set", "criteria": {"y": None, "x": None}}


@both_formats
@pytest.mark.parametrize("empty", [[], "", None])
@pytest.mark.parametrize("cell", [["y", "x"], "['x' 'Y' 'y']", {"choices": ["x", "y"]}])
def test_a_column_in_which_a_row_lists_several_labels_is_a_set(folder, name, cell, empty):
    options, found, said = built(saved(name, label=["x", cell, empty, ["y"], "y"]))
    assert (options, found) == (["x", "y"], SETS | {"d": ("y",), "e": ("y",)})
    assert said == "'label' is a set, because rows have several labels: 1.\n"
    assert json.loads(Path("built/questions.json").read_text())["label"]["type"] == "set"


@pytest.mark.parametrize(("separator", "cell"), [("|", "y | x|"), (",", "{x,y}"), ("##", "x##y")])
def test_a_separator_divides_a_cell(folder, separator, cell):
    assert built(saved("in.csv", label=["x", cell, ""]), f"--label label --separator '{separator}'")[1] == SETS


@pytest.mark.parametrize(
    "cells",
    [
        ["{'x'}", "{'y', 'x'}", "set()"],
        ["('x',)", "('y', 'x')", "()"],
        ["[np.str_('x')]", "[np.str_('y'), np.str_('x')]", "[]"],
        ["x", 'c("y", "x")', "character(0)"],
    ],
)
def test_sets_tuples_and_vectors_that_were_saved_as_text_need_no_separator(folder, cells):
    assert built(saved("in.csv", label=cells))[:2] == (["x", "y"], SETS)


def test_postgresqls_arrays_need_a_separator_and_lose_their_quotes(folder):
    with pytest.raises(DataError, match=r"line 4: it has several labels.*--separator"):
        built(saved("in.csv", label=["{x}", "{y}", "{x,y}"]))
    _, found, _ = built(saved("in.csv", label=['{x,"y, z"}', '{"y, z"}', "{}"]), "--label label --separator ,")
    assert found == {"a": ("x", "y, z"), "b": ("y, z",), "c": ()}


def test_one_hot_vectors_of_two_classes_are_no_set_but_lists_of_numbers_are(folder):
    with pytest.raises(DataError, match=r"vectors such as \[0, 1\]"):
        built(saved("in.jsonl", label=[[0, 1], [1, 0]]))
    assert built(saved("in.jsonl", label=[[1, 0], [1]]))[1] == {"a": ("0", "1"), "b": ("1",)}


def test_a_separator_that_is_missing_or_idle_is_named(folder):
    with pytest.raises(DataError, match=r"line 4: it has several labels, 'x\|y'. For a set, .* --separator"):
        built(saved("in.csv", label=["x", "y", "x|y"]))
    assert "--separator has no effect" in built(saved("in.csv", label=["x", "y"]), "--label label --separator ';'")[2]
    with pytest.raises(SettingsError, match="should not be empty"):
        sayso.build_suite("in.csv", label="label", separator="")


@pytest.mark.parametrize("questions", [None, {"tags": {"type": "set"}}, {"tags": TAGS}])
def test_an_absent_field_is_the_empty_set_unless_every_row_lacks_it(folder, questions):
    rows = [{"text": "c"}, {"text": "a", "tags": ["x"]}, {"text": "b", "tags": ["y", "x"]}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for data in ("in.jsonl", pandas.DataFrame(rows)):
        suite = sayso.build_suite(data, label="tags", questions=questions)
        assert {case.request["state"]: case.labels["tags"] for case in suite.cases()} == SETS
    assert suite.label_counts() == {"tags": {"x": 2, "y": 1}}
    with pytest.raises(DataError, match=r"line 1.*'tag'"):
        sayso.build_suite("in.jsonl", label="tag", questions=questions)


def test_a_choice_takes_neither_several_labels_nor_an_absent_one(folder):
    with pytest.raises(DataError, match=r"it has several labels.*only a set"):
        sayso.build_suite(saved("in.jsonl", label=["x", ["x", "y"]]), questions={"q": {"type": "choice"}})
    Path("in.jsonl").write_text('{"text": "a", "label": ["x"]}\n{"text": "b"}')
    with pytest.raises(DataError, match=r"line 2.*'label'"):
        built("in.jsonl")


def test_a_label_that_is_no_option_is_refused(folder):
    with pytest.raises(DataError, match=r"line 1.*the label 'z' is none of 'y', 'x'"):
        sayso.build_suite(saved("in.jsonl", label=[["x", "z"]]), questions={"q": TAGS})


def test_beside_a_set_a_choice_may_still_be_unlabelled(folder):
    suite = sayso.build_suite(saved("in.csv", tags=[["x", "y"], ""], team=["", "t"]), label=["tags", "team"])
    found = {case.request["state"]: case.labels for case in suite.cases()}
    assert found == {"a": {"tags": ("x", "y")}, "b": {"tags": (), "team": "t"}}


def test_several_peoples_responses_are_a_set_only_if_each_is_a_list_and_they_agree(folder):
    responses = [[["x"]], [["x", "y"], ["y", "x"]], [[]], []]
    _, found, said = built(saved("in.jsonl", **{"q.responses": responses}), "--label q.responses")
    assert found == SETS and "Rows left out because they have no label: 1." in said
    for cell in (["x", "y"], [["x"], ["x", "y"]]):
        with pytest.raises(DataError, match="it has several"):
            built(saved("in.jsonl", **{"q.responses": [cell]}), "--label q.responses")


def test_rare_combinations_are_tested_too_and_every_option_is_fitted_on(folder):
    labels = [[f"tag {bit}" for bit in range(8) if number >> bit & 1] for number in range(200)] + [["rare"]]
    suite = sayso.build_suite(pandas.DataFrame({"text": map(str, range(201)), "label": labels}), label="label")
    assert 35 <= suite.manifest.test_rows <= 41
    assert [case.part for case in suite.cases() if case.labels["label"] == ("rare",)] == ["fit"]


def test_the_seed_chooses_which_sets_are_tested_and_one_more_row_does_not(folder):
    labels = [[f"tag {bit}" for bit in range(9) if number >> bit & 1] for number in range(1, 401)]
    frame = pandas.DataFrame({"text": map(str, range(401)), "label": [[], *labels]})
    first, grown, seeded = (
        states(sayso.build_suite(rows, label="label", seed=seed), "test")
        for rows, seed in [(frame[1:], 0), (frame, 0), (frame[1:], 1)]
    )
    assert len(first) == 80 and len(first & grown) >= 79 and len(first & seeded) < 30


@pytest.mark.parametrize(("share", "fit_rows"), [(0, 0), (0.1, 20)])
def test_an_option_that_only_one_row_has_is_fitted_on_unless_no_row_is(share, fit_rows):
    frame = pandas.DataFrame({"text": map(str, range(20)), "label": [["common", f"tag {at}"] for at in range(20)]})
    assert sayso.build_suite(frame, label="label", fit_share=share).manifest.fit_rows == fit_rows


def test_feedback_gives_a_set_and_adds_no_option_that_the_other_rows_were_never_asked_about(folder):
    write_log((TAGS, ["Y", "x"]), (TAGS, []), (TAGS, ["x", "z"]))
    suite = sayso.build_suite("log")
    assert {case.request["state"]: case.labels["team"] for case in suite.cases()} == {
        "logged 0": ("x", "y"),
        "logged 1": (),
    }
    assert suite.notes.labels_left_out == {"they are none of their question's options": 1}


def test_logged_requests_may_have_sets_and_copies_that_differ_are_named(folder):
    requests = ({"state": "a", "questions": {"q": TAGS | {"label": label}}} for label in (["y", "x"], []))
    Path("in.jsonl").write_text("\n".join(map(json.dumps, requests)))
    assert "One text is '[x, y]' in line 1 and '[]' in line 2." in built("in.jsonl", "")[2]
    assert "is intact" in invoke("suite verify built")
