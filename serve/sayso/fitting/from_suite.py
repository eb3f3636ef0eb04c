"""Makes training sets for a head from a suite's labels and a model's features."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy
from scipy.sparse import csr_array

from sayso.core.decision import MAX_OPTIONS, Question
from sayso.data.jobs import PinnedDecider, read_features
from sayso.data.run import FEWEST_ROWS, ask_cases
from sayso.data.suites.suite import Case, Suite
from sayso.data.tables.cells import Label, members
from sayso.errors import DataError
from sayso.fitting import heads
from sayso.fitting.cascade import Entry
from sayso.fitting.display import listed
from sayso.fitting.from_runs import logprobs_of
from sayso.fitting.rows import Example, Rows, TrainingSet, check_rows, without_copies
from sayso.runtime.calibration.file import Asked, Fit
from sayso.runtime.calibration.fits import sorted_text
from sayso.runtime.formats.prompts.hypotheses import option_texts

# The probabilities of an answer's likeliest options, in falling order.
Shares = dict[str, float]


@dataclass(frozen=True, slots=True)
class Teaching:
    """A teacher model's answers, which stand in for a suite's labels."""

    name: str
    entry: Entry | None
    # For each line of the suite, by the question's name. A row that failed has none.
    answers: Sequence[dict[str, Shares]]


@dataclass(frozen=True, slots=True)
class Learnable:
    """A suite's questions that have enough rows. Finding them needs no model, so a bad suite is refused early."""

    suite: Suite
    # They have no inputs yet. A row's position is its line of the suite.
    sets: list[TrainingSet]
    warnings: list[str]
    # The options' names and descriptions. They are further rows, whose positions follow those of the suite's lines.
    texts: list[str]
    teaching: Teaching | None

    @classmethod
    def of(cls, suite: Suite, teaching: Teaching | None = None) -> Self:
        found = _examples(suite, teaching)
        kept = [without_copies(examples) for _, examples in found]
        labels = [[each.label for each in examples if each.part == "fit"] for examples in kept]
        sets, warnings, rare, texts = [], [], [], list[str]()
        for (question, every), examples, fit_labels in zip(found, kept, labels, strict=True):
            # If no question has enough rows, the one that has the most says so.
            if len(fit_labels) < min(FEWEST_ROWS, max(map(len, labels))):
                rare.append(question.name)
                continue
            warnings += check_rows(question.name, fit_labels, len(every) - len(examples))
            described = _described(question)
            named = dict(enumerate(described, suite.size + len(texts)))
            rows = _training_set(suite, question, examples, named)
            sets.append(_taught(rows, examples, named, teaching.name) if teaching else rows)
            texts += described.values()
        if rare:
            warnings.append(f"Wordings with too few fit rows are not learned. They were sent as {listed(rare)}.")
        names = Counter(str(each.blank.question) for each in sets)
        if split := listed(name for name, count in names.items() if count > 1):
            warnings.append(f"Each wording is learned from its own rows alone, and these have several: {split}.")
        return cls(suite, sets, warnings, texts, teaching)

    def states(self) -> Iterator[dict[str, Any]]:
        """Yields the request for each row of the inputs."""
        return itertools.chain(self.suite.states(), ({"state": text} for text in self.texts))

    def training_sets(
        self, pinned: PinnedDecider, store: Path | None, sample: int
    ) -> tuple[list[TrainingSet], list[str]]:
        """Returns a set for each question, and warnings. It asks each of its first `sample` test rows unlearned."""
        if not (provenance := pinned.identity.provenance):
            raise DataError("The server is not Sayso, or the model is a split or a cascade, so it gives no features.")
        features = read_features(pinned, self.states, store, self.suite.mode)
        sets, warnings = [], list(self.warnings)
        failures = [reason for at, reason in features.failures.items() if at < self.suite.size]
        if len(failures) == self.suite.size:
            raise DataError(f"Every row failed. The first did so: {failures[0]}")
        for reason, _ in Counter(failures).most_common(1):
            warnings.append(f"{len(failures):,} rows could not be read. The commonest reason: {reason}")
        for each in (each.reading(features.matrix, features.failures) for each in self.sets):
            check_rows(str(each.blank.question), each.fit.usable().members())
            types, most = provenance["supported_types"], provenance["max_options"]
            # A set is asked as a noul for each option.
            kind, most = (
                ("noul", MAX_OPTIONS) if each.blank.type == "set" and "noul" in types else (each.blank.type, most)
            )
            is_askable = kind in types and len(each.options) <= most
            # A suite's order is random, so its first rows are a fair sample.
            asked = each.test.take(numpy.arange(len(each.test))[: sample if is_askable else 0])
            sets.append(replace(each, before=self._unlearned(pinned, each, asked, warnings)) if asked else each)
        return sets, warnings

    def _unlearned(self, pinned: PinnedDecider, rows: TrainingSet, asked: Rows, warnings: list[str]) -> Rows | None:
        """Returns those of `asked` that the model can answer without a fit. The others would flatter the fit."""
        question = rows.blank.as_question(str(rows.blank.question))
        records = list(ask_cases(pinned, self._cases(question, asked), len(asked)))
        answers = [record.answers[0].probabilities for record in records]
        if not any(answers):
            warnings.append(f"For {question.name}, there is no unlearned score to compare with. {records[0].error}")
            return None
        logprobs = numpy.array(
            [logprobs_of(question.kind, [p[option] for option in rows.options]) for p in answers if p]
        )
        answered = asked.take(numpy.array(list(map(bool, answers))))
        return replace(answered, inputs=logprobs, positions=numpy.arange(len(answered)), failures=())

    def _cases(self, question: Question, rows: Rows) -> Iterator[Case]:
        """Yields each of the rows with only this question."""
        wanted, asked = set(rows.positions), {question.name: question.written()}
        for at, case in zip(range(max(wanted) + 1), self.suite.cases(), strict=False):
            if at in wanted:
                request = case.request | {"questions": asked}
                yield replace(case, request=request, questions=(question,))


