"""`evaluate`, and the report that it returns."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from os import PathLike
from pathlib import Path

from sayso.client.base import BaseDecider
from sayso.core import documents
from sayso.core.decision import Content
from sayso.data.jobs import PinnedDecider, Progress
from sayso.data.run import Run, run_suite
from sayso.data.suites.suite import Suite, as_suite
from sayso.errors import SettingsError
from sayso.fitting.display import Block, Shown
from sayso.fitting.scores import unseen_part, wrong_answers
from sayso.fitting.summary import MOST_WRONG_ROWS, Summary, about_sets, by_question, table
from sayso.fitting.thresholds import DEFAULT_RISK, Promise

REPORT, SCORES = "report.html", "scores.json"
_QUESTIONS_SHOWN = 12


@dataclass(frozen=True, repr=False)
class Report(Shown):
    """A model's answers to a suite, with their scores. Print it, or let a notebook show it."""

    run: Run
    summary: Summary
    """It has the fields of `scores.json`, as in `report.summary.parts["test"].accuracy`."""
    warnings: list[str]
    texts: dict[int, Content] = field(default_factory=dict)
    """The states of the surest wrong rows, by their index. Without them, the page shows the index alone."""
    levels: dict[str, dict[str, Content | None]] = field(default_factory=dict)
    """The levels of each score question, by its hash."""

    def save(self, path: str | PathLike[str], *, texts: bool = True) -> None:
        """Writes the report to `path`, as one HTML page. With `texts=False`, it quotes no row's state."""
        documents.write(Path(path), [self._page(self.texts if texts else {})], self.run.mode)

    def blocks(self) -> Iterator[Block]:
        yield table(self.summary.parts)
        if len(shown := self.summary.questions[:_QUESTIONS_SHOWN]) > 1:
            yield by_question(shown)
        yield from (f"{q.question}: {about_sets(q.scores, q.options)}" for q in shown if q.scores.micro_f1 is not None)
        yield from (question.advice(self.summary.promise) for question in shown)
        suites = {fit.get("suite_sha256") for fit in self.run.header.target.fits} - {None}
        if shown and suites - {self.summary.suite_sha256}:
            yield "The model has fits from another suite. Any row that is in both flatters them, also in the test part."
        elif unseen_part(self.run) == "test" and shown and "fit" in self.summary.parts:
            yield "The model's fits may have been made from the fit part, so judge it by the test part."

    def _page(self, texts: dict[int, Content]) -> bytes:
        # Matplotlib is slow to import, and learning does not need it.
        from sayso.fitting.report import page

        return page(self.run, self.summary, texts, self.levels)

    def _repr_html_(self) -> str:
        """A frame keeps the page's styles out of the notebook."""
        style, page = "width: 100%; height: 48rem; border: 0", escape(self._page(self.texts).decode())
        return f'<iframe title="Evaluation" sandbox style="{style}" srcdoc="{page}"></iframe>'


def evaluate(
    suite: Suite,
    decider: BaseDecider,
    *,
    folder: str | PathLike[str] | None = None,
    precision: float = 0.9,
    max_error: float | None = None,
    risk: float | None = None,
    texts: bool = True,
    concurrency: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Asks a `Decider` or a `Client` each of a suite's rows, and scores the answers.

        report = sayso.evaluate(suite, decider)
        print(report.summary.parts["test"].accuracy)

    With `folder`, the answers, `scores.json` and `report.html` are written there, and a later call resumes.
    The report quotes the states of the surest wrong rows, unless `texts` is false.
    Each question gets a threshold from which at most `max_error` of the answers are wrong, by default 1 - `precision`.
    `risk` is the chance that this fails, 0.1 by default. `concurrency` limits the requests in flight.
    `progress(step, done, total)` is called as the work goes on.
    """
    promise, suite = promise_at(precision, max_error, risk), as_suite(suite)
    run = run_suite(PinnedDecider.of(decider, concurrency, progress), suite, Path(folder) if folder else None)
    summary, warnings = Summary.of(run, precision, promise), []
    if summary.estimated:
        warnings.append(f"{summary.estimated:,} answers rest on labels that the engine left out.")
    if summary.failures:
        every, reason = summary.parts["all"], summary.failures[0]["reason"]
        warnings.append(f"{every.failed:,} of {every.rows:,} rows failed, most of them so: {reason}")
    report = Report(run, summary, warnings)
    # A run holds no text, so what the page quotes is from the suite.
    quoted = {row.index for row, _ in wrong_answers(run.outcomes)[:MOST_WRONG_ROWS]} if texts else set()
    for case in suite.cases():
        report.texts.update({case.index: case.request["state"]} if case.index in quoted else {})
        report.levels.update(
            {q.sha256: q.options for q in case.questions if q.kind == "score" and q.name in case.labels}
        )
    if folder:
        documents.write(Path(folder, SCORES), [documents.pretty(dataclasses.asdict(summary))], run.mode)
        report.save(Path(folder, REPORT))
    return report


def promise_at(precision: float, max_error: float | None, risk: float | None) -> Promise:
    if not 0 <= precision <= 1:
        raise SettingsError(f"precision is {precision:g}, and should be a share between 0 and 1, such as 0.9.")
    # A precision may be 0 or 1, and a promise's error may not.
    error = min(max(round(1 - precision, 6), 1e-6), 1 - 1e-6) if max_error is None else max_error
    return Promise(error, DEFAULT_RISK if risk is None else risk)
