"""How one question is answered: its prompts, and how their outputs are read."""

import dataclasses
import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from sayso.core.answers import NO_FIT
from sayso.core.decision import Question, Request, Verdict
from sayso.runtime.calibration.fits import Match
from sayso.runtime.calibration.scale import Scale, log_softmax
from sayso.runtime.engines.base import Output
from sayso.runtime.formats.similarity import Options
from sayso.runtime.prompts import Prompt

# Calibration files hold a hash of this request's prompts, so changing it would invalidate them all.
SPECIMEN = Request(
    "A state.",
    (
        Question("", "noul", "Is it?", {"false": None, "true": None}),
        Question("", "noul", None, {"false": "Not so", "true": "So"}),
        Question("", "choice", "Which?", {"one": "The first", "other": None}),
        Question("", "score", "How much?", {"0": "Little", "1": "Much"}),
    ),
)
# A language model's features are the logprobs of its first labels, after this question and this start of an answer.
# Learned fits are right only for these three values.
FEATURE_QUESTION = Question("features", "noul", "What is it about?", {"false": None, "true": None})
FEATURE_ANSWER = 'In one word: "'
FEATURE_LABELS = 256
_UNSCALED = Scale(1.0)
EACH_ALONE = Scale(1.0, independent=True)


@dataclass(frozen=True, slots=True)
class Plan:
    prompts: list[Prompt]
    scale: Scale = _UNSCALED
    match: Match | None = None
    # For a model with a head of its own: where each option's score is, among the scores of all the prompts in a row.
    # None stands for a score of zero.
    columns: tuple[int | None, ...] = ()
    # For an answer by similarity. They must have been embedded before it is read.
    options: Options | None = None
    # For a question that its family has saved: the wording that is answered.
    question: Question | None = None
    # For a set that is asked as nouls: their plans, whose prompts are this one's, in order.
    parts: tuple["Plan", ...] = ()

    def readings(self, outputs: Sequence[Output]) -> list[Sequence[float]]:
        """Turns the outputs of this plan's prompts into what its scale reads."""
        if self.match and self.match.fit.head:
            return [self.match.logits(outputs[0].features)]
        if self.options:
            logits = self.options.logits(outputs[0].values)
            return [log_softmax(self.match.in_wire_order(logits) if self.match else logits)]
        if self.columns:
            width = len(outputs[0].values)
            scores = [0.0 if at is None else outputs[at // width].values[at % width] for at in self.columns]
            return [scores if self.scale.independent else log_softmax(scores)]
        if self.parts:
            rest = iter(outputs)
            return [[part._log_odds(list(itertools.islice(rest, len(part.prompts)))) for part in self.parts]]
        return [output.logprobs for output in outputs]

    def _log_odds(self, outputs: Sequence[Output]) -> float:
        no, yes = (math.log(max(p, sys.float_info.min)) for p in self.scale.apply(self.readings(outputs)))
        return yes - no

    def answer(self, outputs: Sequence[Output]) -> tuple[list[float], Verdict]:
        """Returns the probabilities, and what the question's fit makes of them."""
        probabilities = self.scale.apply(self.readings(outputs))
        verdict = NO_FIT
        if self.match:
            verdict = self.match.verdict(probabilities, outputs[0].features if self.match.fit.gate else ())
        return probabilities, dataclasses.replace(verdict, question=self.question) if self.question else verdict
