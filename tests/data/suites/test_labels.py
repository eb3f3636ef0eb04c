"""Labels as annotation tools export them."""

import csv
import json
from pathlib import Path

import pytest

from sayso.data.suites.suite import open_suite
from sayso.errors import DataError
from tests import samples
from tests.tickets import invoke


def built(name, flags="--label label"):
    """Returns the options, each text's label, and what the command said beside its result."""
    said = invoke(f"suite build {name} {flags} -o built", "stderr")
    cases = list(open_suite(Path("built")).cases())
    found = {case.request["state"]: next(iter(case.labels.values())) for case in cases}
    return list(cases[0].questions[0].options), found, said


def saved(name, **columns):
    """Writes the columns beside the texts a, b, c and so on. In CSV, a list is written as pandas writes it."""
    rows = [
        {"text": chr(ord("a") + at), **dict(zip(columns, cells, strict=True))}
        for at, cells in enumerate(zip(*columns.values(), strict=True))
    ]
    with Path(name).open("w", newline="") as file:
        if name.endswith(".csv"):
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
    return name


both_formats = pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])


@both_formats
def test_a_list_of_one_label_is_that_label_and_an_empty_list_is_counted(folder, name):
    options, found, said = built(saved(name, label=[["billing"], [], '["login"]', "billing", ["it's", "it's"]]))
    assert options == ["billing", "it's", "login"]
    assert found == {"a": "billing", "c": "login", "d": "billing", "e": "it's"}
    assert said == "Rows left out because they have no label: 1.\n"


@both_formats
@pytest.mark.parametrize("cell", [[0, 0], [0, 1, 0], [0.2, 0.8], "x#y", "x|y", "x, y", "[x, y]", "{x,y}"])
def test_several_labels_that_are_no_list_of_names_are_refused(folder, name, cell):
    with pytest.raises(DataError, match=r"line [34].*: it has several labels"):
        built(saved(name, label=["x", "y", cell]))


@both_formats
def test_an_object_of_scores_is_no_label(folder, name):
    with pytest.raises(DataError, match="the label is an object"):
        built(saved(name, label=[{"x": 1, "y": 0}]))


def test_an_option_that_looks_like_several_can_be_listed(folder):
    options = ["x", "y", "x, y", '["x", "y"]']
    Path("label.json").write_text(json.dumps({"type": "choice", "criteria": dict.fromkeys(options)}))
    assert sorted(built(saved("in.csv", label=options), "--question label.json")[1].values()) == sorted(options)


@both_formats
@pytest.mark.parametrize(
    ("label", "mark", "values", "reason"),
    [
        ("label", "answer", ["accept", "reject", "accept"], "'answer' is 'reject'"),
        ("accept", "answer", ["accept", "ignore", "accept"], "'answer' is 'ignore'"),
        ("label", "was_cancelled", [False, True, False], "'was_cancelled' is 'true'"),
        ("annotation", "status", ["Validated", "Discarded", "Validated"], "'status' is 'discarded'"),
        ("q.responses", "q.responses.status", [["submitted"], ["discarded"], ["submitted"]], "no label"),
    ],
)
def test_a_rejected_label_is_left_out_and_counted(folder, name, label, mark, values, reason):
    options, found, said = built(saved(name, **{label: [["x"], ["wrong"], ["y"]], mark: values}), f"--label {label}")
    assert (options, found) == (["x", "y"], {"a": "x", "c": "y"})
    assert reason in said and said.endswith(": 1.\n")


def test_a_verdict_may_itself_be_the_label(folder):
    name = saved("in.jsonl", answer=["accept", "reject", "ignore"], _task_hash=[1, 2, 3])
    assert built(name, "--label answer")[1] == {"a": "accept", "b": "reject"}


def test_ordinary_columns_with_the_names_of_marks_change_nothing(folder):
    Path("in.csv").write_text("text,label,status,answer,answer\na,x,discarded,We reject it.,\nb,y\n")
    assert built("in.csv") == (["x", "y"], {"a": "x", "b": "y"}, "")


@pytest.mark.parametrize("flags", ["--label label", "--question team.json"])
def test_a_file_of_rejected_rows_says_why_nothing_is_left(folder, flags):
    with pytest.raises(DataError, match="left out because their 'answer' is 'reject'"):
        built(saved("in.jsonl", label=["other"], answer=["reject"]), flags)


def test_labels_that_differ_only_in_punctuation_are_one_option_and_are_named(folder):
    options, found, said = built(saved("in.csv", label=["card.", "card", "card", "top_up", "top_up", "Top-up!"]))
    assert (options, found["a"], found["f"]) == (["card", "top_up"], "card", "top_up")
    assert "'card.' is read as 'card'" in said and "'Top-up!' is read as 'top_up'" in said


def test_signs_that_have_a_meaning_keep_labels_apart(folder):
    labels = ["C", "C++", "C#", "A", "A-", "1", "-1", "1.5", "15", ".5", "5", "5%", "<5", "?", "!", "[2,3)", "(2,3]"]
    options, _, said = built(saved("in.csv", label=labels))
    assert (sorted(options), said) == (sorted(labels), "")


@pytest.mark.parametrize(
    ("labels", "note"),
    [(["x", "NA"], "'NA' is an option"), ([0, 1, 2, -1], "'-1' is an option"), (["x", "x"], "only one option")],
)
def test_a_doubtful_option_is_named(folder, labels, note):
    assert note in built(saved("in.csv", label=labels))[2]


def test_one_text_with_different_labels_is_named_with_its_lines(folder):
    Path("in.csv").write_text("text,label\na,x\nb,x\nb,X\nc,y\na,x\na,y\nc,x\n")
    assert built("in.csv")[2].splitlines() == [
        "Texts that have different labels in different rows: 2. All are kept.",
        "One text is 'x' in line 2 and 'y' in line 7.",
        "One text is 'y' in line 5 and 'x' in line 8.",
    ]


def test_logged_requests_disagree_only_about_the_same_question(folder):
    asked = [("Late?", True), ("Lost?", False), ("Late?", False)]
    requests = ({"state": "a", "questions": {"q": samples.noul(text) | {"label": label}}} for text, label in asked)
    Path("in.jsonl").write_text("\n".join(map(json.dumps, requests)))
    assert "One text is 'true' in line 1 and 'false' in line 3." in built("in.jsonl", "")[2]
