"""Compares two runs, row by row."""

from collections import Counter
from dataclasses import dataclass

import numpy
from scipy import stats

from sayso.core.decision import is_made_up
from sayso.data.run import AnswerRecord, Run
from sayso.data.suites.suite import Part
from sayso.data.tables.cells import Label, members
from sayso.errors import DataError
from sayso.fitting import scores
from sayso.fitting.scores import Column, Graded

_RESAMPLES = 1000


@dataclass(frozen=True, slots=True)
class Difference:
    a: float
    b: float
    # This is B minus A, with its 95% interval.
    difference: float
    interval: tuple[float, float] | None


@dataclass(frozen=True, slots=True)
class Comparison:
    rows: int
    # So many more rows have no partner in the other run, and are left out.
    only_in_a: int
    only_in_b: int
    failed_in_a: int
    failed_in_b: int
    failed_only_in_b: int
    # So many of the rows are of either run's fit part. A fit that was made from them is flattered there.
    fit_rows: int
    # This is a share of all rows. A failed row never agrees, and it flips if only one run failed it.
    agreement: float
    threshold: float | None
    flips: int
    # A row's gap is the largest difference in an option's probability. Failed rows are left out.
    largest_gap: float | None
    mean_gap: float | None
    # Empty without labels.
    measures: dict[str, Difference]

    def regressions(self) -> list[str]:
        """Lists what is worse in B beyond chance. Calibration error is left out: a blind guess minimises it."""
        found = [f"{self.failed_only_in_b} rows failed only in B"] if self.failed_only_in_b else []
        for name, measure in self.measures.items():
            low, high = measure.interval or (0, 0)
            if name != "calibration_error" and (high < 0 if name == "accuracy" else low > 0):
                found.append(f"{name.replace('_', ' ')} went from {measure.a:.3f} to {measure.b:.3f}")
        return found


def compare(a: Run, b: Run, part: str, threshold: float | None) -> Comparison:
    """A row is in `part` only if it is there in both runs."""
    by_state = a.header.suite_sha256 != b.header.suite_sha256
    ours, theirs = _keyed(a, by_state=by_state), _keyed(b, by_state=by_state)
    if not (shared := [key for key in ours if key in theirs]):
        raise DataError(f"{a.folder} and {b.folder} have no state that both asked a question of the same name.")
    parts = {key: {ours[key][0], theirs[key][0]} for key in shared}
    if not (chosen := [key for key in shared if part == "all" or parts[key] == {part}]):
        raise DataError(f"No row is in the {part} part of both runs.")
    pairs = [_with_one_label(ours[key][1], theirs[key][1]) for key in chosen]
    both = [(x.probabilities, y.probabilities) for x, y in pairs if x.probabilities and y.probabilities]
    gaps = [max(abs(p.get(option, 0) - q.get(option, 0)) for option in p | q) for p, q in both]
    return Comparison(
        rows=len(pairs),
        only_in_a=len(ours) - len(shared),
        only_in_b=len(theirs) - len(shared),
        failed_in_a=sum(not x.probabilities for x, _ in pairs),
        failed_in_b=sum(not y.probabilities for _, y in pairs),
        failed_only_in_b=sum(bool(x.probabilities) and not y.probabilities for x, y in pairs),
        fit_rows=sum("fit" in parts[key] for key in chosen),
        agreement=sum(scores.likeliest(x) == scores.likeliest(y) for x, y in pairs if x.probabilities) / len(pairs),
        threshold=threshold,
        flips=sum(_decision(x, threshold) != _decision(y, threshold) for x, y in pairs),
        largest_gap=max(gaps, default=None),
        mean_gap=sum(gaps) / len(gaps) if gaps else None,
        measures=_measures([(x, y) for x, y in pairs if x.label is not None]),
    )


def _keyed(run: Run, *, by_state: bool) -> dict[object, tuple[Part, AnswerRecord]]:
    """Returns each answer and its part, under a key that its partner has too. A state's copies pair off in order."""
    found: dict[object, tuple[Part, AnswerRecord]] = {}
    copies = Counter[object]()
    for outcome in sorted(run.outcomes, key=lambda outcome: outcome.index):
        if by_state and not outcome.state_sha256:
            raise DataError(
                f"The runs are of different suites, and {run.folder} is from a release that did not record which state "
                "each row has. Run sayso eval on its suite again."
            )
        for answer in outcome.answers:
            wording = answer.question_sha256 if is_made_up(answer.question, answer.type) else None
            key = outcome.state_sha256 if by_state else outcome.index, answer.question, answer.type, wording
            copies[key] += 1
            found[key, copies[key]] = outcome.part, answer
    return found


def _with_one_label(a: AnswerRecord, b: AnswerRecord) -> tuple[AnswerRecord, AnswerRecord]:
    """B is the newer run, so its label may be a correction."""
    if a.label == b.label:
        return a, b
    update = {"label": a.label if b.label is None else b.label}
    return a.model_copy(update=update), b.model_copy(update=update)


def _decision(answer: AnswerRecord, threshold: float | None) -> bool | Label | None:
    """A noul is yes from the threshold up. Another question's likeliest answer counts only from there."""
    if not (p := answer.probabilities):
        return None
    if threshold is None:
        return scores.likeliest(answer)
    if answer.type == "noul":
        return p["true"] >= threshold
    return scores.likeliest(answer) if scores.top_of(answer) >= threshold else False


def _measures(pairs: list[tuple[AnswerRecord, AnswerRecord]]) -> dict[str, Difference]:
    if not pairs:
        return {}
    right = numpy.array([[_decision(answer, None) == answer.label for answer in pair] for pair in pairs], dtype=float)
    measures = {"accuracy": _paired(*right.T)}
    # A run that lacks a label's option is wrong there, and gave it no probability to score.
    if both := [pair for pair in pairs if all(map(_can_be_graded, pair))]:
        a, b = (Graded.of(side) for side in zip(*both, strict=True))
        measures["log_loss"] = _paired(a.log_loss, b.log_loss)
        measures["brier_score"] = _paired(a.brier, b.brier)
        measures["calibration_error"] = _resampled(a, b)
    return measures


def _can_be_graded(answer: AnswerRecord) -> bool:
    p = answer.probabilities
    return bool(p and answer.label is not None and p.keys() >= set(members(answer.label)))


def _paired(a: Column, b: Column) -> Difference:
    """Returns the mean difference of paired rows, with Student's t interval."""
    mean, count = float((b - a).mean()), len(a)
    half = float(stats.t.ppf(0.975, count - 1) * (b - a).std(ddof=1) / count**0.5) if count > 1 else None
    return Difference(float(a.mean()), float(b.mean()), mean, None if half is None else (mean - half, mean + half))


def _resampled(a: Graded, b: Graded) -> Difference:
    """Calibration error is not a mean over rows, so its interval comes from a bootstrap."""

    def errors(rows: numpy.ndarray[tuple[int, ...], numpy.dtype[numpy.intp]]) -> list[float]:
        return [scores.calibration_error(side.top[rows], side.right[rows]) for side in (a, b)]

    count, draw = len(a.top), numpy.random.default_rng(0)
    samples = numpy.diff([errors(draw.integers(count, size=count)) for _ in range(_RESAMPLES)])
    (first, second), (low, high) = errors(numpy.arange(count)), numpy.quantile(samples, [0.025, 0.975])
    return Difference(first, second, second - first, (float(low), float(high)) if count > 1 else None)
