"""Compares two runs of one suite, row by row."""

from dataclasses import dataclass

import numpy
from scipy import stats

from sayso.data.run import AnswerRecord, Run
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
    failed_in_a: int
    failed_in_b: int
    failed_only_in_b: int
    # So many of the rows are of the fit part. A fit that was made from them does better there than on new rows.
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
    if a.header.suite_sha256 != b.header.suite_sha256:
        raise DataError(f"{a.folder} and {b.folder} are runs of different suites, so their rows cannot be paired.")
    ours, theirs = (scores.answers_of(sorted(run.outcomes, key=lambda o: o.index), part) for run in (a, b))
    if not (pairs := list(zip(ours, theirs, strict=True))):
        raise DataError(f"The suite has no {part} rows.")
    both = [(x.probabilities, y.probabilities) for x, y in pairs if x.probabilities and y.probabilities]
    gaps = [max(abs(p[option] - q[option]) for option in p) for p, q in both]
    return Comparison(
        rows=len(pairs),
        failed_in_a=sum(not x.probabilities for x in ours),
        failed_in_b=sum(not y.probabilities for y in theirs),
        failed_only_in_b=sum(bool(x.probabilities) and not y.probabilities for x, y in pairs),
        fit_rows=0 if part == "test" else len(scores.answers_of(a.outcomes, "fit")),
        agreement=sum(scores.likeliest(p) == scores.likeliest(q) for p, q in both) / len(pairs),
        threshold=threshold,
        flips=sum(_decision(x, threshold) != _decision(y, threshold) for x, y in pairs),
        largest_gap=max(gaps, default=None),
        mean_gap=sum(gaps) / len(gaps) if gaps else None,
        measures=_measures([(x, y) for x, y in pairs if x.label is not None]),
    )


def _decision(answer: AnswerRecord, threshold: float | None) -> bool | str | tuple[()] | None:
    """A noul is yes from the threshold up. Another question's likeliest option counts only from there."""
    if not (p := answer.probabilities):
        return None
    if threshold is None:
        return scores.likeliest(p)
    if answer.type == "noul":
        return p["true"] >= threshold
    return scores.likeliest(p) if max(p.values()) >= threshold else ()


def _measures(pairs: list[tuple[AnswerRecord, AnswerRecord]]) -> dict[str, Difference]:
    if not pairs:
        return {}
    right = numpy.array([[_decision(answer, None) == answer.label for answer in pair] for pair in pairs], dtype=float)
    measures = {"accuracy": _paired(*right.T)}
    if both := [pair for pair in pairs if all(answer.probabilities for answer in pair)]:
        a, b = (Graded.of(side) for side in zip(*both, strict=True))
        measures["log_loss"] = _paired(a.log_loss, b.log_loss)
        measures["brier_score"] = _paired(a.brier, b.brier)
        measures["calibration_error"] = _resampled(a, b)
    return measures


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
