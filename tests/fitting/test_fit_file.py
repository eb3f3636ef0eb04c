"""What a new fit may do to a calibration file, and how an old one leaves it."""

import shutil
from pathlib import Path

import pytest

from sayso.errors import DataError
from sayso.fitting import fit_file
from sayso.fitting.replacement import Candidate
from sayso.runtime.calibration.file import Calibration, Fit, HeldOutScores, Threshold
from tests.fitting.parts import fit_for
from tests.tickets import TEAM, TEAMS, invoke

SERVED = {"model_id": "m", "prompt_sha256": "p", "rotations": 1}
PATH = Path("fits.json")
EVERY_CHOICE = Fit(type="choice", temperature=2, rows=20)
REORDERED = TEAM | {"criteria": dict.fromkeys(reversed(TEAMS))}
WIDER = TEAM | {"criteria": dict.fromkeys([*TEAMS, "legal"])}
CUT = Threshold(top=0.9, max_error=0.1, risk=0.1)

pytestmark = pytest.mark.usefixtures("folder")


def add(*fits, objection=None, force=False, **provenance):
    candidates = [Candidate(fit, objection=objection) for fit in fits]
    return fit_file.add(PATH, "m", SERVED | provenance, candidates, force=force)


def saved(path=PATH):
    return Calibration.read(Path(path)).fits


def scored(accuracy, suite="s", **more):
    scores = HeldOutScores(rows=100, accuracy=accuracy, log_loss=1, calibration_error=0)
    return fit_for("team", TEAM, suite_sha256=suite, scores=scores, **more)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (EVERY_CHOICE, Fit(type="choice", temperature=9, rows=20)),
        (EVERY_CHOICE, fit_for("team", TEAM)),
        (fit_for("team", TEAM), fit_for("renamed", REORDERED)),
        (fit_for("team", TEAM), fit_for("team", WIDER)),
    ],
)
def test_a_fit_that_is_not_recommended_takes_no_question_from_an_old_one_unless_it_is_forced(old, new):
    add(old)
    with pytest.raises(DataError, match=r"is not recommended.* fits\.json is unchanged"):
        add(new, objection="it guesses")
    assert saved() == [old] and saved("fits.json.refused")[0] == new
    add(new, objection="it guesses", force=True)
    assert saved()[0] == new and add(new, objection="it guesses")[-1] == "fits.json has these fits already."


@pytest.mark.parametrize("name", ["team", "choice", "questions[0]"])
def test_a_new_wording_replaces_nothing_and_retraining_an_earlier_one_leaves_it_the_earlier(name):
    old, wider, again = fit_for(name, TEAM), fit_for(name, WIDER), fit_for(name, TEAM, temperature=3)
    add(old)
    notes = add(wider)
    assert saved() == [wider, old] and (f"--retire {old.id}" in notes[0]) == (name == "team")
    assert "--retire" not in " ".join(add(again, force=True))
    assert saved() == [wider, again]


@pytest.mark.parametrize("order", [1, -1])
def test_of_wordings_that_are_saved_together_the_widest_and_then_the_commonest_is_the_newest(order):
    common, rare = fit_for("team", TEAM, rows=900), fit_for("team", TEAM | {"instructions": "Who handles this? "})
    add(common)
    add(*[wider := fit_for("team", WIDER), common, rare][::order])
    assert Calibration.read(PATH).saved_questions() == {"team": [wider, common, rare]}


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (fit_for("renamed", TEAM), "no longer ask by the old name"),
        (fit_for("team", TEAM), "would lose x_act"),
    ],
)
def test_a_replacement_may_take_neither_the_name_nor_x_act_from_clients(new, reason):
    add(fit_for("team", TEAM, threshold=CUT))
    with pytest.raises(DataError, match=reason):
        add(new)


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (fit_for("team", WIDER), "would lose x_act"),
        (fit_for("team", TEAM | {"criteria": dict.fromkeys(TEAMS[:2])}, threshold=CUT), "lacks 1 of .* 'other'"),
    ],
)
def test_a_new_wording_may_take_neither_x_act_nor_an_option_from_clients_that_ask_by_name(new, reason):
    add(old := fit_for("team", TEAM, threshold=CUT))
    with pytest.raises(DataError, match=f"clients that ask by name.* {reason}"):
        add(new)
    assert f"by name now gets {new.id}" in " ".join(add(new, force=True)) and saved() == [new, old]


