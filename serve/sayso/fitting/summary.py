"""A run's scores, as JSON and as the cells of a table."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from scipy.stats import binom

from sayso.data.run import Run
from sayso.fitting import scores
from sayso.fitting.from_runs import RunAnswer, once
from sayso.fitting.scores import Graded, OptionScores, Scores
from sayso.fitting.thresholds import Promise, is_in_share

MOST_WRONG_ROWS = 100
_COMMONEST, _WEAKEST = 10, 5
# Logged requests may ask thousands of different questions.
_MOST_QUESTIONS = 256


@dataclass(frozen=True, slots=True)
class PromiseCheck:
    """A binomial test of a fit's promise, on distinct states that it acted on and that chose nothing."""

    acted: int
    wrong: int
    # It is None if the rows are too few to show either, at the promise's own risk.
    holds: bool | None

    @classmethod
    def of(cls, graded: Graded, promise: Promise) -> Self | None:
        if not (acted := len(right := graded.right[graded.acts == 1])):
            return None
        wrong = acted - int(right.sum())
        if binom.cdf(wrong, acted, promise.max_error) <= promise.risk:
            return cls(acted, wrong, True)
        return cls(acted, wrong, False if binom.sf(wrong - 1, acted, promise.max_error) <= promise.risk else None)

    def __str__(self) -> str:
        verdict = {
            True: "so the promise holds",
            False: "so the promise no longer holds. Learn the question again, with recent labels",
            None: "which neither confirms nor breaks the promise. More labels would tell",
        }[self.holds]
        found = f"{self.wrong:,} ({self.wrong / self.acted:.1%})"
        return f"It acted on {self.acted:,} test rows, and was wrong on {found}, {verdict}."


@dataclass(frozen=True, slots=True)
class QuestionSummary:
    """One question's scores, on the rows that no served fit can have been fitted on."""

    question: str
    question_sha256: str
    part: str
    scores: Scores
    options: list[OptionScores]
    # The top probability from which the summary's promise holds, and the share of the answers that reach it.
    safe_threshold: float | None
    safe_coverage: float
    no_threshold_because: str | None
    # That of the fit which answered, if it has one. It has the fields top, max_error and risk.
    served_threshold: dict[str, float] | None
    # What these rows say of that threshold's promise, if any were acted on.
    promise_check: PromiseCheck | None = None
    # The model that labelled that fit's rows, if one did. It then promises agreement, which true labels cannot check.
    teacher: str | None = None

    @classmethod
    def of(cls, run: Run, given: Sequence[RunAnswer], part: str, promise: Promise) -> Self:
        """`given` are the question's labelled answers in both parts."""
        chosen = [each for each in given if part in ("all", each.row.part)]
        # A test row whose state is also a fit row's is a fit row.
        distinct = [
            (found := given[each.position])._replace(record=found.record.model_copy(update={"label": each.label}))
            for each in once(given, by_answers=True)
            if part in ("all", each.part)
        ]
        # Where the user set the test rows apart, as `sayso pick` does, the others may be unlike real traffic.
        choosing = "test" if run.header.has_own_split else part
        graded = Graded.of(each.record for each in distinct if choosing in ("all", each.row.part))
        answers = [each.record for each in chosen]
        cut = promise.choose(graded.top, graded.right)
        top = cut.threshold.top if cut.threshold else None
        scored = _score(run, chosen)
        names = {answer.fit for answer in answers}
        fits = [fit for fit in run.header.target.fits if fit["name"] in names]
        # Fits for different questions may have one name.
        own = [fit for fit in fits if fit.get("question_sha256") == answers[0].question_sha256]
        served, teacher = map(next(iter(own or fits), {}).get, ("threshold", "teacher"))
        options = scores.by_option(answers)
        name, digest = answers[0].question, answers[0].question_sha256
        unused = Graded.of(each.record for each in _chose_nothing(run, distinct))
        check = (
            PromiseCheck.of(unused, Promise(served["max_error"], served["risk"])) if served and not teacher else None
        )
        return cls(name, digest, part, scored, options, top, cut.share, cut.reason, served, check, teacher)

    def advice(self, promise: Promise) -> str:
        if served := self.served_threshold:
            found = f" {self.promise_check}" if self.promise_check else ""
            if self.teacher and (wrong := self.scores.wrong_when_acting) is not None:
                found = f" Its rows were model-labelled. By these labels, {wrong:.1%} of those answers are wrong."
            return (
                f"{self.question}: its fit sets x_act from a top probability of {rounded_up(served['top'])}, and "
                f"promises {Promise(served['max_error'], served['risk']).about(self.teacher)}.{found}"
            )
        if self.safe_threshold is None:
            return f"{self.question}: no threshold can promise {promise}. {self.no_threshold_because}."
        return (
            f"{self.question}: from a top probability of {rounded_up(self.safe_threshold)}, answers are {promise}. "
            f"That is {self.safe_coverage:.1%} of the rows that chose it."
        )


