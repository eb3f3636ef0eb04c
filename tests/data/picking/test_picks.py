"""`sayso pick` on a table, and the suite that its tables make."""

import csv
import json
from pathlib import Path

import pandas
import pytest

import sayso
from sayso.errors import DataError, SettingsError
from tests import releases
from tests.fitting.parts import TOPICS
from tests.tickets import TEAM, invoke, leaning, lines

QUESTION = {"team": {"type": "choice", "instructions": "Who handles this?", "criteria": dict.fromkeys(TOPICS)}}
TEAM_OF = {f"{text}, order {number}": team for team, texts in TOPICS.items() for text in texts for number in range(20)}
FRAME = pandas.DataFrame({"text": list(TEAM_OF)})


def opened(**settings):
    return sayso.Decider(releases.download(releases.MINILM), engine="transformers", **settings)


def labelled(picks):
    frame = picks.to_frame()
    return frame.assign(label=frame["text"].map(TEAM_OF))


def read(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill_in(name, label):
    rows = [row | {"label": label(row)} for row in read(name)]
    with Path(name).open("w", newline="") as file:
        (writer := csv.DictWriter(file, rows[0])).writeheader()
        writer.writerows(rows)
    return rows


def test_two_rounds_give_a_spread_and_then_the_least_certain_rows(folder):
    with opened() as decider:
        first = sayso.pick(FRAME, decider, n=40, question=QUESTION)
        assert first.counts == {"random": 6, "spread": 34}
        # A random draw of 17 would miss one of the 12 kinds of ticket nine times in ten.
        few = sayso.pick(FRAME, decider, n=20).rows
        assert len({row["text"].partition(",")[0] for row in few if row["x_picked"] == "spread"}) == 12
        suite = sayso.build_suite(labelled(first), questions=QUESTION)
        sayso.learn(suite, decider, sample=0).save("fits.json", force=True)
    with opened(calibration="fits.json") as decider:
        second = sayso.pick(FRAME, decider, n=20, skip=first)
        decisions = decider.decide_many(list(TEAM_OF), QUESTION)
        answers = {text: each.answers["team"] for text, each in zip(TEAM_OF, decisions, strict=True)}
        # With a share of 1, this is every row that is ever drawn at random.
        reserved = sayso.pick(FRAME, decider, n=200, random_share=1).rows
        suite = sayso.build_suite([labelled(first), labelled(second)], questions=QUESTION)
        [fitted] = sayso.learn(suite, decider, max_error=0.5, sample=0).fitted
    assert second.counts == {"random": 3, "uncertain": 17}
    assert all(row["guess"] == answers[row["text"]].choice and row["label"] is None for row in second.rows)

    def texts(rows, *reasons):
        return {row["text"] for row in rows if row["x_picked"] in reasons}

    def gap(text):
        *_, next_best, best = sorted(answers[text].probabilities.values())
        return best - next_best

    rounds, drawn = first.rows + second.rows, texts(first.rows + second.rows, "random")
    assert len({row["text"] for row in rounds}) == 60
    assert drawn <= texts(reserved, "random") and not texts(rounds, "spread", "uncertain") & texts(reserved, "random")
    passed_over = TEAM_OF.keys() - texts(reserved, "random") - {row["text"] for row in rounds}
    assert max(map(gap, texts(second.rows, "uncertain"))) <= min(map(gap, passed_over)) + 0.01
    hashes = {case.state_sha256 for case in suite.cases() if case.request["state"] in drawn}
    assert set(fitted.roles.choosing.states) == hashes and not hashes & set(fitted.roles.learned.states)


@pytest.fixture
def pick(folder, server):
    """The server has no features, and no fit. So this is for draws that leave nothing to choose."""
    return lambda more: invoke(f"pick --question team.json --url {server.url} {more}")


def test_a_rounds_table_has_the_guess_and_rows_without_a_label_are_left_out_with_a_count(pick):
    assert "60 rows" in pick("rows.csv -o one.csv")
    pick("rows.csv -n 4 --random-share 1 -o untouched.jsonl")
    assert list(read("one.csv")[0]) == ["row", "text", "guess", "label", "x_picked"]
    for row in read("one.csv"):
        p = leaning(row["text"], list(TEAM["criteria"]))
        assert (row["guess"], row["label"]) == (list(TEAM["criteria"])[p.index(max(p))], "")
    rows = fill_in("one.csv", lambda row: row["guess"] if int(row["row"]) > 10 else "")
    said = invoke("suite build untouched.jsonl one.csv --question team.json -o suite", "stderr")
    assert "Rows left out because they have no label yet: 14." in said
    parts = {case.request["state"]: case.part for case in sayso.Suite.open("suite").cases()}
    assert parts == {row["text"]: "test" if row["x_picked"] == "random" else "fit" for row in rows if row["label"]}
    with pytest.raises(DataError, match=r"one\.csv exists"):
        pick("rows.csv -o one.csv")
    assert "10 rows" in pick("rows.csv --skip suite -o two.csv")
    with pytest.raises(DataError, match="All are among those to --skip"):
        pick("rows.csv --skip suite --skip two.csv -o three.csv")


def test_skipping_rows_that_were_not_picked_warns_that_the_random_ones_may_lack_the_hard_cases(folder, server):
    with sayso.Client(server.url) as client:

        def picks(**options):
            return sayso.pick(FRAME, client, question={"team": TEAM}, **{"n": 5, "random_share": 1} | options)

        first = picks()
        suite = sayso.build_suite(first.to_frame().assign(label="other"), questions={"team": TEAM})
        assert picks(skip=first).notes.lines() == picks(skip=suite).notes.lines() == []
        [warning] = picks(skip=first.to_frame()[["text"]]).notes.lines()
    assert warning.startswith("5 of the ") and "a threshold will promise too much" in warning


def test_the_advised_command_reads_a_table_whose_states_are_in_another_column(pick):
    FRAME[:5].rename(columns={"text": "the body"}).to_csv("bodies.csv", index=False)
    said = pick("bodies.csv --text 'the body' -o one.csv")
    fill_in("one.csv", lambda row: row["guess"])
    command = said.partition("give it to sayso ")[2].partition(" with your")[0]
    assert "5 of 5 rows" in invoke(f"{command} one.csv --question team.json -o suite")


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_a_state_comes_back_as_it_was_though_a_spreadsheet_would_run_it(folder, pick, name):
    states = ["@ann, hi", "'@ann, hi", "a;=SUM(A1)", "a\r\nb", {"b": 1, "a": "x;=1"}, *map(str, range(20))]
    Path("in.jsonl").write_text("\n".join(json.dumps({"text": state}) for state in [*states, "", states[0]]))
    pick(f"in.jsonl -o {name}")
    if name == "out.csv":
        assert ";=" not in Path(name).read_text()
        fill_in(name, lambda row: "other")
        source = name
    else:
        frame = pandas.read_parquet(name) if name == "out.parquet" else pandas.DataFrame(lines(Path(name)))
        source = frame.assign(label="other")
    suite = sayso.build_suite(source, questions="team.json")
    assert sorted(str(case.request["state"]) for case in suite.cases()) == sorted(map(str, states))


def table(reasons):
    texts = [f"row {at}" for at in range(len(reasons))]
    return pandas.DataFrame({"text": texts, "label": "other", "x_picked": reasons})


@pytest.mark.parametrize(
    ("reasons", "options", "tested"),
    [
        (["random", "uncertain", "spread", "acted"], {}, 1),
        (["random", *[None] * 10], {}, 1),
        (["random", *[None] * 10], {"fit_share": 0.8}, 3),
        (["acted"] * 5, {}, 5),
        (["acted"] * 5 + [None] * 10, {}, 2),
    ],
)
def test_no_row_that_the_model_chose_is_tested_beside_others(reasons, options, tested):
    suite = sayso.build_suite(table(reasons), questions={"team": TEAM}, **options)
    found = [reasons[case.index] for case in suite.cases() if case.part == "test"]
    assert suite.has_own_split and len(found) == tested
    assert set(found) <= {"random", None} or set(reasons) == {"acted"}


@pytest.mark.parametrize(
    ("reasons", "message"), [(["uncertain"] * 30, "no row that was drawn at random"), (["mine"], "should be one of")]
)
def test_a_table_that_cannot_give_a_threshold_is_refused(reasons, message):
    with pytest.raises(DataError, match=message):
        sayso.build_suite(table(reasons), questions={"team": TEAM})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "from 1 to 5,000"),
        ({"random_share": 0}, "above 0"),
        ({"question": {"a": TEAM, "b": TEAM}}, "for one question"),
        ({"text": "label"}, "its own column 'label'"),
        ({"tenant": "a"}, "for a decision log"),
        ({"sheet": "a"}, "for a file"),
        ({}, "needs a Decider or a Client"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(options, message):
    with pytest.raises(SettingsError, match=message):
        sayso.pick(FRAME, **options)
