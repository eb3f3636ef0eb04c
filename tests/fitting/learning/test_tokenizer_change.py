"""A fit on a folder's model is tied to that folder's tokenizer."""

import json

import pandas
import pytest

import sayso
from sayso.errors import SettingsError
from tests.tickets import TEAMS


def test_a_fit_is_refused_once_its_folders_tokenizer_has_changed(minilm, copy_of, tmp_path):
    folder, fits = copy_of(minilm), tmp_path / "fits.json"
    frame = pandas.DataFrame({"text": [f"ticket {at} for {TEAMS[at % 3]}" for at in range(60)], "label": TEAMS * 20})
    with sayso.Decider(folder) as decider:
        sayso.learn(sayso.build_suite(frame, label="label"), decider, sample=0).save(fits)
    for unchanged in (folder, minilm):
        sayso.Decider(unchanged, calibration=str(fits)).close()
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words["card"], words["bank"] = words["bank"], words["card"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(SettingsError, match="another tokenizer"):
        sayso.Decider(folder, calibration=str(fits))
