"""A cascade asks its models in turn. Each gets the questions whose answers so far may not be acted on.

An answer without a threshold may not be acted on. A model that refuses a request, say as too long, is passed over.
"""

import dataclasses
import time
from collections.abc import Sequence
from typing import TypeVar

from sayso.core.answers import worded
from sayso.core.decision import Outcome, Readout, Request, Result, Usage, Work
from sayso.errors import RequestError, SaysoError, TooLongError
from sayso.operation import metrics
from sayso.server.backend import Served

T = TypeVar("T")
_NO_READOUT = Readout([], [], 1.0, (), ())


async def decide(name: str, models: Sequence[Served], requests: Sequence[Request], seconds: float) -> list[Outcome]:
    began, results, errors = time.monotonic(), dict[int, Result](), dict[int, SaysoError]()
    for model in models:
        rests = {at: _referred(each, results.get(at)) for at, each in enumerate(requests) if at not in errors}
        if not (asked := {at: rest for at, rest in rests.items() if rest}):
            break
        try:
            found = await model.backend.decide(list(asked.values()), seconds + began - time.monotonic())
        except SaysoError as error:
            # The error is the whole batch's only if no model takes its questions.
            if model is models[-1] and not results:
                raise
            found = [error] * len(asked)
        for at, outcome in zip(asked, found, strict=True):
            if isinstance(outcome, Result):
                results[at] = _merged(name, results.get(at), _judged(asked[at], outcome))
            elif isinstance(outcome, RequestError) and (
                model is not models[-1] or (outcome.lacks_fit and at in results)
            ):
                # If the last model lacks this wording, an earlier one's answer stands, with its x_act false.
                _pass_over(name, model, outcome)
            else:
                errors[at] = outcome
    return [errors.get(at) or results[at] for at in range(len(requests))]


def _pass_over(name: str, model: Served, error: RequestError) -> None:
    model.record(metrics.PASSED_OVER, 1, name, "too_long" if isinstance(error, TooLongError) else "unsupported")


def _referred(request: Request, result: Result | None) -> Request | None:
    """Returns the request for the next model, if any question is left for it."""
    if not result:
        return request
    # A saved question goes on with its wording too, for a model that does not know its name.
    questions = tuple(map(worded(request, result).__getitem__, _positions(result)))
    return dataclasses.replace(request, questions=questions, is_referred=True) if questions else None


def _merged(name: str, earlier: Result | None, later: Result) -> Result:
    """`later` answers what `_referred` returned for `earlier`."""
    if not earlier:
        return dataclasses.replace(later, model=name, parts=(later,))
    positions, count = _positions(earlier), len(earlier.probabilities)

    def overlaid(old: Sequence[T], new: Sequence[T]) -> tuple[T, ...]:
        by_position = dict(zip(positions, new, strict=True))
        return tuple(by_position.get(at, item) for at, item in enumerate(old))

    readouts = overlaid(earlier.readouts or [_NO_READOUT] * count, later.readouts or [_NO_READOUT] * len(positions))
    a, b = earlier.usage, later.usage
    return Result(
        overlaid(earlier.probabilities, later.probabilities),
        Usage(
            a.input_tokens + b.input_tokens,
            count,
            a.computed_tokens + b.computed_tokens,
            a.cached_tokens + b.cached_tokens,
        ),
        Work(*map(sum, zip(dataclasses.astuple(earlier.work), dataclasses.astuple(later.work), strict=True))),
        f"{earlier.replica},{later.replica}",
        name,
        later.format,
        readouts=readouts if earlier.readouts or later.readouts else (),
        verdicts=overlaid(earlier.verdicts, later.verdicts),
        parts=(*earlier.parts, later),
    )


def _positions(result: Result) -> list[int]:
    return [at for at, verdict in enumerate(result.verdicts) if not verdict.act]


def _judged(request: Request, result: Result) -> Result:
    """Makes each verdict say which model gave it and, for a saved question, in which wording."""
    verdicts = (
        dataclasses.replace(verdict, model=result.model, question=question if question.saved else None)
        for verdict, question in zip(result.verdicts, worded(request, result), strict=True)
    )
    return dataclasses.replace(result, verdicts=tuple(verdicts))
