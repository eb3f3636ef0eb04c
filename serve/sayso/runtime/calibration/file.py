"""The file that `sayso calibrate` and `sayso learn` write: its fits, and the model and prompts that they are for."""

import base64
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Self

import numpy
from numpy.typing import NDArray
from pydantic import Field, model_validator

from sayso.core import documents
from sayso.core.decision import Content, Kind, Provenance, Question, is_made_up
from sayso.errors import SettingsError
from sayso.runtime.calibration.gate import Gate
from sayso.runtime.calibration.seen import SeenStates

Matrix = NDArray[numpy.float32]
_STORED_FLOAT = numpy.dtype("<f2")
# These fields of a fit say how it was made. No answer depends on them.
_HISTORY = {"rows", "mix", "suite_sha256", "date", "scores", "seen", "teacher"}


def joint_question_hash(name: str, wording_sha256: str, context: str) -> str:
    """Returns a question's hash on a model that answers jointly. `context` is from `joint_context`."""
    return documents.digest([name, wording_sha256, context])


def joint_context(questions: Iterable[tuple[str, str]]) -> str:
    """Returns a hash of the questions that such a model reads together, from each one's name and `wording`."""
    return documents.digest(list(questions))


def with_prose(prompt_sha256: str) -> str:
    """Returns the hash of prompts that are as these, but write a question's objects and arrays as prose."""
    return documents.digest([prompt_sha256, "prose"])


class Asked(documents.Record):
    """A question's own text, with its options in the order that was fitted."""

    instructions: Content | None
    options: dict[str, Content | None]

    def question(self, name: str, kind: Kind) -> Question:
        return Question(name, kind, self.instructions, self.options)


class Head(documents.Record):
    """A linear map from a state's features to a logit for each option."""

    # A row for each option, as little-endian 16-bit floats in base64.
    weights: str = Field(min_length=1, repr=False)
    intercepts: list[float] = Field(min_length=1)

    @classmethod
    def rounded(cls, weights: Matrix, intercepts: Matrix, centre: Matrix) -> Self:
        """The arguments give `weights @ (features - centre) + intercepts`.

        The centre joins the intercepts after the weights are rounded, so a large centre does not magnify the rounding.
        """
        stored = weights.astype(_STORED_FLOAT)
        shifted = intercepts - stored.astype(float) @ centre
        return cls(weights=base64.b64encode(stored.tobytes()).decode(), intercepts=shifted.tolist())

    def matrix(self) -> Matrix:
        stored = numpy.frombuffer(base64.b64decode(self.weights, validate=True), _STORED_FLOAT)
        return stored.reshape(len(self.intercepts), -1).astype(numpy.float32)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not numpy.isfinite(self.matrix()).all():
            raise ValueError("the weights should be finite")
        return self


class Threshold(documents.Record):
    """Answers whose top probability reaches `top` are wrong at most `max_error` of the time, except with `risk`."""

    top: float = Field(ge=0, le=1)
    max_error: float = Field(gt=0, lt=1)
    risk: float = Field(gt=0, lt=1)
    # The share of its suite's test rows that chose it, if any did. Versions 1 and 2 do not say.
    test_share: Annotated[float, Field(gt=0, le=1)] | None = documents.optional()


class HeldOutScores(documents.Record):
    """What a fit scored when it was made, on rows that chose nothing."""

    rows: int = Field(ge=1)
    accuracy: float
    log_loss: float
    calibration_error: float
    # If its answers have `x_act`: the share of the rows where it is true, and the share of those that are wrong.
    acts_on: float | None = documents.optional()
    wrong_when_acting: float | None = documents.optional()
    # From version 4, for a set. Its `accuracy` is that of whole sets.
    micro_f1: float | None = documents.optional()


