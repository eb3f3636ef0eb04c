"""Chooses among a table's rows with a model: some at random, and the rest for what their labels would teach."""

import heapq
import math
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from sayso.core.answers import ScoreAnswer
from sayso.data.jobs import PinnedDecider, decide_rows, probabilities, read_features
from sayso.data.picking.pool import Candidate, guess_of
from sayso.data.suites.suite import Notes, rank
from sayso.data.tables.picked import Reason
from sayso.errors import SaysoError, UnsupportedRequestError
from sayso.runtime.calibration.file import Matrix

# Of 256 states, so many are only ever drawn at random, and no other is. If the random rows came from what earlier
# rounds have left, they would lack the hardest ones, and the threshold would promise too much.
_RESERVED = 52
# A spread is chosen from so many states for each one that is wanted, up to a limit.
_SPREAD_FROM, _MOST_SPREAD_FROM = 50, 20_000


@dataclass(frozen=True, slots=True)
class Chooser:
    pinned: PinnedDecider
    # One question by its name, or none.
    questions: dict[str, Any]
    seed: int
    notes: Notes

    def choose(self, pool: Sequence[Candidate], count: int, random_share: float) -> dict[Reason, list[Candidate]]:
        """`pool` is in a random order."""
        reserved = [each for each in pool if is_reserved(each)]
        others = [each for each in pool if not is_reserved(each)]
        # Each new fit draws other rows, also if the earlier rounds' are not skipped.
        fits = self.pinned.origin and self.pinned.origin.calibration_sha256
        reserved.sort(key=lambda each: rank(self.seed, f"{fits} {each.key}"))
        drawn = reserved[: max(wanted := math.ceil(round(count * random_share, 6)), count - len(others))]
        if len(drawn) < wanted and len(pool) > count:
            self.notes.warnings.append(f"Only {len(drawn):,} rows are left that can be drawn at random.")
        count -= len(drawn)
        has_guess, has_fit = self._abilities(pool)
        if has_fit and count:
            unsure = heapq.nsmallest(count, self._answered(others), key=lambda pair: pair[0])
            return {"random": self._guessed(drawn), "uncertain": [each for _, each in unsure]}
        found: dict[Reason, list[Candidate]] = {"random": drawn, "spread": self._spread(others, count)}
        return {reason: self._guessed(rows) for reason, rows in found.items()} if has_guess else found

    def _abilities(self, pool: Sequence[Candidate]) -> tuple[bool, bool]:
        """Says whether the model answers the question, and whether it does so with a fit of that question's own."""
        if not self.questions:
            return False, False
        shortest = min((each.state or "" for each in pool), key=lambda state: len(str(state)))
        try:
            [answer] = self.pinned.decider.decide(shortest, self.questions).answers.values()
        except UnsupportedRequestError as error:
            self.notes.warnings.append(f"The rows have no guess. {error}")
            return False, False
        return True, bool(answer.x_fit and not answer.x_fit.startswith("type:"))

    def _guessed(self, rows: Sequence[Candidate]) -> list[Candidate]:
        return [each for _, each in self._answered(rows)]

    def _answered(self, rows: Sequence[Candidate]) -> Iterator[tuple[float, Candidate]]:
        """Yields the gap between each row's two likeliest options, and the row with its guess."""
        bodies, failures = ({"state": each.state, "questions": self.questions} for each in rows), list[str]()
        for each, result in decide_rows(self.pinned, zip(rows, bodies, strict=True), len(rows)):
            if isinstance(result, SaysoError):
                failures.append(str(result))
                continue
            [answer] = result.answers.values()
            first, second = heapq.nlargest(2, [*(p := probabilities(answer)).values(), 0.0])
            levels = answer.legend if isinstance(answer, ScoreAnswer) else None
            yield first - second, each._replace(guess=guess_of(p, levels))
        self._note(failures)

    def _spread(self, rows: Sequence[Candidate], count: int) -> list[Candidate]:
        """Groups the states by k-means on their features, and takes the one nearest to each group's centre."""
        from scipy.cluster.vq import kmeans2

        if not count or len(rows := rows[: min(_SPREAD_FROM * count, _MOST_SPREAD_FROM)]) <= count:
            return list(rows[:count])
        found = read_features(self.pinned, lambda: ({"state": each.state} for each in rows))
        self._note(list(found.failures.values()))
        usable = [at for at in range(len(rows)) if at not in found.failures]
        points = found.matrix[usable] - found.matrix[usable].mean(axis=0)
        points /= numpy.linalg.norm(points, axis=1, keepdims=True) + 1e-12
        # It warns of a group that has become empty, whose centre is still as good as a random one.
        with warnings.catch_warnings(action="ignore"):
            centres, _ = kmeans2(points, points[_far_apart(points, count, self.seed)], minit="matrix")
        chosen: list[int] = []
        for centre in centres:
            likeness = points @ centre
            likeness[chosen] = -numpy.inf
            chosen.append(int(likeness.argmax()))
        return [rows[usable[at]] for at in chosen]

    def _note(self, failures: Sequence[str]) -> None:
        if failures:
            self.notes.warnings.append(f"Rows that the model refused: {len(failures):,}. The first so: {failures[0]}")


def _far_apart(points: Matrix, count: int, seed: int) -> list[int]:
    """Draws starting points as k-means++ does. SciPy's own draw takes time by the square of their number."""
    draw, chosen, distance = random.Random(seed), [0], numpy.full(len(points), numpy.inf)
    while len(chosen) < min(count, len(points)):
        distance = numpy.minimum(distance, 1 - points @ points[chosen[-1]]).clip(1e-9)
        chosen += draw.choices(range(len(points)), cum_weights=distance.cumsum().tolist())
    return chosen


def is_reserved(each: Candidate) -> bool:
    """It depends on no seed, so it is the same in every round."""
    return rank(0, f"reserve {each.key}")[0] < _RESERVED
