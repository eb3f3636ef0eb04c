"""`sayso pick` on a decision log, and what `sayso eval` then says of the promise."""

import json
from pathlib import Path

import pytest

import sayso
from sayso.core.questions import parse_questions
from sayso.errors import DataError
from sayso.runtime.calibration.file import Threshold
from sayso.server.decision_log import lines
from tests.fitting.parts import file_for, fit_for
from tests.tickets import ROWS, TEAM, invoke

TEXTS = [text for text, _ in ROWS]
ACTED = TEXTS[10:50]


def write_log(*, has_states=True, tenants=(None,), act=lambda text: text in TEXTS[:50]):
    """The first ten states were answered by an earlier fit, and every state was asked twice."""
    key, [question] = lines.make_key(Path("log")), parse_questions({"team": TEAM})
    with Path("log/decisions-1.jsonl").open("w") as file:
        for at, text in enumerate(sorted(TEXTS * 2, key=TEXTS.index)):
            answer = {"type": "choice", "question_sha256": question.sha256, "fit": "learned:team", "act": act(text)}
            answer |= {"fit_id": "old" if at < 20 else "new", "probabilities": {"billing": 0.1, "other": 0.9}}
            line = {"format_version": 2, "time": f"2026-01-01T00:00:00.{at:06}", "request_id": f"r{at}", "index": 0}
            line |= {"tenant": tenants[at % len(tenants)], "model": "m", "images": 0, "answers": {"topic": answer}}
            line |= {"state_hash": lines.state_hash(key, text), "state": text if has_states else None}
            print(json.dumps(line), file=file)


@pytest.mark.parametrize("has_states", [True, False])
def test_the_sample_is_of_the_states_that_the_newest_fit_acted_on(folder, has_states):
    write_log(has_states=has_states)
    states = None if has_states else "rows.csv"
    every = sayso.pick("log", states=states, question="team.json")
    assert sorted(row["text"] for row in every.rows) == sorted(ACTED)
    assert all(row["request_id"] == f"r{2 * TEXTS.index(row['text'])}.0" for row in every.rows)
    assert {(row["guess"], row["x_picked"]) for row in every.rows} == {("other", "acted")}
    assert "Rows left out because another fit acted on them: 20." in every.notes.lines()
    samples = [{row["text"] for row in sayso.pick("log", n=20, seed=seed, states=states).rows} for seed in range(12)]
    assert set.union(*samples) == set(ACTED) and {len(each) for each in samples} == {20}


def test_a_cascades_sample_is_of_its_first_model_though_the_last_one_answered_last(folder):
    write_log()
    written = [each.model_dump() for each in lines.read(Path("log"), lines.DecisionLine)]
    # The last model acts on five of its states, and refers the rest.
    for at, line in enumerate(written):
        line["answers"]["topic"]["model"] = "small" if at < 90 else "large"
    Path("log/decisions-1.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in written))
    picks = sayso.pick("log")
    assert sorted(row["text"] for row in picks.rows) == sorted(TEXTS[10:45])
    assert "on small. A cascade has no promise of its own" in " ".join(picks.notes.lines())


@pytest.mark.parametrize(
    ("log", "flags", "message"),
    [
        ({"has_states": False}, "", "their state is not logged; give --states"),
        ({"tenants": ("a", "b")}, "", "name one with --tenant, of 'a', 'b'"),
        ({"act": lambda _: None}, "", "no answer in it has x_act"),
        ({}, "--question other", "no such answer"),
    ],
)
def test_a_log_that_gives_no_sample_says_why(folder, log, flags, message):
    write_log(**log)
    with pytest.raises(DataError, match=message):
        invoke(f"pick log -o audit.csv {flags}")


def test_eval_says_whether_the_promise_holds(folder, llama, open_checkpoint):
    write_log()
    invoke("pick log -o audit.csv")
    assert Path("audit.csv").stat().st_mode & 0o007 == 0
    fit = fit_for("team", TEAM, threshold=Threshold(top=0.0, max_error=0.1, risk=0.1))
    Path("fits.json").write_text(file_for(open_checkpoint(llama), fit))
    frame = sayso.pick("log").to_frame().to_pandas()
    with sayso.Decider(llama, engine="transformers", calibration="fits.json") as decider:
        right = [each.answers["team"].choice for each in decider.decide_many(frame["text"], {"team": TEAM})]
        # Of 40 answers at 10%, the chance of at most 1 error is 8%, of 2 to 6 is 82%, and of 7 or more is 9.95%.
        for wrong, holds, words in ((1, True, "promise holds"), (2, None, "neither"), (7, False, "no longer holds")):
            others = ["billing" if label == "other" else "other" for label in right[:wrong]]
            suite = sayso.build_suite(frame.assign(label=others + right[wrong:]), questions="team.json")
            report = sayso.evaluate(suite, decider)
            check = report.summary.questions[0].promise_check
            assert (check.acted, check.wrong, check.holds) == (40, wrong, holds) and words in str(report)