class Fit(documents.Record):
    """What was fitted for one question, or for every question of one type."""

    type: Kind
    # These two are set together. Without them, the fit applies to every question of its type.
    question: str | None = None
    question_sha256: str | None = None
    temperature: float = Field(ge=0.001, le=1000)
    bias: float = Field(0, ge=-1000, le=1000)
    # For one choice, score or set: a bias for each option, in their order.
    option_biases: list[Annotated[float, Field(ge=-1000, le=1000)]] = Field([])
    rows: int
    # Version 1 has none of these three.
    threshold: Threshold | None = documents.optional()
    asked: Asked | None = documents.optional()
    head: Head | None = documents.optional()
    # For one question: how many of the suite's rows had each option as their likeliest. Drift is measured from it.
    mix: Annotated[dict[str, Annotated[int, Field(ge=1)]], Field(min_length=1)] | None = documents.optional()
    # Versions 1 and 2 have none of the rest.
    gate: Gate | None = documents.optional()
    suite_sha256: str | None = documents.optional()
    # The day on which it was made, in ISO 8601 and UTC.
    date: str | None = documents.optional()
    scores: HeldOutScores | None = documents.optional()
    # The states that it learned from, so that its replacement can be compared with it on others.
    seen: SeenStates | None = documents.optional()
    # From version 4: the model that labelled its rows. Its scores and its promise are then of agreement with that.
    teacher: str | None = documents.optional()

    @property
    def id(self) -> str:
        """This is an answer's `x_fit_id`: a hash of all that its answers depend on. A head makes it slow to compute."""
        # Without the defaults, a field that a later version adds changes no stored fit's id.
        return documents.digest(self.model_dump(exclude=_HISTORY, exclude_defaults=True))[:12]

    @property
    def name(self) -> str:
        """This is an answer's `x_fit`."""
        if self.question is None:
            return f"type:{self.type}"
        return f"{'learned' if self.head else 'question'}:{self.question}"

    @property
    def saved_name(self) -> str | None:
        """Its question's name, unless a dialect made that up."""
        return None if not self.question or is_made_up(self.question, self.type) else self.question

    @property
    def biases(self) -> list[float]:
        return [0.0, self.bias] if self.bias else self.option_biases

    def as_question(self, name: str = "") -> Question:
        """It needs `asked`."""
        assert self.asked
        return self.asked.question(name, self.type)

    def summary(self) -> dict[str, Any]:
        """Returns its name, its id and its fields, less the large ones."""
        return {"name": self.name, "id": self.id, **self.model_dump(exclude={"asked", "head", "mix", "gate", "seen"})}

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if (self.question is None) != (self.question_sha256 is None) or (self.bias and self.type != "noul"):
            raise ValueError("a question needs its hash, and only a noul has a bias")
        if self.option_biases and (self.question is None or self.type == "noul"):
            raise ValueError("option_biases are for one choice, score or set")
        if self.threshold and self.question is None:
            raise ValueError("a threshold is for one question")
        if self.asked and self.as_question().sha256 != self.question_sha256:
            raise ValueError("asked is not the question that was fitted")
        if self.gate and not (self.head and self.gate.feature_count == self.head.matrix().shape[1]):
            raise ValueError("a gate needs a head that reads the same features")
        if self.head and (self.biases or not self.asked or len(self.asked.options) != len(self.head.intercepts)):
            raise ValueError("a head needs its question, a row for each option, and no biases")
        return self


def folder_tokenizer(revision: str | None) -> str | None:
    """Returns a provenance's `tokenizer_revision` if it is a hash of the content, and not a commit."""
    return revision if revision and revision.startswith("sha256:") else None


class Calibration(documents.Document):
    FORMAT = "sayso-calibration"
    LATEST_VERSION = 4

    model: str
    model_id: str
    weights_sha256: str | None = documents.optional()
    prompt_sha256: str
    # The provenance's, if that is the hash of a folder's tokenizer. The hash of the prompts covers only a few words.
    tokenizer_revision: str | None = documents.optional()
    rotations: int
    # The arithmetic that every fit was made in. Versions 1 and 2 do not say.
    precision: str | None = documents.optional()
    # The newest is first. Several may share a question's name, each for another wording.
    fits: list[Fit] = Field(min_length=1)

    @cached_property
    def sha256(self) -> str:
        return documents.digest(self.model_dump())

    def saved_questions(self) -> dict[str, list[Fit]]:
        """Returns the fits of each name that a request may ask by, newest first. All of them have `asked`."""
        saved: dict[str, list[Fit]] = {}
        for fit in self.fits:
            if fit.saved_name and fit.asked:
                saved.setdefault(fit.saved_name, []).append(fit)
        return saved

    def has_weights(self, model_id: str, weights_sha256: str | None) -> bool:
        """The hash of the whole weights decides. The id stands in for it where either side has none."""
        if self.weights_sha256 and weights_sha256:
            return self.weights_sha256 == weights_sha256
        return self.model_id == model_id

    def has_prompts(self, prompt_sha256: str | None) -> bool:
        """An NLI classifier's file may be from when objects were written as JSON. It holds if no fit rests on that."""
        asked = [fit.asked for fit in self.fits if fit.asked and not fit.head]
        parts = (part for each in asked for part in (each.instructions, *each.options.values()))
        is_plain = all(isinstance(part, str | None) for part in parts)
        return prompt_sha256 == self.prompt_sha256 or (is_plain and prompt_sha256 == with_prose(self.prompt_sha256))

    def has_tokenizer(self, revision: str | None) -> bool:
        """A commit cannot be compared with a hash, so only two folders' tokenizers can be found to differ."""
        return not self.tokenizer_revision or folder_tokenizer(revision) in (None, self.tokenizer_revision)

    def check(self, served: Provenance, *, weights_follow: bool = False) -> None:
        """With `weights_follow`, the weights have yet to be downloaded, and the caller checks again after that."""
        if not (weights_follow or self.has_weights(served.model_id, served.weights_sha256)):
            what = f"another model or revision: {self.model_id}, and this is {served.model_id}"
            if self.weights_sha256 and served.weights_sha256:
                what += ", whose weights have another hash"
        elif self.rotations != served.rotations:
            what = f"another prompt: rotations was {self.rotations}, and is {served.rotations}"
        elif not self.has_prompts(served.prompt_sha256):
            what = (
                f"another prompt: prompt_layout was not {served.prompt_layout}, or the model's template, its "
                "tokenizer or Sayso's wording has changed"
            )
            if self.model_id != served.model_id:
                what += f". Its model was {self.model_id}"
        elif not self.has_tokenizer(served.tokenizer_revision):
            what = "another tokenizer: the folder's tokenizer.json has changed"
        else:
            return
        raise SettingsError(f"The calibration was fitted for {what}. Fit it again with sayso calibrate or sayso learn.")
