"""Makes training sets for a head from a suite's labels and a model's features."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import numpy

from sayso.core.decision import Question
from sayso.data.jobs import FeatureMatrix, PinnedDecider, read_features
from sayso.data.run import FEWEST_ROWS, ask_cases
from sayso.data.suites.suite import Case, Suite
from sayso.errors import DataError
from sayso.fitting import heads
from sayso.fitting.display import listed
from sayso.fitting.rows import Parts, Rows, TrainingSet, check_rows, drop_copies
from sayso.runtime.calibration.file import Asked
from sayso.runtime.calibration.fits import sorted_text


@dataclass(slots=True)
class _Labels:
    question: Question
    question_sha256: str
    # The rows' positions are those in the suite.
    parts: Parts = field(default_factory=lambda: {"fit": {}, "test": {}})

    def rows(self, labels: dict[int, str], features: FeatureMatrix, states: Sequence[str]) -> Rows:
        options = {option: at for at, option in enumerate(self.question.options)}
        wanted = {row: None if row in features.failures else options[label] for row, label in labels.items()}
        return Rows.of(features.matrix, wanted, states)

    def before(self, answers: dict[int, dict[str, float]], states: Sequence[str]) -> Rows:
        """`answers` are the model's own probabilities for some test rows, whose options may be in another order."""
        options = list(self.question.options)
        logprobs = numpy.log([[max(p[option], sys.float_info.min) for option in options] for p in answers.values()])
        labels = [options.index(self.parts["test"][row]) for row in answers]
        return Rows.of(logprobs, dict(enumerate(labels)), [states[row] for row in answers])


@dataclass(frozen=True, slots=True)
class Learnable:
    """A suite's questions that have enough rows. Finding them needs no model, so a bad suite is refused early."""

    suite: Suite
    questions: list[_Labels]
    # The hash of each row's state.
    states: list[str]
    warnings: list[str]

    @classmethod
    def of(cls, suite: Suite) -> Self:
        found: dict[str, _Labels] = {}
        # By hash. A server takes wordings that differ only in their order for one question.
        texts: dict[str, str] = {}
        states, indexes, warnings = [], [], []
        for at, case in enumerate(suite.cases()):
            states.append(case.state_sha256)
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
        copies = {each.question_sha256: drop_copies(each.parts, states, indexes) for each in found.values()}
        enough = [each for each in found.values() if len(each.parts["fit"]) >= FEWEST_ROWS]
        for each in enough or [max(found.values(), key=lambda each: len(each.parts["fit"]))]:
            warnings += check_rows(each.question.name, list(each.parts["fit"].values()), copies[each.question_sha256])
        if rare := listed(each.question.name for each in found.values() if len(each.parts["fit"]) < FEWEST_ROWS):
            warnings.append(f"Wordings with too few fit rows are not learned. They were sent as {rare}.")
        names = Counter(each.question.name for each in enough)
        if split := listed(name for name, count in names.items() if count > 1):
            warnings.append(f"Each wording is learned from its own rows alone, and these have several: {split}.")
        return cls(suite, enough, states, warnings)

    def training_sets(
        self, pinned: PinnedDecider, store: Path | None, sample: int
    ) -> tuple[list[TrainingSet], list[str]]:
        """Returns a set for each question, and warnings. It asks each of its first `sample` test rows unlearned."""
        if not (provenance := pinned.identity.provenance):
            raise DataError("The server is not Sayso, or the model is a split or a cascade, so it gives no features.")
        features, warnings = read_features(pinned, self.suite.states, store, self.suite.mode), list(self.warnings)
        for reason, _ in Counter(features.failures.values()).most_common(1):
            warnings.append(f"{len(features.failures):,} rows could not be read. The commonest reason: {reason}")
        # A suite's order is random, so its first rows are a fair sample.
        askable = (each for each in self.questions if len(each.question.options) <= provenance["max_options"])
        wanted = [(each.question_sha256, set(itertools.islice(each.parts["test"], sample))) for each in askable]
        asked = sorted((row, digest) for digest, rows in wanted for row in rows)
        records = list(zip(asked, ask_cases(pinned, self._cases(asked), len(asked)) if asked else (), strict=True))
        sets = []
        for each in self.questions:
            question, digest = each.question, each.question_sha256
            own = {row: record for (row, wording), record in records if wording == digest}
            # A row that the unlearned model cannot answer would flatter the fit.
            before = {row: p for row, record in own.items() if (p := record.answers[0].probabilities)}
            if own and not before:
                error = own[min(own)].error
                warnings.append(f"For {question.name}, there is no unlearned score to compare with. {error}")
            sets.append(self.training_set(each, features, each.before(before, self.states) if before else None))
        return sets, warnings

    def training_set(self, labels: _Labels, features: FeatureMatrix, before: Rows | None = None) -> TrainingSet:
        """`labels` is one of `questions`."""
        question, options = labels.question, list(labels.question.options)
        fit, test = (labels.rows(part, features, self.states) for part in labels.parts.values())
        check_rows(question.name, fit.labels.tolist())
        asked = Asked(instructions=question.instructions, options=question.options)
        named = question.kind, question.name, labels.question_sha256, asked, options
        estimator, suite = partial(heads.fit, options=len(options)), self.suite
        return TrainingSet(*named, estimator, fit, test, suite.has_own_split, before, suite.manifest.suite_sha256)

    def _cases(self, asked: Iterable[tuple[int, str]]) -> Iterator[Case]:
        """Yields each of these rows, which are in order, with only the question that has the hash."""
        texts = {each.question_sha256: sorted_text(each.question) for each in self.questions}
        cases, at = enumerate(self.suite.cases()), -1
        for row, digest in asked:
            while at < row:
                at, case = next(cases)
            yield case.with_one_question(list(map(sorted_text, case.questions)).index(texts[digest]))
