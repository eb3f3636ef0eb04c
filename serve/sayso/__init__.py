"""Typed questions about a state, answered with calibrated probabilities."""

import importlib.util
from typing import TYPE_CHECKING

from sayso.core.answers import Answer, ChoiceAnswer, Decision, Features, NoulAnswer, ScoreAnswer, SetAnswer
from sayso.core.decision import Origin, Provenance, Usage
from sayso.core.questions import Choice, Noul, Score, Set
from sayso.core.saved import SavedQuestion
from sayso.core.typed import TypedDecision
from sayso.errors import (
    CheckpointError,
    DataError,
    EngineError,
    InvalidRequestError,
    RequestError,
    ResourceError,
    SaysoError,
    SettingsError,
    TooLongError,
    UnsupportedRequestError,
)

if TYPE_CHECKING:
    from sayso.client.client import Client
    from sayso.data.frames import decide_table
    from sayso.data.picking.picks import Picks, pick
    from sayso.data.suites.building import build_suite
    from sayso.data.suites.suite import Suite
    from sayso.fitting.evaluation import Report, evaluate
    from sayso.fitting.pipeline import Fits, calibrate, learn
    from sayso.runtime.decider import Decider

# These are imported on first use, so that `import sayso` is quick. Of them, sayso-client has only `Client`.
_MODULES = {
    "Client": "sayso.client.client",
    "Decider": "sayso.runtime.decider",
    "Fits": "sayso.fitting.pipeline",
    "Picks": "sayso.data.picking.picks",
    "Report": "sayso.fitting.evaluation",
    "Suite": "sayso.data.suites.suite",
    "build_suite": "sayso.data.suites.building",
    "calibrate": "sayso.fitting.pipeline",
    "decide_table": "sayso.data.frames",
    "evaluate": "sayso.fitting.evaluation",
    "learn": "sayso.fitting.pipeline",
    "pick": "sayso.data.picking.picks",
}

__all__ = [
    "Answer",
    "CheckpointError",
    "Choice",
    "ChoiceAnswer",
    "Client",
    "DataError",
    "Decider",
    "Decision",
    "EngineError",
    "Features",
    "Fits",
    "InvalidRequestError",
    "Noul",
    "NoulAnswer",
    "Origin",
    "Picks",
    "Provenance",
    "Report",
    "RequestError",
    "ResourceError",
    "SavedQuestion",
    "SaysoError",
    "Score",
    "ScoreAnswer",
    "Set",
    "SetAnswer",
    "SettingsError",
    "Suite",
    "TooLongError",
    "TypedDecision",
    "UnsupportedRequestError",
    "Usage",
    "build_suite",
    "calibrate",
    "decide_table",
    "evaluate",
    "learn",
    "pick",
]

# A type checker would accept any misspelt name if it saw this function.
if not TYPE_CHECKING:
    _MISSING = set() if importlib.util.find_spec("sayso.runtime") else _MODULES.keys() - {"Client"}
    __all__ = [name for name in __all__ if name not in _MISSING]

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'sayso' has no attribute {name!r}")
        if name in _MISSING:
            raise ImportError(
                f"sayso.{name} needs the whole package, and only sayso-client is installed. "
                "Run `pip install .` in Sayso's repository, or ask a server with sayso.Client."
            )
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