def _examples(suite: Suite, teaching: Teaching | None) -> list[tuple[Question, list[Example]]]:
    """Returns each question with its labelled rows."""
    # A server takes wordings that differ only in their order for one question, and so the first stands for them all.
    by_hash, by_text = dict[str, Question](), dict[str, Question]()
    found = defaultdict[str, list[Example]](list)
    for at, case in enumerate(suite.cases()):
        state, taught = case.state_sha256, teaching.answers[at] if teaching else {}
        labels: dict[str, Label] = {name: next(iter(p)) for name, p in taught.items()} if teaching else case.labels
        for question in (question for question in case.questions if question.name in labels):
            if question.sha256 not in by_hash:
                by_hash[question.sha256] = by_text.setdefault(sorted_text(question), question)
            first = by_hash[question.sha256]
            if (examples := found[first.sha256]) and examples[-1].position == at:
                raise DataError(
                    f"The questions {first.name!r} and {question.name!r} have the same wording, and a fit "
                    "is found by its wording. Give each its own instructions."
                )
            examples.append(
                Example(at, case.part, case.index, state, labels[question.name], shares=taught.get(question.name))
            )
    if not found:
        raise DataError("Learning needs labels, and this suite has none. A teacher model can give them.")
    return [(by_hash[digest], examples) for digest, examples in found.items()]


def _described(question: Question) -> dict[int, str]:
    """Returns each option's text, by its position. A noul's no is described by what it is not, so it has none."""
    return {at: text for at, text in enumerate(option_texts(question)) if text and question.kind != "noul"}


def _with_names(names: Rows, blank: Fit, rows: Rows) -> tuple[Fit, dict[str, float]]:
    """Only the head learns from them. They are unlike real states, so the gate and the scores leave them out."""
    return heads.fit(blank, (rows + names).usable())


def _training_set(suite: Suite, question: Question, examples: list[Example], named: dict[int, int]) -> TrainingSet:
    """`named` has the option of each of the question's texts, by the text's position."""
    options = {option: at for at, option in enumerate(question.options)}
    set_width = len(options) if question.kind == "set" else 0
    fit, test = Rows.parts(examples, lambda each: tuple(options[name] for name in members(each.label)), set_width)
    blank = Fit(
        type=question.kind,
        question=question.name,
        question_sha256=question.sha256,
        temperature=1,
        rows=0,
        asked=Asked(instructions=question.instructions, options=question.options),
        suite_sha256=suite.manifest.suite_sha256,
    )
    names = Rows.of(fit.inputs, named, dict.fromkeys(named, ""), set_width)
    names = replace(names, may_be_held_out=numpy.zeros(len(named), bool))
    return TrainingSet(blank, list(options), partial(_with_names, names), fit, test, suite.has_own_split)


def _taught(rows: TrainingSet, examples: list[Example], named: dict[int, int], teacher: str) -> TrainingSet:
    """Returns the set with the teacher's probabilities. An option's text is wholly of that option."""
    options = {option: at for at, option in enumerate(rows.options)}
    cells = [(each.position, options[name], p) for each in examples for name, p in (each.shares or {}).items()]
    positions, columns, shares = zip(*cells, *((at, option, 1.0) for at, option in named.items()), strict=True)
    taught = csr_array((numpy.array(shares, numpy.float32), (positions, columns)))
    return replace(rows, blank=rows.blank.model_copy(update={"teacher": teacher}), fit=replace(rows.fit, taught=taught))
