"""Asks a decider about many rows: in order, in bounded memory, and only for what an earlier attempt has left."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy
from pydantic import TypeAdapter

from sayso.client.base import BaseDecider
from sayso.client.client import Client
from sayso.core import documents
from sayso.core.answers import Answer, Decision, NoulAnswer
from sayso.core.decision import Origin
from sayso.data.identity import Identity, has_other_route, identify
from sayso.data.store import Store, open_store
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
        self.scope = documents.digest(str(self._mark) if has_hash else pinned.identity.model_dump())[:16]
        self._witnessed: set[str] = set()
        self._questions: object = None
        self._digest = ""

    def key(self, body: Body) -> str:
        # Most rows share one map of questions, which is far longer than a state.
        if body["questions"] is not self._questions:
            self._questions, self._digest = body["questions"], documents.digest(body["questions"])
        # The state is not checked yet, and may hold a number that strict JSON has no room for.
        return self.scope + hashlib.sha256(json.dumps({**body, "questions": self._digest}).encode()).hexdigest()[:32]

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
            mark, place = _mark(origin), f"origin of {origin.model} in {self.scope}"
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
    store: Store | None = None,
    step: str = "Deciding",
    finished: int = 0,
) -> Iterator[tuple[T, Decision | SaysoError]]:
    """Yields each row's decision or error. A row comes with its request, or with the reason why it has none.

    `total` counts these rows and those that the caller has `finished` already. It raises at the first decision whose
    model has changed, and `store` keeps those before it.
    """
    if store is None:
        with open_store(None, "answers") as temporary:
            yield from decide_rows(pinned, rows, total, temporary, step, finished)
        return
    answers = _Answers(pinned, store)
    pinned.progress(step, kept := min(finished + store.count(answers.scope), total), total)
    unreadable: list[DataError] = []

    def readable() -> Iterator[tuple[T, Body | SaysoError]]:
        """Rows are read ahead, and those that are in flight when the input fails are still worth keeping."""
        try:
            yield from rows
        except DataError as error:
            unreadable.append(error)

    for done, found in enumerate(_in_order(pinned, readable(), answers), finished + 1):
        yield found
        pinned.progress(step, max(done, kept), total)
    if unreadable:
        raise unreadable[0]
    if not pinned.origin and isinstance(pinned.decider, Client) and has_other_route(pinned.decider, pinned.identity):
        # Nothing tells the old route's answers from the new one's, so none may be used again.
        store.delete(answers.scope)
        raise ModelChangedError("The route was changed during the job, so its rows are mixed. Run the job again.")


def _in_order(
    pinned: PinnedDecider, rows: Iterator[tuple[T, Body | SaysoError]], answers: _Answers
) -> Iterator[tuple[T, Decision | SaysoError]]:
    """Yields each row with its result, whether that was known or had to be asked for."""
    # Each row that is being asked and its key, after the rows before it whose results are known.
    asked: deque[tuple[list[tuple[T, Decision | SaysoError]], T, str]] = deque()
    known: list[tuple[T, Decision | SaysoError]] = []
    waiting = 0

    def bodies() -> Iterator[Body]:
        nonlocal known, waiting
        for row, body in rows:
            if isinstance(body, SaysoError):
                known.append((row, body))
            elif stored := answers.get(key := answers.key(body)):
                known.append((row, stored))
            else:
                asked.append((known, row, key))
                known, waiting = [], waiting + len(known)
                yield body
            if known and waiting + len(known) > _MAX_WAITING:
                return

    while True:
        with closing(pinned.decider.decide_each(bodies(), concurrency=pinned.concurrency)) as results:
            for result in results:
                before, row, key = asked.popleft()
                waiting -= len(before)
                yield from before
                if isinstance(result, Decision):
                    answers.put(key, result)
                yield row, result
        if not known:
            return
        yield from known
        known = []


@dataclass(frozen=True, slots=True)
class FeatureMatrix:
    # It has a row for each state that was given. That of a state that failed holds zeros.
    matrix: Matrix
    # Why a state failed, by its position.
    failures: dict[int, str]


def read_features(
    pinned: PinnedDecider, bodies: Callable[[], Iterable[Body]], path: Path | None = None, mode: int = documents.PRIVATE
) -> FeatureMatrix:
    """Reads each state's features once. `bodies` gives requests without questions, and `path` keeps the results."""
    model, errors = pinned.origin and pinned.origin.model_sha256, dict[str, str]()
    keys = [documents.digest([model, body]) for body in bodies()]
    # Without a hash, a later job could not tell whether its model is this one.
    with open_store(path if model else None, "features", mode) as store:
        missing = {at: key for key, at in {key: at for at, key in enumerate(keys)}.items() if not store.get(key)}
        asked, total = (body for at, body in enumerate(bodies() if missing else ()) if at in missing), len(set(keys))
        pinned.progress("Reading features", kept := total - len(missing), total)
        with closing(pinned.decider.features(asked, concurrency=pinned.concurrency)) as results:
            for done, (at, result) in enumerate(zip(sorted(missing), results, strict=True), kept + 1):
                if isinstance(result, SaysoError):
                    errors[keys[at]] = str(result)
                elif (result.origin and result.origin.model_sha256) != model:
                    raise ModelChangedError("The server's model changed while its features were read. Run this again.")
                else:
                    store.put(keys[at], numpy.array(result.values, _FLOAT).tobytes())
                pinned.progress("Reading features", done, total)
        failures = {at: errors[key] for at, key in enumerate(keys) if key in errors}
        if not (first := next(filter(None, map(store.get, keys)), None)):
            raise DataError(f"Every row failed. The first did so: {failures[0]}")
        vectors = (numpy.frombuffer(store.get(key) or bytes(len(first)), _FLOAT) for key in keys)
        row = numpy.dtype((numpy.float32, len(first) // _FLOAT.itemsize))
        return FeatureMatrix(numpy.fromiter(vectors, row, len(keys)), failures)
