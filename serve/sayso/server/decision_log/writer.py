"""Records decisions without making a request wait, and feedback before its request is answered."""

import asyncio
import logging
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sayso.core import documents
from sayso.core.answers import worded
from sayso.core.decision import Content, Question, Request, Result
from sayso.errors import UnavailableError, one_line
from sayso.operation import metrics
from sayso.server.decision_log import lines
from sayso.server.decision_log.files import Files

_WRITE_SECONDS = 0.1
# The tokens and probabilities of the decisions that may wait for a slow disk. The tenants share them equally.
_WAITING_SIZE = 2**23
_FEEDBACK_SECONDS = 5.0
_WAITING_FEEDBACK = 256


@dataclass(frozen=True, slots=True)
class Sender:
    """Whose request a line is about."""

    request_id: str
    # The name of the key's tenant. A key without one has only its `secret_tenant`, which is logged as a keyed hash.
    tenant: str | None
    secret_tenant: str = ""
    client_request_id: str | None = None
    # The model or route that the request named.
    asked: str | None = None


@dataclass(frozen=True, slots=True)
class _Decided:
    """A decision that waits to be written. It keeps no image's bytes."""

    time: datetime
    sender: Sender
    index: int
    model: str
    state: Content
    images: list[bytes]
    questions: list[Question]
    result: Result
    is_shadow: bool


class DecisionLog:
    def __init__(self, folder: Path, capacity: int, record: metrics.Recorder, *, with_states: bool) -> None:
        self._folder, self._record, self._with_states = folder, record, with_states
        # The thread leaves its counts of deleted lines here, because a recorder works only on the event loop.
        self._deleted = deque[int]()
        self._files = Files(folder, capacity, self._deleted.append)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sayso-decision-log")
        self._waiting: list[_Decided] = []
        self._waiting_sizes = Counter[str]()
        self._writer: asyncio.Task[None] | None = None
        self._is_failing = False
        self._feedback_room = threading.BoundedSemaphore(_WAITING_FEEDBACK)

    def add(
        self, sender: Sender, index: int, model: str, request: Request, result: Result, *, is_shadow: bool = False
    ) -> None:
        """Returns at once, and never raises."""
        if self._waiting_sizes[sender.secret_tenant] * len(self._waiting_sizes) > _WAITING_SIZE:
            self._count(1, "the disk is too slow")
            return
        self._waiting_sizes[sender.secret_tenant] += result.usage.input_tokens + sum(map(len, result.probabilities))
        images, now = [image.digest for image in request.images], datetime.now(UTC)
        questions = worded(request, result)
        self._waiting.append(_Decided(now, sender, index, model, request.state, images, questions, result, is_shadow))
        if not self._writer or self._writer.done():
            self._writer = asyncio.create_task(self._write_waiting())

    async def _write_waiting(self) -> None:
        try:
            while self._waiting:
                await asyncio.sleep(_WRITE_SECONDS)
                batch, self._waiting, self._waiting_sizes = self._waiting, [], Counter()
                try:
                    writing = asyncio.wrap_future(self._thread.submit(self._write_decisions, batch))
                    for count, problem in await asyncio.shield(writing):
                        self._count(count, problem)
                except OSError as error:
                    self._count(len(batch), one_line(error))
        except asyncio.CancelledError:
            # The server is stopping, and Python waits for the thread before it exits.
            self._thread.submit(self._write_decisions, self._waiting)
            raise

    def _count(self, count: int, problem: str | None = None) -> None:
        self._record(metrics.DECISION_LOG_LINES, count, "lost" if problem else "written")
        while self._deleted:
            self._record(metrics.DECISION_LOG_LINES, self._deleted.popleft(), "deleted")
        if problem and not self._is_failing:
            logging.getLogger("sayso").warning("The decision log is losing lines: %s", problem)
        self._is_failing = bool(problem)

    def _write_decisions(self, batch: Sequence[_Decided]) -> list[tuple[int, str | None]]:
        """Returns, for each file, the number of its lines and the problem if they are lost."""
        if not batch:
            return []
        key = lines.make_key(self._folder)
        texts = defaultdict[tuple[str, str | None], list[bytes]](list)
        for decided in batch:
            fields = self._fields(decided, key)
            stem = lines.STEMS[lines.ShadowLine if decided.is_shadow else lines.DecisionLine]
            texts[stem, fields["tenant"]].append(documents.line(fields))
        outcomes: list[tuple[int, str | None]] = []
        for (stem, tenant), own in texts.items():
            try:
                self._files.append(stem, tenant, own)
                outcomes.append((len(own), None))
            except OSError as error:
                outcomes.append((len(own), one_line(error)))
        return outcomes

    def _fields(self, decided: _Decided, key: bytes) -> dict[str, Any]:
        """Returns the fields of a `DecisionLine`, which would take longer to build than to write."""
        result, answers, with_state = decided.result, {}, self._with_states and not decided.is_shadow
        for question, p, verdict in zip(decided.questions, result.probabilities, result.verdicts, strict=True):
            answers[question.name] = answer = dict[str, Any](type=question.kind, question_sha256=question.sha256)
            answer.update(probabilities=dict(zip(question.options, p, strict=True)), fit=verdict.fit, act=verdict.act)
            optional = {
                "model": verdict.model,
                "fit_id": verdict.fit_id,
                "refer": verdict.refer,
                "saved": question.saved,
            }
            answer.update((name, value) for name, value in optional.items() if value)
            if with_state or (question.saved and not decided.is_shadow):
                answer["asked"] = {"instructions": question.instructions, "options": question.options}
        fields = _common_fields(decided.time, decided.sender, decided.index, key)
        if decided.sender.client_request_id:
            fields["client_request_id"] = decided.sender.client_request_id
        fields |= {"model": decided.model, "state_hash": lines.state_hash(key, decided.state, decided.images)}
        if decided.sender.asked and (result.parts or decided.sender.asked != decided.model):
            fields["route"] = decided.sender.asked
        if result.fits_sha256 and not result.parts:
            fields["calibration_file_sha256"] = result.fits_sha256
        fields |= {"images": len(decided.images), "answers": answers}
        return fields | {"state": decided.state} if with_state else fields

    async def add_feedback(self, sender: Sender, index: int, labels: dict[str, lines.Label]) -> None:
        """Raises unless the line has been written, so that the client can send it again."""

        def write() -> None:
            try:
                fields = _common_fields(datetime.now(UTC), sender, index, lines.make_key(self._folder))
                text = documents.line(fields | {"labels": labels})
                self._files.append(lines.STEMS[lines.FeedbackLine], fields["tenant"], [text])
            finally:
                self._feedback_room.release()

        try:
            if not self._feedback_room.acquire(blocking=False):
                raise TimeoutError
            # A write that is given up on keeps its place until the disk is back, and a second copy does no harm.
            await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(self._thread.submit(write))), _FEEDBACK_SECONDS)
        except OSError as error:
            self._count(1, one_line(error) if error.args else "the disk is too slow")
            raise UnavailableError("The feedback could not be written to the decision log. Try again later.") from None
        self._count(1)


def _common_fields(time: datetime, sender: Sender, index: int, key: bytes) -> dict[str, Any]:
    unnamed = f"key-{lines.state_hash(key, sender.secret_tenant)[:12]}" if sender.secret_tenant else None
    return {
        "format_version": lines.LATEST_VERSION,
        "time": time.isoformat(timespec="microseconds"),
        "request_id": sender.request_id,
        "index": index,
        "tenant": sender.tenant or unnamed,
    }
