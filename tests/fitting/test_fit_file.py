"""What a new fit may do to a calibration file."""

import pytest

from sayso.errors import DataError
from sayso.fitting import fit_file
from sayso.runtime.calibration.file import Fit
from tests.fitting.parts import fit_for
from tests.tickets import TEAM

SERVED = {"model_id": "m", "prompt_sha256": "p", "rotations": 1}
EVERY_CHOICE = Fit(type="choice", temperature=2, rows=20)
REORDERED = TEAM | {"criteria": dict.fromkeys(reversed(TEAM["criteria"]))}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (EVERY_CHOICE, Fit(type="choice", temperature=9, rows=20)),
        (EVERY_CHOICE, fit_for("team", TEAM)),
        (fit_for("team", TEAM), fit_for("renamed", TEAM)),
        (fit_for("team", TEAM), fit_for("renamed", REORDERED)),
    ],
)
def test_a_fit_that_is_not_recommended_takes_no_question_from_an_old_one(tmp_path, old, new):
    fit_file.add(path := tmp_path / "fits.json", "m", SERVED, [old])
    with pytest.raises(DataError, match=f"{new.name} is not recommended, so .* keeps its old one, {old.name}"):
        fit_file.add(path, "m", SERVED, [new], [new])
    assert fit_file.read_earlier(path).fits == [old]
    fit_file.add(path, "m", SERVED, [new])
    assert new in fit_file.read_earlier(path).fits


def test_a_fit_of_the_deepest_question_is_read_again(tmp_path):
    deep = "x"
    for _ in range(64):
        deep = [deep]
    fit = fit_for("q", {"type": "choice", "instructions": deep, "criteria": {"a": deep, "b": None}})
    fit_file.add(path := tmp_path / "fits.json", "m", SERVED, [fit])
    assert fit_file.read_earlier(path).fits == [fit]
