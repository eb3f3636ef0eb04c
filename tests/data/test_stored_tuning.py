"""A tuned encoder's record of format version 1, which every release must open whole. Never regenerate it.

It has the states of the fit part of the suite of version 3. No weights are stored beside it.
"""

from pathlib import Path

from sayso.data.suites.suite import open_suite
from sayso.fitting.tuning import Tuning
from sayso.runtime.checkpoint.source import Source

STORED = Path(__file__).parents[1] / "stored/tuning"


def test_the_record_is_found_in_a_models_folder_and_knows_its_states():
    record = Tuning.of_model(Source("tuned", None, STORED))
    assert record.text() == (STORED / "sayso_tuning.json").read_bytes()
    cases = list(open_suite(STORED.with_name("v3-suite") / "suite").cases())
    assert [record.has(case.state_sha256) for case in cases] == [case.part == "fit" for case in cases]
