"""A lesson is one question with its labelled rows. This finds a suite's lessons, learns each, and scores the result."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
from scipy.special import softmax
from scipy.stats import sem

from sayso.client import pacing
from sayso.core import documents
from sayso.core.decision import Question
from sayso.data.features import Features
from sayso.data.run import FEWEST_ROWS, Answer, Progress, ask
from sayso.data.suites.suite import Case, Suite
from sayso.data.targets import Target
from sayso.errors import DataError
from sayso.fitting import heads, scores
from sayso.fitting.fitting import check_rows
from sayso.fitting.scores import Graded, Scores
from sayso.fitting.thresholds import Choice, Promise
from sayso.runtime.calibration.file import Asked, Fit, Head

_SCORED_AT_ONCE = 1024
# `Scores` has a coverage at some precision, which nothing here shows.
_PRECISION = 0.9


@dataclass(slots=True)
class TrainingSet:
    question: Question
    question_sha256: str
    # For the fit and the test part: each row's label, by the row's position in the suite.
    labels: dict[str, dict[int, str]] = field(default_factory=lambda: {"fit": {}, "test": {}})
    # So many rows were left out because another has their state.
    copies: int = 0
    # The model's answers to the first test rows before it has learned, and why the first that failed did.
    sample: list[Answer] = field(default_factory=list)
    sample_error: str | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    """A learned fit, and how good it is."""

    fit: Fit
    penalty: float
    whitening: float
    choice: Choice | None
    options_without_rows: list[str]
    test: Scores
    # These two are on the same sample of the test rows. Both are None if the model could not answer it unlearned.
    sample: Scores | None
    sample_before: Scores | None
    # What the test rows score if each gets the labels' shares among them. No blind guess does better.
    guess: Scores
    # The fit's log loss is lower than the guess's by more than chance explains, or there are too few rows to tell.
    beats_guess: bool

    @property
    def objection(self) -> str | None:
        """Says why the fit is not recommended, if it is not."""
        if self.sample and self.sample_before and self.sample.is_worse_than(self.sample_before):
            return "the fit is worse on the sample than the model was without it"
        if not self.beats_guess:
            return "the test part does not show the fit to be better than a guess that ignores the state"
        return None


def find(suite: Suite) -> tuple[list[TrainingSet], list[TrainingSet]]:
    """Returns the lessons that have enough rows, and the others. It refuses a suite that cannot be learned from."""
    lessons: dict[str, TrainingSet] = {}
    states: list[str] = []
    for at, case in enumerate(suite.cases()):
        states.append(documents.digest(case.without_questions()))
        for question, digest in zip(case.questions, case.wordings, strict=True):
            if (label := case.labels.get(question.name)) is None:
                continue
            lesson = lessons.get(digest) or lessons.setdefault(digest, TrainingSet(question, digest))
            if at in lesson.labels[case.part]:
                raise DataError(
                    f"The questions {lesson.question.name!r} and {question.name!r} have the same wording, and a fit is "
                    "found by its wording. Give each its own instructions."
                )
            lesson.labels[case.part][at] = label
    if not lessons:
        raise DataError("Learning needs labels, and this suite has none.")
    for lesson in lessons.values():
        _drop_copies(lesson, states)
    largest = max(lessons.values(), key=lambda lesson: len(lesson.labels["fit"]))
    enough = [each for each in lessons.values() if len(each.labels["fit"]) >= FEWEST_ROWS]
    for lesson in enough or [largest]:
        name = f"{lesson.question.name}, with each state counted once" if lesson.copies else lesson.question.name
        check_rows(name, list(lesson.labels["fit"].values()))
    return enough, [each for each in lessons.values() if len(each.labels["fit"]) < FEWEST_ROWS]


def _drop_copies(lesson: TrainingSet, states: Sequence[str]) -> None:
    """Keeps a state's first row, and the fit part goes first. A head that is scored on a copy has seen the answer."""
    seen = set()
    for labels in lesson.labels.values():
        for row in list(labels):
            if states[row] in seen:
                del labels[row]
                lesson.copies += 1
            seen.add(states[row])


async def ask_sample(
    suite: Suite, lessons: Sequence[TrainingSet], target: Target, size: int, progress: Progress
) -> None:
    """Asks each question of its first test rows. A suite's order is random."""
    wanted = [(lesson, set(itertools.islice(lesson.labels["test"], size))) for lesson in lessons]
    if not (count := sum(len(rows) for _, rows in wanted)):
        return
    tick = progress(count, 0)

    async def ask_one(row: tuple[TrainingSet, Case]) -> tuple[TrainingSet, Answer, str | None]:
        lesson, case = row
        outcome = await ask(target, case.with_one_question(case.wordings.index(lesson.question_sha256)))
        return lesson, outcome.answers[0], outcome.error

    def keep(found: tuple[TrainingSet, Answer, str | None]) -> None:
        lesson, answer, error = found
        lesson.sample.append(answer)
        lesson.sample_error = lesson.sample_error or error
        tick()

    asked = ((lesson, case) for at, case in enumerate(suite.cases()) for lesson, rows in wanted if at in rows)
    await pacing.in_order(itertools.islice(asked, count), ask_one, keep, target.pace)


