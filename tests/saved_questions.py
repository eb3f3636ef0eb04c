"""The saved question `intent`, before and after it gains an option."""

from sayso.runtime.calibration.file import Threshold
from tests.fitting.parts import file_for, fit_for

OLD = {"type": "choice", "instructions": "What for?", "criteria": {"pay": "A payment", "close": None}}
NEW = OLD | {"criteria": {"loan": None, **OLD["criteria"]}}
# The tiny model has this many features.
FEATURES = 256


def learned(question, top=0.0, name="intent", **more):
    return fit_for(name, question, FEATURES, threshold=Threshold(top=top, max_error=0.05, risk=0.1), **more)


OLD_FIT, NEW_FIT = learned(OLD), learned(NEW)


def fits_text(checkpoint, *fits):
    return file_for(checkpoint, *fits).replace('"format_version": 2', '"format_version": 3')
