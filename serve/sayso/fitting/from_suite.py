"""Makes training sets for a head from a suite's labels and a model's features."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import numpy

from sayso.core import documents
from sayso.core.decision import Question
from sayso.data.jobs import FeatureMatrix, PinnedDecider, read_features
from sayso.data.run import FEWEST_ROWS, ask_cases
from sayso.data.suites.suite import Case, Suite
from sayso.errors import DataError
from sayso.fitting import heads, scores
from sayso.fitting.display import listed
from sayso.fitting.method import Rows, TrainingSet, check_rows
from sayso.runtime.calibration.file import Asked
from sayso.runtime.calibration.fits import sorted_text


@dataclass(slots=True)
class _Labels:
    question: Question
    question_sha256: str
    # For the fit and the test part: each row's label, by the row's position in the suite.
    parts: dict[str, dict[int, str]] = field(default_factory=lambda: {"fit": {}, "test": {}})

    def drop_copies(self, states: Sequence[str], indexes: Sequence[int]) -> int:
        """Keeps a state's first row, and the fit part goes first. A head that is scored on a copy has seen it.

        The row gets the label that comes last in the sources, so that feedback corrects a table.
        """
        every = self.parts["fit"] | self.parts["test"]
        latest = {states[row]: every[row] for row in sorted(every, key=indexes.__getitem__)}
        for part, labels in self.parts.items():
            self.parts[part] = {row: latest.pop(states[row]) for row in labels if states[row] in latest}
        return len(every) - sum(map(len, self.parts.values()))

    def rows(self, labels: dict[int, str], features: FeatureMatrix) -> Rows:
        options = {option: at for at, option in enumerate(self.question.options)}
        pairs = [(row, options[label]) for row, label in labels.items() if row not in features.failures]
        positions, wanted = numpy.array(pairs, numpy.intp).reshape(-1, 2).T
        return Rows(features.matrix, positions, wanted, len(labels) - len(pairs))


@dataclass(frozen=True, slots=True)
class Learnable:
    """A suite's questions that have enough rows. Finding them needs no model, so a bad suite is refused early."""

    suite: Suite
    questions: list[_Labels]
    warnings: list[str]

    @classmethod
    def of(cls, suite: Suite) -> Self:
        found: dict[str, _Labels] = {}
        # By hash. A server takes wordings that differ only in their order for one question.
        texts: dict[str, str] = {}
        states, indexes, warnings = [], [], []
        for at, case in enumerate(suite.cases()):
            states.append(documents.digest(case.without_questions()))
            indexes.append(case.index)
            for question, digest in zip(case.questions, case.wordings, strict=True):
                if (label := case.labels.get(question.name)) is None:
                    continue
                text = texts.get(digest) or texts.setdefault(digest, sorted_text(question))
                each = found.get(text) or found.setdefault(text, _Labels(question, digest))
                if at in each.parts[case.part]:
                    raise DataError(
                        f"The questions {each.question.name!r} and {question.name!r} have the same wording, and a fit "
                        "is found by its wording. Give each its own instructions."
                    )
                each.parts[case.part][at] = label
        if not found:
            raise DataError("Learning needs labels, and this suite has none.")
        copies = {each.question_sha256: each.drop_copies(states, indexes) for each in found.values()}
        enough = [each for each in found.values() if len(each.parts["fit"]) >= FEWEST_ROWS]
        for each in enough or [max(found.values(), key=lambda each: len(each.parts["fit"]))]:
            name = each.question.name
            if count := copies[each.question_sha256]:
                warnings.append(f"For {name}, {count:,} rows are left out, because an earlier row has the same state.")
            check_rows(f"{name}, with each state counted once" if count else name, list(each.parts["fit"].values()))
        if rare := listed(each.question.name for each in found.values() if len(each.parts["fit"]) < FEWEST_ROWS):
            warnings.append(f"Wordings with too few fit rows are not learned. They were sent as {rare}.")
        names = Counter(each.question.name for each in enough)
        if split := listed(name for name, count in names.items() if count > 1):
            warnings.append(f"Each wording is learned from its own rows alone, and these have several: {split}.")
        return cls(suite, enough, warnings)

    def training_sets(
        self, pinned: PinnedDecider, store: Path | None, sample: int
    ) -> tuple[list[TrainingSet], list[str]]:
        """Returns a set for each question, and warnings. It asks each of its first `sample` test rows unlearned."""
        if not (provenance := pinned.identity.provenance):
            raise DataError("The server is not Sayso, or the model is a split or a cascade, so it gives no features.")
        features, warnings = read_features(pinned, self.suite, store), list(self.warnings)
        for reason, _ in Counter(features.failures.values()).most_common(1):
            warnings.append(f"{len(features.failures):,} rows could not be read. The commonest reason: {reason}")
        # A suite's order is random, so its first rows are a fair sample.
        askable = (each for each in self.questions if len(each.question.options) <= provenance["max_options"])
        wanted = [(each.question_sha256, set(itertools.islice(each.parts["test"], sample))) for each in askable]
        asked = sorted((row, digest) for digest, rows in wanted for row in rows)
        records = list(zip(asked, ask_cases(pinned, self._cases(asked), len(asked)) if asked else (), strict=True))
        sets = []
        for each in self.questions:
            question, digest, (fit, test) = each.question, each.question_sha256, each.parts.values()
            own = {row: record for (row, wording), record in records if wording == digest}
            # A row that the unlearned model cannot answer would flatter the fit.
            before = {row: record.answers[0] for row, record in own.items() if not record.error}
            if own and not before:
                error = own[min(own)].error
                warnings.append(f"For {question.name}, there is no unlearned score to compare with. {error}")
            check_rows(question.name, [label for row, label in fit.items() if row not in features.failures])
            sets.append(
                TrainingSet(
                    question.kind,
                    question.name,
                    digest,
                    Asked(instructions=question.instructions, options=question.options),
                    list(question.options),
                    partial(heads.fit, options=len(question.options)),
                    fit=each.rows(fit, features),
                    test=each.rows(test, features),
                    sample=each.rows({row: test[row] for row in before}, features),
                    sample_before=scores.score(list(before.values())) if before else None,
                )
            )
        return sets, warnings

    def _cases(self, asked: Iterable[tuple[int, str]]) -> Iterator[Case]:
        """Yields each of these rows, which are in order, with only the question that has the hash."""
        texts = {each.question_sha256: sorted_text(each.question) for each in self.questions}
        cases, at = enumerate(self.suite.cases()), -1
        for row, digest in asked:
            while at < row:
                at, case = next(cases)
            yield case.with_one_question(list(map(sorted_text, case.questions)).index(texts[digest]))
