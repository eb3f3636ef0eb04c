"""Reads a server's reply as a decision. A server that is not Sayso need only give the probabilities."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter

from sayso.client.transport import NOT_SYSTEM_ONE, Reply
from sayso.core.answers import Answer, Decision, Features, answer, is_distribution
from sayso.core.decision import KINDS, Origin, Question, Usage, Verdict
from sayso.errors import BadReplyError, SaysoError

_ORIGIN = TypeAdapter(Origin)
_origin_in_header = lru_cache(256)(_ORIGIN.validate_json)


def read_reply(reply: Reply, questions: Sequence[Question]) -> Decision | Features | SaysoError:
    """A request without questions has asked for features."""
    try:
        origin = _origin_in_header(text) if (text := reply.headers.get("x-sayso-origin")) else None
        if not questions:
            return Features(list(map(float, reply.body["features"])), origin)
        counts = [reply.headers.get(f"x-sayso-{name}-tokens") for name in ("computed", "cached")]
        return _decision(reply.body, questions, counts, reply.headers.get("x-typesafe-request-id"), origin)
    except BadReplyError as error:
        return error
    except (TypeError, ValueError, AttributeError):
        return BadReplyError(NOT_SYSTEM_ONE)


def read_batch_entry(reply: Reply, index: int, questions: Sequence[Question]) -> Decision | None:
    """Returns None if the state has no sound answer there."""
    entry, batch_id = reply.body["results"][index], reply.headers.get("x-typesafe-request-id")
    try:
        origin = _ORIGIN.validate_python(entry["x_origin"]) if entry.get("x_origin") else None
        counts = [entry.get(f"x_{name}_tokens") for name in ("computed", "cached")]
        # With the position in it, the id alone tells feedback which state is meant.
        return _decision(entry, questions, counts, batch_id and f"{batch_id}.{index}", origin)
    except (BadReplyError, TypeError, ValueError, AttributeError):
        return None


def _decision(
    body: Mapping[str, Any], questions: Sequence[Question], counts: list[Any], id: str | None, origin: Origin | None
) -> Decision:
    answers = {question.name: _answer(body.get("answers"), question) for question in questions}
    tokens = [(body.get("usage") or {}).get(name) for name in ("input_tokens", "output_tokens")]
    usage = Usage(*(int(count or 0) for count in (*tokens, *counts)))
    return Decision(str(body.get("model") or ""), answers, usage, body.get("x_estimated_options") or {}, id, origin)


def _answer(answers: Any, question: Question) -> Answer:
    try:
        found = answers[question.name]
        kind = found["type"] if question.saved else question.kind
        given = {"false": 1 - found["noul"], "true": found["noul"]} if kind == "noul" else found["probabilities"]
        if kind not in KINDS or not set(map(type, given.values())) <= {int, float}:
            raise ValueError
        if question.saved:
            # Only the answer shows which wording was asked.
            question = Question(question.name, kind, None, found["legend"] if kind == "score" else dict.fromkeys(given))
    except (LookupError, TypeError, AttributeError, ValueError):
        raise BadReplyError(f"The response has no probabilities for question {question.name!r}.") from None
    if given.keys() != question.options.keys() or not is_distribution(list(given.values())):
        raise BadReplyError(f"The probabilities for question {question.name!r} are not those of its options.")
    verdict = Verdict(*map(found.get, ("x_fit", "x_act", "x_model", "x_fit_id", "x_refer")))
    return answer(question, [given[option] for option in question.options], verdict)
