"""Asks a decider about many rows: in order, in bounded memory, and only for what an earlier attempt has left."""

import hashlib
import itertools
import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy
from pydantic import TypeAdapter

from sayso.client.base import BaseDecider
from sayso.client.client import Client
from sayso.core import documents
from sayso.core.answers import Answer, Decision, NoulAnswer
from sayso.core.decision import Origin
from sayso.data.identity import Identity, has_other_route, identify
from sayso.data.store import Store, open_store
from sayso.data.suites.suite import Suite
from sayso.errors import DataError, ModelChangedError, SaysoError
from sayso.runtime.calibration.file import Matrix

T = TypeVar("T")
# It is called with a step's name, the rows that are done, and all rows. A step's first call counts those it resumes.
Progress = Callable[[str, int, int], None]
Body = Mapping[str, Any]

# So many rows that need no asking may wait in memory behind one that does.
_MAX_WAITING = 1024
_DECISION = TypeAdapter(Decision)
_FLOAT = numpy.dtype("<f4")


@dataclass(frozen=True, slots=True)
class PinnedDecider:
    """A decider, with what it was when a job began."""

    decider: BaseDecider
    identity: Identity
    # Every result must have this origin. It is None for a split or a cascade.
    origin: Origin | None
    concurrency: int | None
    progress: Progress

    @classmethod
    def of(cls, decider: BaseDecider, concurrency: int | None = None, progress: Progress | None = None) -> Self:
        return cls(decider, *identify(decider), concurrency, progress or (lambda *_: None))


def origins(decision: Decision) -> tuple[Origin, ...]:
    """Returns the origin of each model that took part. A server that is not Sayso gives only a name."""
    origin = decision.origin or Origin(decision.model, None)
    return origin.parts or (origin,)


def probabilities(answer: Answer) -> dict[str, float]:
    """Returns each option's probability, in the question's order."""
    return {"false": 1 - answer.noul, "true": answer.noul} if isinstance(answer, NoulAnswer) else answer.probabilities


@lru_cache(256)
def _mark(origin: Origin) -> bytes:
    """Returns what is equal for origins whose answers may be mixed."""
    return documents.line([origin.model_sha256, origin.calibration_sha256] if origin.model_sha256 else origin.model)


class _Answers:
    """The stored answers of one model, or of one route. Each of a route's models has one origin in them."""

    def __init__(self, pinned: PinnedDecider, store: Store) -> None:
        self._origin, self._store = pinned.origin, store
        self._mark = pinned.origin and _mark(pinned.origin)
        has_hash = pinned.origin and pinned.origin.model_sha256
        # Where no hash is known beforehand, the server and the name of its model or route stand for one.
        self._scope = documents.digest(str(self._mark) if has_hash else pinned.identity.model_dump())[:16]
        self._witnessed: set[str] = set()

    def count(self) -> int:
        return self._store.count(self._scope)

    def forget(self) -> None:
        self._store.delete(self._scope)

    def key(self, body: Body) -> str:
        # The body is not checked yet, and may hold a number that strict JSON has no room for.
        return self._scope + hashlib.sha256(json.dumps(body).encode()).hexdigest()[:32]

    def get(self, key: str) -> Decision | None:
        if not (stored := self._store.get(key)):
            return None
        decision = _DECISION.validate_json(stored)
        # Only an answer shows what a route's model is now, so the first stored row of each is asked again.
        if not self._origin and (models := {origin.model for origin in origins(decision)} - self._witnessed):
            self._witnessed |= models
            return None
        return decision

    def put(self, key: str, decision: Decision) -> None:
        for origin in origins(decision):
            mark, place = _mark(origin), f"origin of {origin.model} in {self._scope}"
            if not (earlier := self._mark or self._store.get(place)):
                self._store.put(place, mark)
            elif mark != earlier:
                raise ModelChangedError(
                    f"The server's model changed during the job: {origin.model} has other weights, settings or fits. "
                    "Serve the earlier ones again to resume, or start anew with another output."
                )
        self._store.put(key, _DECISION.dump_json(decision))


