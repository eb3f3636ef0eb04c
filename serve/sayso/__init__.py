"""Typed questions about a state, answered with calibrated probabilities."""

from sayso.answers import Answer, ChoiceAnswer, Decision, NoulAnswer, ScoreAnswer
from sayso.decider import Decider
from sayso.decision import Provenance, Usage
from sayso.errors import (
    CheckpointError,
    EngineError,
    InvalidRequestError,
    RequestError,
    ResourceError,
    SaysoError,
    SettingsError,
    TooLongError,
    UnsupportedRequestError,
)
from sayso.questions import Choice, Noul, Score

__all__ = [
    "Answer",
    "CheckpointError",
    "Choice",
    "ChoiceAnswer",
    "Decider",
    "Decision",
    "EngineError",
    "InvalidRequestError",
    "Noul",
    "NoulAnswer",
    "Provenance",
    "RequestError",
    "ResourceError",
    "SaysoError",
    "Score",
    "ScoreAnswer",
    "SettingsError",
    "TooLongError",
    "UnsupportedRequestError",
    "Usage",
]
