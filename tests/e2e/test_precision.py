"""A cluster's replicas load in the precision of their fits, also where those reach them only after the load."""

import json

import httpx
import pytest

from tests import samples
from tests.commands import assert_fails_in_one_line, sayso, serving
from tests.fitting.parts import file_for, fit_for


@pytest.mark.long
def test_a_file_too_large_to_travel_with_the_settings_decides_the_precision(release_of, open_checkpoint, tmp_path):
    model, fits = release_of("nli-bert"), tmp_path / "fits.json"
    file = json.loads(file_for(open_checkpoint(model), fit_for("q", samples.noul())))
    fits.write_text(json.dumps(file | {"format_version": 3, "precision": "int8"}) + " " * 2**20)
    with serving(model, "--calibration", fits) as server:
        assert '"precision":"int8"' in httpx.get(f"{server.url}/v1/models").text
        assert server.ask("A box.", {"q": samples.noul()}).status_code == 200
    assert_fails_in_one_line(sayso("serve", model, "--calibration", fits, "--dtype", "float32"), "fitted in int8")