@dataclass(frozen=True, slots=True)
class Summary:
    model: str
    suite_sha256: str
    precision: float
    # The keys are "all", "fit" and "test". A part without rows is left out.
    parts: dict[str, Scores]
    confusions: list[dict[str, Any]]
    failures: list[dict[str, Any]]
    estimated: int
    promise: Promise
    # The commonest questions that have labels.
    questions: list[QuestionSummary]

    @classmethod
    def of(cls, run: Run, precision: float, promise: Promise) -> Self:
        every = [RunAnswer(answer, row, run) for row in run.outcomes for answer in row.answers]
        parts = {part: [each for each in every if part in ("all", each.row.part)] for part in ("all", "fit", "test")}
        reasons = Counter(outcome.error for outcome in run.outcomes if outcome.error).most_common(_COMMONEST)
        unseen = scores.unseen_part(run)
        groups: dict[tuple[str, str], list[RunAnswer]] = {}
        for each in (each for each in every if each.record.label is not None):
            groups.setdefault((each.record.question, each.record.question_sha256), []).append(each)
        counts = Counter((a.question, a.question_sha256) for a, _, _ in parts[unseen] if a.label is not None)
        return cls(
            run.header.target.model,
            run.header.suite_sha256,
            precision,
            {part: _score(run, answers) for part, answers in parts.items() if answers},
            scores.commonest_confusions(scores.answers_of(run.outcomes, unseen), _COMMONEST),
            [{"reason": reason, "rows": count} for reason, count in reasons],
            sum(each.record.estimated for each in every),
            promise,
            [QuestionSummary.of(run, groups[key], unseen, promise) for key, _ in counts.most_common(_MOST_QUESTIONS)],
        )


def _chose_nothing(run: Run, given: Sequence[RunAnswer]) -> list[RunAnswer]:
    """Leaves out the test rows that chose the served fit's threshold."""
    own = (fit for fit in run.header.target.fits if fit.get("suite_sha256") == run.header.suite_sha256)
    shares = {fit["name"]: (fit.get("threshold") or {}).get("test_share") for fit in own}
    return [
        each
        for each in given
        if each.row.part == "fit" or not is_in_share(each.row.state_sha256 or "0", shares.get(each.record.fit))
    ]


def _score(run: Run, given: Sequence[RunAnswer]) -> Scores:
    """The measures of `x_act` count only the rows that chose nothing."""
    scored = scores.score([each.record for each in given])
    if len(unused := _chose_nothing(run, given)) == len(given):
        return scored
    rest = scores.score([each.record for each in unused])
    return replace(scored, acts_on=rest.acts_on, wrong_when_acting=rest.wrong_when_acting)


def rounded_up(threshold: float) -> float:
    """A copied threshold must accept no row that the exact one refers."""
    return math.ceil(threshold * 1e6) / 1e6


def about_sets(found: Scores, options: Sequence[OptionScores]) -> str:
    """The scores are of one set, and have a micro-F1. Of equally weak options, the one with more rows comes first."""
    erring = [each for each in options if each.f1 < 1 and (each.rows or each.precision is not None)]
    weakest = sorted(erring, key=lambda each: (each.f1, -each.rows))[:_WEAKEST]
    named = ", ".join(f"{each.option[:80]!r} ({each.f1:.2f}, {each.rows:,})" for each in weakest)
    text = f"{found.accuracy:.1%} of the whole sets are right, and micro-F1 is {found.micro_f1:.3f}."
    return f"{text} The weakest options, with their F1 and rows: {named}." if named else text


def table(columns: Mapping[str, Scores]) -> list[list[str]]:
    """Returns a heading row, and a row for each measure that any column has."""
    names = {
        "rows": ("rows", "{:,}"),
        "failed": ("failed", "{:,}"),
        "accuracy": ("accuracy", "{:.1%}"),
        "accuracy_interval": ("95% interval", "{0[0]:.1%} to {0[1]:.1%}"),
        "micro_f1": ("micro-F1", "{:.3f}"),
        "log_loss": ("log loss", "{:.3f}"),
        "brier_score": ("Brier score", "{:.3f}"),
        "calibration_error": ("calibration error", "{:.3f}"),
        "acts_on": ("acts on", "{:.1%}"),
        "wrong_when_acting": ("wrong among those", "{:.1%}"),
    }
    rows = [["", *columns]]
    for field, (name, form) in names.items():
        values = [getattr(column, field) for column in columns.values()]
        if any(value is not None for value in values):
            rows.append([name, *("-" if value is None else form.format(value) for value in values)])
    return rows


def by_question(questions: Sequence[QuestionSummary]) -> list[list[str]]:
    """Returns the same table with a row for each question."""
    turned = zip(*table({str(at): each.scores for at, each in enumerate(questions)}), strict=True)
    names = ["question", *(each.question for each in questions)]
    return [[name, *cells[1:]] for name, cells in zip(names, turned, strict=True)]
