"""The file that `sayso calibrate` writes: its fits, and the model and prompts that they are valid for."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from sayso.calibration.scale import Scale
from sayso.core import documents
from sayso.core.decision import Kind, Provenance, Question
from sayso.errors import DataError, SettingsError, UnsupportedRequestError


def wording(question: Question) -> str:
    """Returns a hash of all that the model sees of a question."""
    return documents.digest([question.kind, question.instructions, question.options])


class Fit(documents.Record):
    type: Kind
    # These two are set together. Without them, the fit applies to every question of its type.
    question: str | None = None
    question_sha256: str | None = None
    temperature: float = Field(ge=0.001, le=1000)
    bias: float = Field(0, ge=-1000, le=1000)
    # For one choice or score: a bias for each option, in their order.
    option_biases: list[Annotated[float, Field(ge=-1000, le=1000)]] = Field([])
    rows: int

    @property
    def biases(self) -> Sequence[float]:
        return (0.0, self.bias) if self.bias else self.option_biases

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if (self.question is None) != (self.question_sha256 is None) or (self.bias and self.type != "noul"):
            raise ValueError("a question needs its hash, and only a noul has a bias")
        if self.option_biases and (self.question is None or self.type == "noul"):
            raise ValueError("option_biases are for one choice or score")
        return self


class Calibration(documents.Document):
    FORMAT = "sayso-calibration"

    model: str
    model_id: str
    prompt_sha256: str
    rotations: int
    fits: list[Fit] = Field(min_length=1)

    @classmethod
    def open(cls, setting: str) -> Self:
        """The setting is a path, or the file's text."""
        try:
            if setting.lstrip("\ufeff \r\n").startswith("{"):
                return cls.parse(setting.encode(), "its text")
            return cls.read(Path(setting).expanduser())
        except DataError as error:
            raise SettingsError(f"Setting calibration: {error}") from None

    @cached_property
    def sha256(self) -> str:
        return documents.digest(self.model_dump())

    def check(self, served: Provenance) -> None:
        if self.model_id != served.model_id:
            what = f"another model or revision: {self.model_id}, and this is {served.model_id}"
        elif self.rotations != served.rotations:
            what = f"another prompt: rotations was {self.rotations}, and is {served.rotations}"
        elif self.prompt_sha256 != served.prompt_sha256:
            what = (
                f"another prompt: prompt_layout was not {served.prompt_layout}, or the model's template, its "
                "tokenizer or Sayso's wording has changed"
            )
        else:
            return
        raise SettingsError(f"The calibration was fitted for {what}. Run sayso eval and sayso calibrate again.")

    def scale(self, question: Question, own: Scale) -> Scale:
        """Returns `own` with the question's fit applied. Fits are matched by wording, as some dialects lack names."""
        named = [fit for fit in self.fits if fit.question_sha256]
        digest = wording(question) if named else None
        fit = next((fit for fit in named if fit.question_sha256 == digest), None)
        if fit is None and any(fit.question == question.name for fit in named):
            raise UnsupportedRequestError(
                f"Question {question.name!r} was calibrated with other instructions or options. Send those, give this "
                "one another name, or calibrate it again."
            )
        fit = fit or next((fit for fit in self.fits if fit.type == question.kind and not fit.question_sha256), None)
        if fit and len(fit.option_biases) not in (0, len(question.options)):
            raise UnsupportedRequestError(f"The calibration of question {question.name!r} is damaged. Fit it again.")
        return own.then(fit.temperature, fit.biases) if fit else own
