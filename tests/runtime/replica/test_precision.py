"""A fit is served in the precision that its file records."""

import json

import pytest

from sayso import Decider
from sayso.errors import SettingsError
from sayso.operation.settings import ModelSettings
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits
from tests import samples
from tests.fitting.parts import file_for, fit_for

pytestmark = pytest.mark.usefixtures("cpu_with_bfloat16")


@pytest.fixture(scope="module")
def model(release_of):
    return release_of("nli-bert")


@pytest.fixture
def fits_in(model, open_checkpoint):
    """Returns a file's text. Without a precision, it has the format that the first release wrote."""
    file = json.loads(file_for(open_checkpoint(model), fit_for("q", samples.noul())))
    return lambda precision: json.dumps(file | ({"format_version": 3, "precision": precision} if precision else {}))


@pytest.mark.parametrize("recorded", ["float32", "bfloat16", "int8"])
def test_auto_follows_the_file(model, fits_in, recorded):
    with Decider(model, calibration=fits_in(recorded)) as following, Decider(model, dtype=recorded) as told:
        assert following.provenance.precision == recorded
        assert following.provenance.model_sha256 == told.provenance.model_sha256


def test_a_file_that_records_none_runs_in_float32_unless_it_is_told_otherwise(model, fits_in):
    def precision(**settings):
        with Decider(model, **settings) as decider:
            return decider.provenance.precision

    assert precision() == "bfloat16"
    assert precision(calibration=fits_in(None)) == "float32"
    assert precision(calibration=fits_in(None), dtype="bfloat16") == "bfloat16"


@pytest.mark.parametrize(("recorded", "dtype"), [("int8", "float32"), ("float32", "bfloat16"), (None, "int8")])
def test_a_dtype_that_conflicts_with_the_file_stops_the_start(model, fits_in, recorded, dtype):
    with pytest.raises(SettingsError, match=f"dtype is {dtype}, and the calibration was fitted in {recorded or 'fl'}"):
        Decider(model, calibration=fits_in(recorded), dtype=dtype)


def test_a_precision_of_a_later_release_is_refused(model, fits_in):
    with pytest.raises(SettingsError, match="precision is 'int4'"):
        Decider(model, calibration=fits_in("int4"))


def test_int8_is_only_for_an_encoder_on_a_cpu(model, llama):
    with pytest.raises(SettingsError, match="only for encoders"):
        Decider(llama, dtype="int8")
    with pytest.raises(SettingsError, match="int8 runs only on a CPU"):
        Decider(model, dtype="int8", device="cuda")


async def test_a_running_model_refuses_a_file_of_another_precision_and_keeps_its_fits(model, fits_in):
    replica = await Replica.load(ModelSettings(model=str(model), calibration=fits_in("bfloat16")), Limits())
    try:
        served = replica.provenance
        for recorded, needed in (("int8", "int8"), ("float32", "float32"), (None, "float32")):
            with pytest.raises(SettingsError, match=f"served in {needed}, and the model is running in bfloat16"):
                await replica.reloader.apply(fits_in(recorded))
            assert replica.provenance == served
        await replica.reloader.apply(fits_in("bfloat16").replace('"rows": 20', '"rows": 21'))
        assert replica.provenance.calibration_sha256 != served.calibration_sha256
    finally:
        replica.close()
