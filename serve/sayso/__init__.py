"""Typed questions about a state, answered with calibrated probabilities."""

from sayso.client.client import Client
from sayso.core.answers import Answer, ChoiceAnswer, Decision, NoulAnswer, ScoreAnswer
from sayso.core.decision import Provenance, Usage
from sayso.core.questions import Choice, Noul, Score
from sayso.core.typed import TypedDecision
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
from sayso.runtime.decider import Decider

__all__ = [
    "Answer",
    "CheckpointError",
    "Choice",
    "ChoiceAnswer",
    "Client",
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
    "TypedDecision",
    "UnsupportedRequestError",
    "Usage",
]