def learn(lesson: TrainingSet, features: Features, promise: Promise | None) -> Outcome:
    question = lesson.question
    rows, labels = _columns(question, list(lesson.labels["fit"].items()), features)
    check_rows(question.name, labels.tolist())
    learned = heads.learn(features.matrix[rows], labels, len(question.options))
    fit = Fit(
        type=question.kind,
        question=question.name,
        question_sha256=lesson.question_sha256,
        temperature=learned.temperature,
        rows=len(rows),
        asked=Asked(instructions=question.instructions, options=question.options),
        head=learned.head,
    )
    counts, test = numpy.bincount(labels, minlength=len(question.options)), list(lesson.labels["test"].items())
    fit = fit.model_copy(update={"mix": _mix(fit, question, [*lesson.labels["fit"].items(), *test], features)})
    choice = None
    if promise:
        tested = _grade(fit, question, test, features)
        choice = promise.confirm(promise.choose(learned.top, learned.right), tested.top, tested.right)
        fit = fit.model_copy(update={"threshold": choice.threshold})
    # A row that the unlearned model cannot answer would flatter the fit.
    sample = [(row, answer) for row, answer in zip(test, lesson.sample, strict=False) if answer.probabilities]
    guess = _blind_guess(fit, _columns(question, test, features)[1], features.matrix.shape[1])
    gains = _grade(guess, question, test, features).log_loss - _grade(fit, question, test, features).log_loss
    return Outcome(
        fit,
        learned.penalty,
        learned.whitening,
        choice,
        [option for option, count in zip(question.options, counts, strict=True) if not count],
        _score(fit, question, test, features),
        _score(fit, question, [row for row, _ in sample], features) if sample else None,
        scores.score([answer for _, answer in sample], _PRECISION) if sample else None,
        _score(guess, question, test, features),
        len(gains) < 2 or bool(gains.mean() > 2 * sem(gains)),
    )


def _blind_guess(fit: Fit, labels: heads.Indices, width: int) -> Fit:
    """Returns a fit that answers every state with these labels' shares."""
    assert fit.head
    counts = numpy.bincount(labels, minlength=len(fit.head.intercepts))
    zeros = numpy.zeros((len(counts), width), numpy.float32)
    head = Head.rounded(zeros, numpy.log(counts + scores.EPSILON), zeros[0])
    return fit.model_copy(update={"head": head, "temperature": 1, "threshold": None})


def _columns(question: Question, rows: Sequence[tuple[int, str]], features: Features) -> Any:
    """Returns the positions of the rows that have features, and those of their labels among the options."""
    positions = {option: at for at, option in enumerate(question.options)}
    pairs = [(row, positions[label]) for row, label in rows if row not in features.failures]
    return numpy.array(pairs, numpy.intp).reshape(-1, 2).T


def _score(fit: Fit, question: Question, rows: Sequence[tuple[int, str]], features: Features) -> Scores:
    graded = _grade(fit, question, rows, features)
    return scores.of_graded(graded, len(rows), len(rows) - len(graded.top), _PRECISION)


def _probabilities(
    fit: Fit, question: Question, rows: Sequence[tuple[int, str]], features: Features
) -> Iterator[tuple[Any, heads.Indices]]:
    """Yields some rows' probabilities at a time, and their labels. The head is as stored, with its rounded weights."""
    assert fit.head
    (positions, labels), weights = _columns(question, rows, features), fit.head.matrix()
    for start in range(0, len(positions), _SCORED_AT_ONCE):
        logits = features.matrix[positions[start : start + _SCORED_AT_ONCE]] @ weights.T + fit.head.intercepts
        yield softmax(logits / fit.temperature, axis=1), labels[start : start + _SCORED_AT_ONCE]


def _grade(fit: Fit, question: Question, rows: Sequence[tuple[int, str]], features: Features) -> Graded:
    parts = []
    for p, labels in _probabilities(fit, question, rows, features):
        acts = p.max(axis=1) >= fit.threshold.top if fit.threshold else numpy.full(len(p), numpy.nan)
        parts.append(scores.grade(p, labels, acts))
    return Graded.joined(parts)


def _mix(fit: Fit, question: Question, rows: Sequence[tuple[int, str]], features: Features) -> dict[str, int]:
    tops = numpy.concatenate([p.argmax(axis=1) for p, _ in _probabilities(fit, question, rows, features)])
    return {option: int(count) for option, count in zip(question.options, numpy.bincount(tops), strict=False) if count}
