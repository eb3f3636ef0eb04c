"""What a run's summary says of each question."""

import json
from pathlib import Path

from sayso.runtime.calibration.file import Threshold
from tests.fitting.parts import file_for, fit_for
from tests.tickets import TEAM, TEAMS, invoke


def test_of_two_fits_with_one_name_a_question_is_shown_its_own_threshold(suite, llama, open_checkpoint):
    other, own = (
        fit_for("choice", question, threshold=Threshold(top=top, max_error=0.1, risk=0.1))
        for question, top in ((TEAM | {"instructions": "Who caused this?"}, 0.9), (TEAM, 0.6))
    )
    Path("fits.json").write_text(file_for(open_checkpoint(llama), other, own))
    scored = json.loads(invoke(f"eval suite --model {llama} --engine transformers --calibration fits.json --json"))
    assert [question["served_threshold"]["top"] for question in scored["questions"]] == [0.6]


def test_rows_that_were_not_drawn_at_random_choose_no_threshold(folder, server):
    """The model is right on every picked row, and on a third of the random ones."""
    server.probabilities = lambda state, options: [0.98, 0.01, 0.01]
    picked = [f"easy {at},billing,spread" for at in range(600)]
    drawn = [f"usual {at},{TEAMS[at % 3]},random" for at in range(45)]
    Path("round.csv").write_text("\n".join(["text,label,x_picked", *picked, *drawn]))
    invoke("suite build round.csv --question team.json -o picked")
    [scored] = json.loads(invoke(f"eval picked --url {server.url} --json"))["questions"]
    assert scored["scores"]["accuracy"] > 0.95 and scored["safe_threshold"] is None