def decide_rows(
    pinned: PinnedDecider,
    rows: Iterable[tuple[T, Body | SaysoError]],
    total: int,
    store: Store,
    step: str = "Deciding",
    finished: int = 0,
) -> Iterator[tuple[T, Decision | SaysoError]]:
    """Yields each row's decision or error. A row comes with its request, or with the reason why it has none.

    `total` counts these rows and those that the caller has `finished` already. It raises at the first decision whose
    model has changed, and `store` keeps those before it.
    """
    answers = _Answers(pinned, store)

    def looked_up() -> Iterator[_Row[tuple[T, str]]]:
        for row, body in rows:
            if isinstance(body, SaysoError):
                yield _Row((row, ""), {}, body)
            else:
                yield _Row((row, key := answers.key(body)), body, answers.get(key))

    pinned.progress(step, kept := min(finished + answers.count(), total), total)
    ask = partial(pinned.decider.decide_each, concurrency=pinned.concurrency)
    for done, (row, result) in enumerate(_in_order(looked_up(), ask), finished + 1):
        item, key = row.item
        if not row.known and isinstance(result, Decision):
            answers.put(key, result)
        yield item, result
        pinned.progress(step, max(done, kept), total)
    if not pinned.origin and isinstance(pinned.decider, Client) and has_other_route(pinned.decider, pinned.identity):
        # Nothing tells the old route's answers from the new one's, so none may be used again.
        answers.forget()
        raise ModelChangedError("The route was changed during the job, so its rows are mixed. Run the job again.")


@dataclass(frozen=True, slots=True)
class _Row(Generic[T]):
    item: T
    body: Body
    # With a result, the row need not be asked.
    known: Any


def _in_order(
    rows: Iterator[_Row[T]], ask: Callable[[Iterable[Body]], Generator[Any, None, None]]
) -> Iterator[tuple[_Row[T], Any]]:
    """Yields each row with its result, whether that was known or had to be asked for."""
    waiting: deque[_Row[T]] = deque()
    known_read = known_yielded = 0

    def bodies(first: _Row[T]) -> Iterator[Body]:
        nonlocal known_read
        for row in itertools.chain([first], rows):
            waiting.append(row)
            if not row.known:
                yield row.body
            elif (known_read := known_read + 1) - known_yielded > _MAX_WAITING:
                return

    def known() -> Iterator[tuple[_Row[T], Any]]:
        nonlocal known_yielded
        while waiting and waiting[0].known:
            known_yielded += 1
            yield (row := waiting.popleft()), row.known

    for first in rows:
        if first.known:
            yield first, first.known
            continue
        with closing(ask(bodies(first))) as results:
            for result in results:
                yield from known()
                yield waiting.popleft(), result
        yield from known()


@dataclass(frozen=True, slots=True)
class FeatureMatrix:
    # It has a row for each line of the suite. That of a line that failed holds zeros.
    matrix: Matrix
    # Why a line failed, by its position in the suite.
    failures: dict[int, str]


def read_features(pinned: PinnedDecider, suite: Suite, path: Path | None) -> FeatureMatrix:
    """Reads each state's features once. The file at `path` keeps them for later jobs."""
    model, errors = pinned.origin and pinned.origin.model_sha256, dict[str, str]()
    # Without a hash, a later job could not tell whether its model is this one.
    with open_store(path if model else None, "features", suite.mode) as store:
        keys = [documents.digest([model, case.without_questions()]) for case in suite.cases()]
        missing = {key for key in keys if not store.get(key)}
        total = len(set(keys))

        def rows() -> Iterator[_Row[str]]:
            for key, case in zip(keys, suite.cases(), strict=True) if missing else ():
                if key in missing:
                    missing.remove(key)
                    yield _Row(key, case.without_questions(), None)

        pinned.progress("Reading features", kept := total - len(missing), total)
        ask = partial(pinned.decider.features, concurrency=pinned.concurrency)
        for done, (row, result) in enumerate(_in_order(rows(), ask), kept + 1):
            if isinstance(result, SaysoError):
                errors[row.item] = str(result)
            elif (result.origin and result.origin.model_sha256) != model:
                raise ModelChangedError(
                    "The server's model changed while its features were read. Run the command again."
                )
            else:
                store.put(row.item, numpy.array(result.values, _FLOAT).tobytes())
            pinned.progress("Reading features", done, total)
        failures = {at: errors[key] for at, key in enumerate(keys) if key in errors}
        if len(failures) == len(keys):
            raise DataError(f"Every row failed. The first did so: {failures[0]}")
        return FeatureMatrix(_matrix(store, keys), failures)


def _matrix(store: Store, keys: list[str]) -> Matrix:
    matrix = None
    for at, key in enumerate(keys):
        if stored := store.get(key):
            vector = numpy.frombuffer(stored, _FLOAT)
            matrix = numpy.zeros((len(keys), len(vector)), numpy.float32) if matrix is None else matrix
            matrix[at] = vector
    assert matrix is not None
    return matrix