def test_a_lost_threshold_is_put_down_to_the_rows_if_one_was_asked_for():
    add(fit_for("team", TEAM, threshold=CUT))
    with pytest.raises(DataError, match=r"has no threshold\. Too few rows\."):
        fit_file.add(PATH, "m", SERVED, [Candidate(fit_for("team", TEAM), why_no_threshold="Too few rows")])


def test_a_fit_of_another_kind_or_model_is_compared_by_its_scores_on_the_same_suite():
    add(scored(0.8))
    for new, reason in (
        (scored(0.7, features=4), "70.0% against the old one's 80.0%"),
        (scored(0.9, "t"), "one suite"),
    ):
        with pytest.raises(DataError, match=reason):
            add(new, model_id="other")
    add(learned := scored(0.9, features=4), model_id="other")
    assert saved() == [learned]


@pytest.mark.parametrize("precision", ["float32", None])
def test_a_file_has_one_precision(precision):
    add(EVERY_CHOICE, precision=precision)
    with pytest.raises(DataError, match=r"made in float.*, and these are made in int8"):
        add(fit_for("team", TEAM), precision="int8", force=True)


def test_every_earlier_file_is_kept_and_as_private_as_it_was():
    contents = []
    for temperature in (1, 2, 3):
        add(fit_for("team", TEAM, temperature=temperature), force=True)
        PATH.chmod(0o600)
        contents.append(PATH.read_bytes())
    copies = sorted(Path().glob("fits.json.old-*"))
    assert [(copy.read_bytes(), copy.stat().st_mode & 0o777) for copy in copies] == [(c, 0o600) for c in contents[:2]]


def test_fits_are_listed_and_retired_by_id():
    add(old := scored(0.8))
    add(wider := fit_for("team", WIDER), EVERY_CHOICE)
    before, listed = PATH.read_bytes(), [line.split() for line in invoke("fits fits.json").splitlines()[1:]]
    assert [line[:3] for line in listed[::2]] == [
        ["question:team", wider.id, "4"],
        ["question:team", "(earlier)", old.id],
    ]
    assert "80.0%" in listed[2]
    assert f"by name now gets {old.id}" in invoke(f"fits fits.json --retire {wider.id}", "stderr")
    assert saved() == [EVERY_CHOICE, old] and Path("fits.json.old-2").read_bytes() == before
    for ids, reason in ((wider.id, "no fit with the id"), (f"{old.id} --retire {EVERY_CHOICE.id}", "no fit left")):
        with pytest.raises(DataError, match=reason):
            invoke(f"fits fits.json --retire {ids}")


def test_a_stored_files_fits_have_ids_and_outlast_a_retirement():
    shutil.copy(Path(__file__).parents[1] / "stored/v2/calibration.json", PATH)
    first, *rest = saved()
    assert first.id in invoke("fits fits.json") and first.id not in invoke(f"fits fits.json --retire {first.id}")
    assert saved() == rest


def test_an_id_follows_the_answers_and_not_the_history():
    fit = fit_for("team", TEAM, 4)
    changes = {"temperature": 3, "threshold": Threshold(top=0.9, max_error=0.1, risk=0.1), "head": None}
    assert len({fit.id, *(fit.model_copy(update={name: value}).id for name, value in changes.items())}) == 4
    assert fit.model_copy(update={"date": "2030-01-01", "rows": 99, "suite_sha256": "s"}).id == fit.id


def test_a_fit_of_the_deepest_question_is_read_again():
    deep = "x"
    for _ in range(64):
        deep = [deep]
    add(fit := fit_for("q", {"type": "choice", "instructions": deep, "criteria": {"a": deep, "b": None}}))
    assert saved() == [fit]
